import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.corpus import EVENTS, PROGRAMS
from tests.helpers import assert_close, normal, primitives

X = normal(0, 100)


def bits(tree):
    return [(jax.typeof(x), np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


def wasteful(x):
    jnp.tanh(x)
    return lax.sin(x) + lax.sin(x) * (
        jnp.float32(2) * 3 + lax.reduce_sum(lax.full((2,), 1.5), (0,))
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: lax.while_loop(lambda c: c[0] == x[0], f, x),
        lambda f: lambda x: lax.cond(x[0] > 0, f, lax.neg, x),
    ],
)
def test_dead_repeated_and_constant_work_goes_from_every_body(wrap):
    fn = wrap(wasteful)
    names = primitives(jf.simplify(fn), X)
    assert [names.count(n) for n in ("tanh", "sin", "mul", "add", "reduce_sum")] == [0, 1, 1, 1, 0]
    assert bits(jf.simplify(fn)(X)) == bits(fn(X))
    assert bits(jax.jit(jf.simplify(fn))(X)) == bits(jax.jit(fn)(X))


@pytest.mark.parametrize("name", [*PROGRAMS][::3])
def test_results_are_bit_identical(name):
    program = PROGRAMS[name]()
    plain, simple = (
        jax.jit(lambda x, f=f: f(x, *program.args[1:]))(program.args[0])
        for f in (program.fn, jf.simplify(program.fn))
    )
    assert bits(simple) == bits(plain)


def test_unused_results_of_calls_and_loops_go():
    fn = lambda x: lax.scan(lambda c, _: (c * c, jnp.exp(c)), x, length=2)[0]
    assert "exp" not in primitives(jf.simplify(jax.jit(fn)), X)


@pytest.mark.parametrize(
    ("start", "middle", "lossless"),
    [
        ("bfloat16", "float32", True),
        ("int8", "float16", True),
        ("bool", "int32", True),
        ("uint8", "int16", True),
        ("float32", "bfloat16", False),
        ("float16", "bfloat16", False),
        ("bfloat16", "float16", False),
        ("int32", "float32", False),
        ("int8", "uint32", False),
    ],
)
def test_cast_pairs(start, middle, lossless):
    fn = lambda x: lax.convert_element_type(lax.convert_element_type(x, middle), start)
    x = (40 * X).astype(start)
    assert len(primitives(jf.simplify(fn), x)) == (0 if lossless else 2)
    assert bits(jf.simplify(fn)(x)) == bits(fn(x))


def test_things_that_only_look_the_same_stay_apart():
    def fn(x, key):
        with jax.threefry_partitionable(False):
            old = jax.random.bits(key, (4,))
        return x * 0.0, x * -0.0, old, jax.random.bits(key, (4,))

    assert bits(jf.simplify(fn)(X, jax.random.key(0))) == bits(fn(X, jax.random.key(0)))


def test_effects_and_refs_stay():
    def fn(x):
        ref = jax.new_ref(x)
        before = ref[...]
        ref[...] += 1
        for _ in range(2):
            jax.debug.callback(EVENTS.append, x[0])
        return before, ref[...], jax.new_ref(x)[...]

    EVENTS.clear()
    assert_close(jf.simplify(fn)(X), (X, X + 1, X))
    jax.effects_barrier()
    assert len(EVENTS) == 2


def test_a_donated_array_is_not_shared():
    consume = jax.jit(lambda x: x * x, donate_argnums=0)
    fn = lambda x: (consume(x + 1), x + 1)
    assert bits(jf.simplify(fn)(X)) == bits(fn(X))

    def recast(x):
        wide = x.astype(jnp.float32)
        return consume(x) + wide.astype(x.dtype)

    assert bits(jf.simplify(recast)(X.astype("bfloat16"))) == bits(recast(X.astype("bfloat16")))


def test_no_new_constant_lets_xla_rearrange_arithmetic():
    fn = lambda x: x[:32] / (jnp.arange(32.0) + 3)
    assert bits(jax.jit(jf.simplify(fn))(X)) == bits(jax.jit(fn)(X))


def test_a_checkpoint_still_recomputes():
    gradient = jax.value_and_grad(jax.checkpoint(lambda x: jnp.exp(jnp.exp(x)).sum()))
    assert primitives(jf.simplify(gradient), X).count("exp") == 4


def test_custom_derivatives_stay():
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda xs, ts: (xs[0], 3 * ts[0]))
    assert jax.grad(jf.simplify(lambda x: fn(x) + fn(x)))(1.0) == 6


def test_a_third_derivative_shrinks():
    third = jax.grad(jax.grad(jax.grad(lambda x: jnp.sin(x) * jnp.exp(jnp.cos(x)))))
    assert len(primitives(jf.simplify(third), X[0])) < 0.8 * len(primitives(third, X[0]))
    for x in X[:10]:
        assert bits(jax.jit(jf.simplify(third))(x)) == bits(jax.jit(third)(x))
