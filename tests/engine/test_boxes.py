import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import Halves, SwapBoxed, assert_close, mesh, normal

X = normal(0, 4, 3)


@pytest.fixture(params=["staged", "eager"])
def apply(request):
    return lambda t, fn: t(fn) if request.param == "staged" else t.eager(fn)


class Sealed(jf.Box):
    """It cannot be materialised, so a test fails if the engine tries."""

    value: jax.Array
    type = property(lambda self: jax.typeof(self.value))

    def materialize(self):
        raise AssertionError("materialised")


class SealAndOpen(jf.Transform):
    """`sin` puts a value in a box, and `cos` takes it out, doubled."""

    @jf.rule(lax.sin_p)
    def seal(self, op, x):
        return x if isinstance(x, Sealed) else Sealed(x)

    @jf.rule(lax.cos_p)
    def open(self, op, x):
        return 2 * x.value


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_box_reaches_a_rule_deep_inside(apply, closed_over):
    @jax.jit
    def fn(box):
        def step(carry, _):
            use = jax.checkpoint(lambda b: jnp.cos(box if closed_over else b))
            return carry, lax.cond(True, use, lambda _: X, carry)

        return lax.scan(step, box, length=1)[1][0]

    assert_close(apply(SealAndOpen(), fn)(Sealed(X)), 2 * X)


EXITS = {
    "jit": jax.jit(jnp.sin),
    "checkpoint": jax.checkpoint(jnp.sin),
    "shard_map": lambda x: jax.shard_map(jnp.sin, mesh=mesh(), in_specs=P("i"), out_specs=P("i"))(
        x
    ),
    "cond": lambda x: lax.cond(x[0, 0] < 9, jnp.sin, lambda x: jnp.sin(-x), x),
    "scan carry": lambda x: lax.scan(lambda c, _: (jnp.sin(x), None), jnp.sin(-x), length=2)[0],
    "scan outputs": lambda x: lax.map(jnp.sin, x),
    "scan inputs": lambda x: lax.map(lambda row: jnp.sin(jnp.cos(row) / 2), jnp.sin(x)),
    "batched while": lambda x: jax.vmap(
        lambda row, n: lax.while_loop(
            lambda c: c[0] < n, lambda c: (c[0] + 1, jnp.sin(row)), (0, jnp.sin(row))
        )[1]
    )(x, jnp.arange(4)),
    "while": lambda x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(x)), (0, jnp.sin(-x))
    )[1],
}


@pytest.mark.parametrize("name", EXITS)
def test_a_box_comes_out_still_a_box(apply, name):
    assert_close(apply(SealAndOpen(), lambda x: jnp.cos(EXITS[name](x)))(X), 2 * X)


def test_hooks_decide_about_results_and_operands(apply):
    class Strict(SwapBoxed):
        def unbox_result(self, box):
            return box

        def unbox_operand(self, op, box):
            raise jf.UnsupportedError(f"no rule for {op.primitive.name}")

    assert isinstance(apply(Strict(), jnp.sin)(X), Halves)
    with pytest.raises(jf.UnsupportedError, match=r"no rule for exp(?s:.*)test_boxes\.py"):
        apply(Strict(), lambda x: jnp.exp(jnp.sin(x)))(X)


class Terms(jf.Box):
    """A sum of up to `LIMIT` arrays. Joining pads the shorter one with zeros."""

    terms: tuple
    LIMIT = 3

    def materialize(self):
        return sum(self.terms[1:], self.terms[0])

    def join(self, other):
        both = [x.terms if isinstance(x, Terms) else (x,) for x in (self, other)]
        size = max(map(len, both))
        if size > self.LIMIT:
            return None
        return tuple(Terms(t + (jnp.zeros_like(t[0]),) * (size - len(t))) for t in both)


