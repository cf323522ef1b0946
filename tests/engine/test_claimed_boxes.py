"""A transform with a rule for every primitive keeps its boxes, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

import jaxform as jf
from jaxform.testing import check_transform
from tests.corpus import PROGRAMS
from tests.helpers import Halves, assert_close, inexact, normal

X = jnp.array([0.3, -0.7, 1.1])


class Dual(jf.Box):
    value: jax.Array
    slope: jax.Array

    def materialize(self):
        return self.value


class Slopes(jf.Transform):
    @jf.rule(jf.any_primitive)
    def push(self, op, *args):
        duals = {i: x for i, x in enumerate(args) if isinstance(x, Dual)}
        if not duals:
            return op(*args)
        fn = lambda some: op(*(some.get(i, x) for i, x in enumerate(args)))
        parts = ({i: getattr(x, name) for i, x in duals.items()} for name in ("value", "slope"))
        boxed = lambda y, slope: Dual(y, slope) if inexact(y) else y
        return jax.tree.map(boxed, *jax.jvp(fn, *((part,) for part in parts)))

    def unbox_result(self, box):
        return box


def seeded(x):
    return Dual(x, jnp.ones_like(x))


@jax.custom_vjp
def steep(x):
    return jnp.sin(x)


steep.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (7 * ct,))


@pytest.mark.parametrize("front_end", [Slopes(), Slopes().eager], ids=["staged", "eager"])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_boxes_enter_custom_derivatives(front_end, wrap):
    fn = lambda x, last=steep: last(jax.nn.softmax(jax.nn.relu(x) * x) + jax.nn.softplus(x))
    got = wrap(front_end(fn))(seeded(X))
    assert_close((got.value, got.slope), jax.jvp(lambda x: fn(x, jnp.sin), (X,), (jnp.ones(3),)))


def test_the_rule_is_kept_and_other_leaves_have_their_own_derivative():
    result = lambda x: Slopes()(lambda x: steep(x) + jax.nn.relu(x))(seeded(x))
    assert jax.grad(lambda x: result(x).value)(0.0) == 7
    assert_close(jax.grad(lambda x: result(x).slope)(X[0]), -jnp.sin(X[0]))
    assert_close(jax.vmap(jax.grad(lambda x: result(x).value))(X), 7 + (X > 0).astype(float))


def test_a_rule_that_cannot_be_kept_is_refused():
    class Split(jf.Transform):
        @jf.rule(jf.any_primitive)
        def split(self, op, *args):
            return Halves(op(*args) / 2, op(*args) / 2)

    assert_close(Split()(steep)(X), jnp.sin(X))
    with pytest.raises(jf.UnsupportedError, match="no single leaf"):
        jax.grad(Split()(steep))(1.0)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: jnp.linalg.solve(jnp.diag(x), x), "Write a rule for custom_linear_solve"),
        (lambda x: lax.scan(lambda total, y: (total + y, None), 0.0, x)[0], "Define Dual.join"),
        (lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.ones_like, x), "Define Dual.join"),
        (jax.custom_batching.sequential_vmap(jnp.sin), "custom_vmap_call cannot take this Dual"),
    ],
)
def test_elsewhere_they_are_refused_unless_the_transform_asks(fn, message):
    class Lossy(Slopes):
        def unbox_operand(self, op, box):
            return jf.materialize(box)

    with pytest.raises(jf.UnsupportedError, match=message):
        Slopes()(fn)(seeded(X))
    assert_close(jf.materialize(Lossy()(fn)(seeded(X))), fn(X))


# The first four carry an array that becomes a box, which needs `Dual.join`. The others hold a
# solver or a rule that takes no box.
REFUSED = {
    *("scan_basic", "scan_fixpoint", "scan_transposed", "scan_weak_carry"),
    *("custom_linear_solve", "custom_root", "custom_transpose", "custom_vmap"),
}


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith(("scan", "custom"))])
def test_no_construct_loses_a_box(name):
    program = PROGRAMS[name]()
    fn = lambda x: sum(jnp.sum(y) for y in inexact(program.fn(x, *program.args[1:])))
    first = jax.tree.map(lambda x: seeded(jnp.asarray(x)), program.args[0])
    if name in REFUSED:
        with pytest.raises(jf.UnsupportedError, match="cannot take this Dual"):
            jax.eval_shape(Slopes()(fn), first)
    else:
        assert isinstance(jax.eval_shape(Slopes()(fn), first), Dual)


def test_check_transform_accepts_one_that_reads_the_rules():
    class Forward(Slopes):
        @jf.rule(jf.any_primitive, primitives.custom_jvp_call_p)
        def push(self, op, *args):
            return super().push(op, *args)

    cases = check_transform(Forward(), jnp.sin, seeded(X)).cases
    assert {x.outcome for x in cases if x.inside.startswith("custom")} == {"agrees"}


class Quantised(jf.Box):
    values: jax.Array
    scale: jax.Array

    def materialize(self):
        return self.values * self.scale


class LowRank(jf.Box):
    base: jax.Array
    a: jax.Array
    b: jax.Array

    def materialize(self):
        return self.base + self.a @ self.b


class Centred(Quantised):
    def materialize(self):
        return self.values * self.scale - self.values.mean(0)


class Indexed(Quantised):
    def materialize(self):
        return self.values * self.scale[:, None]


VALUES = (9 * normal(0, 4, 4, 4)).astype(jnp.int8)
STACKS = {
    "channels": (Quantised(VALUES, normal(1, 4, 1, 4)), 4),
    "one scale": (Quantised(VALUES, jnp.float32(0.1)), 4),
    "a shared vector as long as the stack": (Quantised(VALUES, normal(1, 4)), 4),
    "a shared row": (Quantised(VALUES, normal(1, 1, 1, 4)), 4),
    "low rank": (LowRank(normal(1, 4, 4, 4), normal(2, 4, 4, 2), normal(3, 4, 2, 4)), 4),
    "a shared factor": (LowRank(normal(1, 4, 4, 4), normal(2, 4, 4, 2), normal(3, 2, 4)), 4),
    "layers mixed": (Centred(VALUES, normal(1, 4, 1, 4)), 0),
    "code for the whole stack": (Indexed(VALUES, normal(1, 4, 4)), 0),
}


@pytest.mark.parametrize("name", STACKS)
def test_stacked_layers_are_sliced_where_that_is_provably_the_same(name):
    class CountBoxes(jf.Transform):
        @jf.rule(lax.dot_general_p)
        def matmul(self, op, x, w):
            op.state += isinstance(w, jf.Box)
            return op(x, w)

    model = lambda ws, x: lax.scan(lambda x, w: (jnp.tanh(x @ w / 9), w), x, ws)
    (box, count), x = STACKS[name], normal(4, 2, 4)
    got, boxes = CountBoxes().with_state(model)(0, box, x)
    assert boxes == count
    assert_close(got, model(box.materialize(), x))


def test_join_is_given_an_array():
    class Joined(Dual):
        def join(self, other):
            assert isinstance(other, jax.Array)
            return self, Joined(other, jnp.zeros(other.shape, other.dtype))

    class Keep(jf.Transform):
        @jf.rule(lax.mul_p)
        def mul(self, op, x, y):
            return Joined(op(x, y), jnp.zeros(()))

    loop = lambda x: lax.while_loop(lambda total: total < 5, lambda total: total * x, 1.0)
    assert Keep()(loop)(jnp.float32(2)) == Keep().eager(loop)(jnp.float32(2)) == 8


def test_a_custom_derivative_has_its_body_in_the_eager_front_end():
    class Look(jf.Transform):
        def unbox_operand(self, op, box):
            return jf.materialize(box) + len(op.bodies[0].ops)

    np.testing.assert_allclose(Look().eager(steep)(seeded(X)), np.sin(X + 1), rtol=1e-6)
