"""Rule 4: what the backward pass keeps, and what it never repeats."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Literal

import gpt2
import jaxform as jf
from tests.helpers import assert_close, lowered_matmuls, normal, primitives

X, WS = normal(0, 64, 32), [normal(i, 32, 32) / 6 for i in range(4)]


def residuals(loss, params):
    """The types that JAX keeps for the backward pass, besides the arguments."""
    jaxpr = jax.make_jaxpr(lambda p: jax.tree.leaves(jax.vjp(loss, p)[1]))(params).jaxpr
    made = {v for eqn in jaxpr.eqns for v in eqn.outvars}
    return [v.aval for v in {v for v in jaxpr.outvars if not isinstance(v, Literal)} & made]


def kept(loss, params):
    return sum(t.size * t.dtype.itemsize for t in residuals(loss, params))


def all_half(loss):
    return lambda params: loss(jax.tree.map(lambda x: x.astype(jnp.bfloat16), params))


def mlp(activation):
    def loss(params):
        x, ws = params
        for w in ws:
            x = activation(x @ w + 0.1)
        return jnp.sum(x**2)

    return loss


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu, jax.nn.gelu])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_mlp_keeps_one_half_value_for_each_layer(activation, wrap):
    loss = wrap(mlp(activation))
    assert kept(jf.autocast(loss), (X, WS)) == 4 * X.size * 2 < kept(all_half(loss), (X, WS))


@pytest.mark.parametrize("scan", [False, True])
def test_a_transformer_keeps_less_than_casting_everything(scan):
    params = jax.eval_shape(lambda: gpt2.random_params(512, 128, depth=3, context=128))
    loss = lambda params: gpt2.loss(params, jnp.zeros((16, 128), int), scan)
    assert kept(jf.autocast(loss), params) < 0.6 * kept(all_half(loss), params)
    casts = jf.autocast(loss, fuse=False), jf.autocast(loss), loss
    unfused, fused, wide = (lowered_matmuls(jax.grad(f), params) for f in casts)
    assert unfused == ["bf16"] * len(wide)
    assert fused == ["bf16"] * (len(wide) + (1 if scan else 3))  # Attention makes its scores again.


def test_recomputing_changes_no_result():
    on, off = (jf.autocast(mlp(jax.nn.gelu), recompute=r) for r in (True, False))
    assert "remat2" not in primitives(off, (X, WS))
    assert on((X, WS)) == off((X, WS))
    assert_close(jax.grad(on)((X, WS)), jax.grad(off)((X, WS)), 1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("fill", [-jnp.inf, -1e9])
@pytest.mark.parametrize("use", [jax.nn.softmax, lambda s: jax.nn.logsumexp(s, -1, keepdims=True)])
def test_large_logits_are_kept_in_half_without_losing_their_differences(dtype, fill, use):
    def loss(x):
        scores = jnp.where(jnp.tri(64, 32, dtype=bool), x @ WS[0] + 1e5, fill)
        return jnp.sum(use(scores) * X)

    cast = jf.autocast(loss, dtype)
    assert [t.dtype for t in residuals(cast, X) if t.shape == X.shape] == [dtype]
    assert cast(X) == jf.autocast(loss, dtype, recompute=False)(X)
    assert_close(jax.grad(cast)(X), jax.grad(loss)(X), 0.015)


def test_dropout_keeps_its_mask_and_draws_once():
    def loss(x):
        mask = jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
        return jnp.sum(jnp.where(mask, jnp.tanh(x @ WS[0]), 0.0) @ WS[1])

    cast = jf.autocast(loss)
    large = sorted(t.dtype.name for t in residuals(cast, X) if t.shape == X.shape)
    assert large == ["bfloat16", "bool"]
    assert primitives(jax.grad(cast), X).count("random_bits") == 1
    assert_close(jax.grad(cast)(X), jax.grad(loss)(X), 0.01)


def test_effects_and_callbacks_run_once():
    calls = []

    def double(x):
        calls.append("pure")
        return 2 * x

    def loss(x):
        h = jnp.tanh(x @ WS[0])
        jax.debug.callback(lambda _: calls.append("debug"), h)
        scale = jax.pure_callback(double, X, lax.stop_gradient(h))
        return jnp.sum(jnp.tanh((h * scale) @ WS[1]))

    jax.block_until_ready(jax.jit(jax.grad(jf.autocast(loss)))(X))
    jax.effects_barrier()
    assert sorted(calls) == ["debug", "pure"]


def test_matmuls_that_are_not_differentiated_are_not_repeated():
    def loss(w):
        teacher = jax.nn.softmax(jnp.tanh(X @ WS[0]) @ WS[1])
        return jnp.sum(teacher * jnp.tanh(w[0]))

    assert lowered_matmuls(jax.value_and_grad(jf.autocast(loss)), WS[2]) == ["bf16"] * 2


def test_matmuls_that_stay_in_float32_are_not_repeated_either():
    loss, first = mlp(jnp.tanh), "*[1][0]"
    ours = lowered_matmuls(jax.grad(jf.autocast(loss, keep=first)), (X, WS))
    assert sorted(ours) == ["bf16"] * 9 + ["f32"] * 3


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
def test_a_users_checkpoint_keeps_its_policy(policy):
    def count(loss):
        return len(lowered_matmuls(jax.value_and_grad(loss), (X, WS)))

    loss = jax.checkpoint(mlp(jnp.tanh), policy=policy)
    assert count(jf.autocast(loss)) == count(loss)
    assert count(jax.checkpoint(jf.autocast(mlp(jnp.tanh)), policy=policy)) == count(loss)
    assert primitives(jf.autocast(loss), (X, WS)).count("remat2") == 1


def top_two(scores):
    p = jax.nn.softmax(scores)
    return jnp.where(p >= lax.top_k(p, 2)[0][:, -1:], p, 0) * X


def masked_after_the_peak(scores):
    e = jnp.exp(scores - lax.stop_gradient(scores.max(1, keepdims=True))) * (scores[0] < 0)
    return e / e.sum(1, keepdims=True) * X


@pytest.mark.parametrize(
    "use",
    [
        top_two,
        masked_after_the_peak,
        lambda s: jax.nn.softmax(s).max(1),
        lambda s: jax.nn.logsumexp(s, 1).sum() + s.max(0).sum(),
        lambda s: jax.nn.softmax(s, 0) * jax.nn.softmax(s, 1),
        lambda s: jax.nn.log_softmax(s)[
            jnp.arange(64), jax.random.categorical(jax.random.key(0), s)
        ],
    ],
)
def test_logits_that_are_compared_or_ranked_are_kept_exactly(use):
    loss = lambda x: use(4 * x @ WS[0]).sum()
    on, off = (jax.jit(jax.grad(jf.autocast(loss, recompute=r)))(X) for r in (True, False))
    assert_close(on, off, 1e-4)


@pytest.mark.parametrize("residual", [False, True])
def test_a_scan_keeps_its_carry_in_half_and_only_the_signs_at_a_last_relu(residual):
    def loss(params):
        def step(x, w):
            h = jax.nn.relu(x @ w + 0.1)
            return x + h @ w.T if residual else h, None

        return lax.scan(step, *params)[0].sum()

    params = X, jnp.stack(WS)
    assert kept(jf.autocast(loss), params) == 4 * X.size * (4 if residual else 3)
    assert kept(jf.autocast(loss), params) < 0.95 * kept(all_half(loss), params)


def test_a_users_policy_saves_half_results():
    loss = jax.checkpoint(mlp(jnp.tanh), policy=jax.checkpoint_policies.dots_saveable)
    assert kept(jf.autocast(loss), (X, WS)) == 4 * X.size * 2