class LazySum(jf.Transform):
    box: type = Terms

    @jf.rule(lax.add_p)
    def add(self, op, x, y):
        if not op.out_types[0].shape:
            return op(x, y)
        return self.box(sum((v.terms if isinstance(v, Terms) else (v,) for v in (x, y)), ()))

    def unbox_result(self, box):
        return box


@pytest.mark.parametrize("index", range(3))
def test_branches_join(apply, index):
    fn = lambda x: lax.switch(index, [lambda x: x + x, lambda x: -x, lambda x: x + x + x], x)
    box = apply(LazySum(), fn)(X)
    assert len(box.terms) == 3
    assert_close(box.materialize(), fn(X))


def test_branches_that_cannot_all_join_are_materialised(apply):
    branches = [lambda x: x + x + x + x, lambda x: x + x, lambda x: x + x + x]
    assert_close(apply(LazySum(), lambda x: lax.switch(0, branches, x))(X), 4 * X)


def test_a_carry_joins_or_is_materialised(apply):
    bounded = lambda x: lax.fori_loop(0, 3, lambda _, c: 0.5 * c + x, x)
    growing = lambda x: lax.fori_loop(0, 3, lambda _, c: c + x, x)
    assert_close(apply(LazySum(), bounded)(X).materialize(), bounded(X))
    assert_close(apply(LazySum(), growing)(X), growing(X))


def test_a_carry_that_never_settles_is_named(apply):
    class Endless(Terms):
        LIMIT = 10**6

        def join(self, other):
            return tuple(Endless(box.terms) for box in super().join(other))

    fn = lambda x: lax.scan(lambda c, _: ((c[0], c[1] + x), None), (x, x), length=2)[0]
    with pytest.raises(jf.UnsupportedError, match=r"Carry \d of the loop never settles"):
        apply(LazySum(Endless), fn)(X)


def test_nested_loops_are_not_retraced_exponentially(apply):
    calls = []

    class Counting(LazySum):
        def add(self, op, x, y):
            calls.append(op)
            return super().add(op, x, y)

    fn = lambda x: 0.5 * x + 1.0 * x
    for _ in range(10):
        fn = lambda x, fn=fn: lax.scan(lambda c, _: (fn(c), None), x, length=1)[0]
    assert_close(apply(Counting(), fn)(X).materialize(), 1.5 * X)
    assert len(calls) <= 4


class Outer(jf.Box):
    """Rows scaled from one vector: its leaves do not have its shape."""

    scales: jax.Array
    row: jax.Array

    def materialize(self):
        return self.scales[..., None] * self.row


def test_a_box_that_is_not_elementwise_is_scanned_rightly(apply):
    class Sliced(Outer):
        def slice(self, index):
            return Sealed(self.scales[index] * self.row)

    scales, row = X[:, 0], X[:, 1]
    dense = jnp.outer(scales, row)
    assert_close(
        apply(SwapBoxed(), lambda x: lax.map(jnp.exp, x))(Outer(scales, row)), jnp.exp(dense)
    )
    assert_close(
        apply(SealAndOpen(), lambda x: lax.map(jnp.cos, x))(Sliced(scales, row)), 2 * dense
    )


def test_a_box_is_materialised_at_a_custom_derivative_whose_rule_stays(apply):
    fn = jax.custom_vjp(lambda x: jnp.sin(x))
    fn.defvjp(lambda x: (jnp.sin(x), None), lambda _, ct: (7 * ct,))
    loss = apply(SwapBoxed(), lambda x: fn(x).sum())
    value, gradient = jax.value_and_grad(loss)(Halves(X, X))
    assert_close(value, jnp.cos(2 * X).sum())
    assert_close(gradient, Halves(*[jnp.full_like(X, 7)] * 2))
    with pytest.raises(AssertionError, match="materialised"):
        apply(SealAndOpen(), fn)(Sealed(X))


def test_type_and_materialize():
    assert (Outer(X[:, 0], X[0]).type.shape, jf.materialize(X) is X) == ((4, 3), True)
    assert_close(jf.materialize(Halves(X, X)), 2 * X)
