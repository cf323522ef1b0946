"""`Fused`. Its faster form is wrong on purpose, so that a result says which form ran."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import Count, Halves, Swap, SwapBoxed, assert_close, here, mesh, normal

X, Y = normal(0, 4, 3), normal(1, 4, 3)


class Wave(jf.Fused):
    height: float

    def formula(self, x, shift):
        return [self.height * jnp.sin(x if shift is None else x + shift)]


class Marked(Wave):
    def lower(self, platform, x, shift):
        return [self.formula(x, shift)[0] + 100]


def wave(x, y=None):
    return Wave(2.0)(x, y)[0]


def plain(x, y=0):
    return 2 * jnp.sin(x + y)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: lambda x, y: f(x),
        lambda f: jax.vmap(f, (1, 1)),
        lambda f: lambda x, y: jax.jvp(f, (x, y), (y, x)),
        lambda f: jax.hessian(lambda x, y: f(x, y).sum(), 1),
        lambda f: jax.grad(
            lambda x, y: jax.shard_map(
                f, mesh=mesh(), in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i")
            )(x, y[:1]).sum(),
            1,
        ),
    ],
)
def test_the_defaults_follow_the_formula(transform):
    assert_close(jax.jit(transform(wave))(X, Y), jax.jit(transform(plain))(X, Y))


def test_a_linear_operation_is_transposed():
    class Scale(jf.Fused):
        def formula(self, x, y):
            return [x * y]

    assert_close(jax.linear_transpose(lambda x: Scale()(x, Y)[0], X)(X), (X * Y,))


def test_it_stays_whole_unless_a_transform_changes_it():
    class Visit(jf.Transform):
        @jf.rule(jf.any_primitive)
        def visit(self, op, *args):
            return op(*args)

    fn = lambda x: Marked(2.0)(x, None)[0]
    for transform in (lambda f: f, jax.jit, Visit(), Visit().eager, jf.simplify, jf.autocast):
        assert_close(transform(fn)(X), plain(X) + 100)
    for transform in (Swap(), Swap().eager):
        assert_close(transform(fn)(X), 2 * jnp.cos(X))
    assert_close(Count().with_state(fn)(0, X), (plain(X), jnp.int32(12)))
    assert_close(SwapBoxed()(fn)(Halves(X, X)), 2 * jnp.cos(2 * X))
    assert_close(jax.export.export(jax.jit(fn))(X).call(X), plain(X))


def test_each_call_has_its_own_line():
    class Sine(jf.Fused):
        def formula(self, x):
            return [lax.sin(x)]

    def fn(x):
        (x,) = Sine()(x)
        return Sine()(x)

    ops = list(jf.walk(fn, X))
    assert [op.name for op in ops] == ["Sine", None] * 2
    assert [op.source.line - here() for op in ops] == [-5, -5, -4, -4]


def test_a_formula_must_be_pure():
    class Noisy(jf.Fused):
        def formula(self, x):
            jax.debug.print("{}", x)
            return [x]

    with pytest.raises(TypeError, match=r"Noisy\.formula has a side effect"):
        Noisy()(X)


class Kernels(jf.Fused):
    def formula(self, x, w, unused):
        return [jnp.sin(x) * w, jnp.argmax(x)]

    def backward(self, platform, args, results, cotangents):
        x, w, _ = args
        return [10 * cotangents[0] * jnp.cos(x) * w, 10 * jnp.sum(cotangents[0] * jnp.sin(x)), None]


@pytest.mark.parametrize(
    ("transform", "factor"),
    [
        (lambda f: jax.grad(f, (0, 1)), 10),
        (lambda f: jax.vmap(jax.vmap(jax.grad(f, (0, 1)), (0, None)), (1, None)), 10),
        (lambda f: jax.grad(lambda x, w: jax.vmap(f, (1, None))(x, w).sum(), (0, 1)), 10),
        (lambda f: jax.grad(lambda x, w: jax.jacfwd(f)(x, w).sum()), 1),
        (lambda f: jax.jacfwd(f), 1),
        (lambda f: jax.hessian(f), 1),
    ],
)
def test_a_backward_kernel_runs_for_first_gradients(transform, factor):
    got = transform(lambda x, w: Kernels()(x, w, None)[0].sum())(X, Y[0, 0])
    want = transform(lambda x, w: jnp.sum(jnp.sin(x) * w))(X, Y[0, 0])
    assert_close(got, jax.tree.map(lambda x: factor * x, want))


def test_a_backward_kernel_of_the_wrong_type_is_refused():
    class Wrong(Kernels):
        def backward(self, platform, args, results, cotangents):
            return [cotangents[0]] * 2

    with pytest.raises(TypeError, match=r"Wrong\.backward returned"):
        jax.grad(lambda x: Wrong()(x, Y[0, 0], None)[0].sum())(X)


def test_fields_that_only_python_finds_equal_give_their_own_programs():
    class Scale(jf.Fused):
        by: float

        def formula(self, x):
            return [x * self.by]

    assert [Scale(by)(jnp.int32(1))[0].dtype for by in (2, 2.0)] == [jnp.int32, jnp.float32]
    assert [bool(jnp.signbit(Scale(by)(1.0)[0])) for by in (0.0, -0.0)] == [False, True]
    assert Scale(2.0) == Scale(2.0) and hash(Scale(2.0)) == hash(Scale(2.0))


def test_a_lowering_of_the_wrong_type_is_refused():
    class Rounds(Wave):
        def lower(self, platform, x, y):
            return [x.astype(jnp.float16)]

    with pytest.raises(TypeError, match=r"lower returned \['float16"):
        Rounds(2.0)(jnp.ones(2), None)
