"""Real libraries, against the same model with `cos` written in."""

import diffrax
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import lineax
import optax
import optimistix
import pytest
from flax import linen, nnx

import jaxform as jf
from tests.helpers import Count, Swap, assert_close, normal

KEY, X = jax.random.key(0), normal(0, 2, 4, 3)
front_ends = pytest.mark.parametrize("swap", [Swap(), Swap().eager], ids=["staged", "eager"])


def linen_model(act):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.RNN(linen.GRUCell(4, activation_fn=act))(x)
            return act(linen.remat(linen.Dense)(2)(linen.LayerNorm()(x)))

    return lambda p: Model().apply(p, X).sum(), jax.jit(Model().init)(KEY, X)


def nnx_model(act):
    rngs = nnx.Rngs(0)
    graph, state = nnx.split(nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), act))
    return lambda p: nnx.jit(lambda m: m(X).sum())(nnx.merge(graph, p)), state


def equinox_model(act):
    params, rest = eqx.partition(eqx.nn.MLP(3, 2, 4, 2, act, key=KEY), eqx.is_array)
    run = eqx.filter_jit(eqx.filter_checkpoint(lambda m: jax.vmap(m)(X[0]).sum()))
    return lambda p: run(eqx.combine(p, rest)), params


def haiku_model(act):
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.DeepRNN([hk.LSTM(4), act])
        return hk.dynamic_unroll(core, x, core.initial_state(4))[0].sum()

    return lambda p: model.apply(p, X), jax.jit(model.init)(KEY, X)


def optax_updates(act):
    optimizer = optax.apply_if_finite(optax.MultiSteps(optax.adam(0.1), 2), 3)

    def step(carry, x):
        params, state = carry
        updates, state = optimizer.update(act(params * x), state, params)
        return (optax.apply_updates(params, updates), state), None

    return lambda p: jax.lax.scan(step, (p, optimizer.init(p)), X[0])[0][0].sum(), X[1, 0]


# The solvers' own rules differentiate user code, so `act` must not depend on the parameter.
def diffrax_solve(act):
    def run(p):
        term = diffrax.ODETerm(lambda t, y, _: -p * y + act(t))
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.25, p, max_steps=8).ys.sum()

    return run, X[0, 0]


def lineax_solve(act):
    def run(p):
        operator = lineax.FunctionLinearOperator(
            lambda v: (3.0 + act(X[1, 0])) * v, p, lineax.positive_semidefinite_tag
        )
        return lineax.linear_solve(operator, p * p, lineax.CG(1e-6, 1e-6)).value.sum()

    return run, X[0, 0]


def optimistix_solve(act):
    def run(p):
        residual = lambda y, p: y + 0.1 * jnp.tanh(y) - p * act(X[1, 0])
        solver = optimistix.Newton(1e-5, 1e-5)
        return optimistix.root_find(residual, solver, jnp.zeros(3), p).value.sum()

    return run, X[0, 0]


@pytest.mark.parametrize(
    "build",
    [
        *(linen_model, nnx_model, equinox_model, haiku_model, optax_updates),
        *(diffrax_solve, lineax_solve, optimistix_solve),
    ],
)
def test_value_and_gradient(build):
    (fn, params), (rewritten, _) = build(jnp.sin), build(jnp.cos)
    expected = jax.jit(jax.value_and_grad(rewritten))(params)
    for swap in (Swap(), Swap().eager):
        assert_close(jax.jit(jax.value_and_grad(swap(fn)))(params), expected, 1e-4)


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, act=jnp.sin):
        return self.dropout(self.norm(act(self.linear(x))))


@front_ends
@pytest.mark.parametrize("style", ["argument", "callable", "method", "under nnx.jit"])
def test_nnx_updates_reach_the_caller(swap, style):
    model, twin = Block(), Block()
    run = {
        "argument": lambda: swap(lambda m: m(X))(model),
        "callable": lambda: swap(model)(X),
        "method": lambda: swap(model.__call__)(X),
        "under nnx.jit": lambda: nnx.jit(swap(lambda m: m(X)))(model),
    }[style]
    for _ in range(2):
        assert_close(run(), twin(X, jnp.cos))
    assert_close(model.norm.mean[...], twin.norm.mean[...])


@front_ends
def test_nnx_gradients(swap):
    model, twin = Block(), Block()
    actual = nnx.grad(swap(lambda m: (m(X) ** 3).sum()))(model)
    assert_close(actual, nnx.grad(lambda m: (m(X, jnp.cos) ** 3).sum())(twin), 1e-4)
    assert_close(model.norm.var[...], twin.norm.var[...])


@front_ends
def test_nnx_sharing_and_new_attributes(swap):
    def fn(a, b):
        a.linear.bias[...] += 1.0
        b.extra = nnx.Variable(jnp.sin(b.linear.bias[...]))
        return a

    first, second = Block(), Block()
    second.linear = first.linear
    assert swap(fn)(first, second) is first
    assert second.linear is first.linear
    assert_close(second.extra[...], jnp.cos(jnp.ones(3)))


def test_changing_a_closed_over_nnx_module_says_what_to_do():
    model = Block()
    with pytest.raises(Exception, match="Pass the module as an argument"):
        Swap()(lambda x: model(x))(X)


def test_staging_inside_haiku_says_what_to_do():
    with pytest.raises(jf.UnsupportedError, match=r"hk\.transform\(f\)\.apply"):
        hk.transform(lambda x: Swap()(hk.Linear(2))(x)).init(KEY, X)


@front_ends
def test_a_transformed_equinox_module_can_be_differentiated(swap):
    model, twin = (eqx.nn.MLP(3, "scalar", 4, 1, act, key=KEY) for act in (jnp.sin, jnp.cos))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: m(X[0, 0])))
    assert_close(jax.tree.leaves(gradient(swap(model))), jax.tree.leaves(gradient(twin)))


def test_state_passes_through_a_library():
    fn, params = haiku_model(jnp.sin)
    assert Count().with_state(fn)(0, params)[1] == 2 * 4 * 4


def test_an_nnx_argument_can_be_returned_unchanged_under_grad():
    graph, frozen = nnx.split(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))

    def gradient(wrap, act):
        loss = lambda x, frozen: (act(nnx.merge(graph, frozen)(x)).sum(), frozen)
        return jax.grad(wrap(loss), has_aux=True)(jnp.ones(3), frozen)

    assert_close(gradient(Swap(), jnp.sin), gradient(lambda f: f, jnp.cos))
