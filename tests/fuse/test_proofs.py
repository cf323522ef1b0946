"""Programs on which a rewrite could assume something that it has not proved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.fuse.checks import assert_rows_close, assert_same_function, fusions, largest_array
from tests.fuse.programs import clip_gradient, straight_through, with_backward
from tests.helpers import normal

T, WORDS = 67, 260
Q, K, V = (normal(i, T, 4) for i in range(3))
X, W, Y = normal(3, T, 6), normal(4, 6, WORDS) / 2, np.arange(T) * 3
ROWS = np.arange(T)
DISTANCE = lambda: jnp.arange(T)[:, None] - jnp.arange(T)


def value_and_gradients(fn, *args):
    return jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs)).sum(), range(len(args))))(*args)


def assert_same_gradients(fn, *args):
    """For a `custom_vjp`, which has no forward mode."""
    assert_rows_close(value_and_gradients(jf.fuse(fn), *args), value_and_gradients(fn, *args))


def test_each_query_reads_its_own_row_of_a_table():
    def shaw(q, k, v, offsets):
        relative = (q @ offsets.T)[jnp.arange(T)[:, None], jnp.clip(DISTANCE(), -4, 4) + 4]
        return jax.nn.softmax(q @ k.T + relative) @ v

    assert_same_function(shaw, (Q, K, V, normal(5, 9, 4)))


def test_distilling_from_a_teachers_top_classes():
    def loss(x, w, top):
        return jax.nn.log_softmax(x @ w)[jnp.arange(T)[:, None], top].mean()

    assert_same_function(loss, (X, W, np.random.default_rng(0).integers(0, WORDS, (T, 5))))


@pytest.mark.parametrize(
    "rule",
    [
        with_backward(lambda x, g: g + 1e-3 * x),
        with_backward(lambda x, g: jnp.clip(g, -1e-3, 1e-3)),
        lambda x: clip_gradient(1e-3, x),
    ],
    ids=["penalty", "clip", "clip_with_a_limit"],
)
def test_a_rule_that_is_not_linear_sees_each_cotangent_whole_and_once(rule):
    def loss(x, w):
        return 7 * jax.nn.log_softmax(rule(x @ w))[ROWS, Y].mean()

    def attend(q, k, v):
        scores = rule(q @ k.T)
        weights = jax.nn.softmax(jnp.where(DISTANCE() >= 0, scores, -jnp.inf))
        return weights @ v + scores.max(-1, keepdims=True)

    for fn, args in (loss, (X, W)), (attend, (Q, K, V)):
        assert [f.fused for f in fusions(fn, *args)] == [True]
        assert_same_gradients(fn, *args)


PENALISED = with_backward(lambda x, g: g + 1e-3 * x)
ONCE_IS_IMPOSSIBLE = {
    "sliced_rows": lambda z: PENALISED(z)[:-1],
    "two_stages": lambda z: (y := PENALISED(z)) / jnp.square(y).mean(),
    "two_calls": lambda z: PENALISED(z) + PENALISED(z),
}


@pytest.mark.parametrize("name", ONCE_IS_IMPOSSIBLE)
def test_such_a_rule_stays_whole_if_it_could_not(name):
    fn = lambda x, w: jax.nn.logsumexp(ONCE_IS_IMPOSSIBLE[name](x @ w), -1)
    assert [f.fused for f in fusions(fn, X, W)] == [False]
    assert_same_gradients(fn, X, W)


BIASES = {
    "filled_with_nan": lambda: jnp.nan_to_num(jnp.take(jnp.full(9, -1e9), jnp.abs(DISTANCE()))),
    "compared_with_nan": lambda: jnp.where(jnp.sqrt(DISTANCE() + 20.0) >= 0, -1e9, 0),
    "remainder_by_zero": lambda: jnp.where(lax.rem(DISTANCE(), 0 * DISTANCE()) > 30, 0, -1e9),
    "nan_score": lambda: jnp.take(jnp.zeros(60), jnp.abs(DISTANCE())) - 1e9 * (DISTANCE() < 0),
}


@pytest.mark.parametrize("name", BIASES)
def test_a_block_is_skipped_only_if_it_is_hidden(name):
    fn = lambda q, k, v: jax.nn.softmax(q @ k.T + BIASES[name]()) @ v
    assert [f.fused for f in fusions(fn, Q, K, V)] == [True]
    assert_rows_close(jax.jit(jf.fuse(fn))(Q, K, V), jax.jit(fn)(Q, K, V))


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_a_mask_from_float64_data_that_float32_cannot_hold(scale):
    def fn(q, k, v, times):
        return jax.nn.softmax(jnp.where(times[:, None] > times, q @ k.T, -1e9)) @ v

    with jax.enable_x64():
        args = Q, K, V, scale * np.arange(1.0, T + 1)
        assert_rows_close(jax.jit(jf.fuse(fn))(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("statistic", [lambda s: s.max(-1), lambda s: jnp.exp(s).sum(-1)])
def test_a_mask_on_bare_exponentials_may_hide_the_largest_score(statistic):
    def fn(q, k, v):
        scores = q @ k.T + jnp.where(DISTANCE() >= 0, -55.0, 55.0)
        terms = jnp.exp(scores) * (DISTANCE() >= 0)
        return terms @ v / terms.sum(-1, keepdims=True), statistic(scores)[:, None] / 1e25

    assert_rows_close(jax.jit(jf.fuse(fn))(Q, K, V), fn(Q, K, V))


def test_weights_that_are_quantised_stay_so():
    quantised = lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype)
    fn = lambda q, k, v: quantised(jax.nn.softmax(q @ k.T)) @ v
    assert_rows_close(jax.jit(jf.fuse(fn))(Q, K, V), fn(Q, K, V), 1e-3)


def test_the_last_row_of_sliced_logits():
    def fn(x, w):
        logits = (x @ w)[:, :-2]
        return jax.nn.log_softmax(logits)[ROWS, Y].mean(), logits[-1].max()

    assert_same_function(fn, (X, W))


@pytest.mark.parametrize("chain", ["total", "weights", "mask", "shifted_bias"])
def test_a_long_chain_that_reuses_its_values_can_be_traced(chain):
    """A search that followed each path would take 2**60 steps."""

    def fn(q, k, v):
        steps = lambda name: range(60 if name == chain else 0)
        mask, bias = DISTANCE() >= 0, DISTANCE() / T
        for _ in steps("mask"):
            mask = mask & mask
        for _ in steps("shifted_bias"):
            bias = jnp.concatenate([bias[:, 1:], bias[:, :1]], 1)
        scores = jnp.where(mask, q @ k.T + bias, -jnp.inf)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        total = weights.sum(-1, keepdims=True)
        scale = 1 / total
        for _ in steps("total"):
            scale = scale * scale * total
        for _ in steps("weights"):
            weights = weights * weights
        return weights @ v * scale

    report = jf.amp.explain(jf.autocast(fn, force=lambda op: True), Q, K, V, trainable=())
    assert [f.fused for f in report.fusions] == [True]


def test_a_region_with_a_custom_derivative_is_the_same_operation_in_each_trace():
    """Otherwise each call outside `jit` would compile it again."""
    fused = jf.fuse(lambda q: jax.nn.softmax(straight_through(q @ q.T)) @ q)
    operations = lambda: [op.params.get("operation") for op in jf.stage(fused, Q).ops]
    first = operations()
    assert any(first) and first == operations()


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: jnp.stack([s, -s]).max(0),
        lambda s: jnp.tile(s, (1, 2))[:, 3 : T + 3],
        lambda s: s.at[:, 0].set(0.0),
        lambda s: s.at[ROWS, ROWS].add(-9.0),
        lambda s: lax.dynamic_update_slice(s, jnp.zeros((T, 2)), (0, 0)),
    ],
    ids=["stack", "tile", "set", "diagonal", "update"],
)
def test_whatever_keeps_the_rows_apart_is_fused(edit):
    assert_same_function(lambda q, k, v: jax.nn.softmax(edit(q @ k.T)) @ v, (Q, K, V))


@pytest.mark.parametrize("order", [1, -1], ids=["reference_first", "policy_first"])
def test_two_models_log_probabilities_meet(order):
    def loss(x, w, frozen):
        of_labels = lambda w: jnp.take_along_axis(jax.nn.log_softmax(x @ w), Y[:, None], -1)[:, 0]
        steps = [lambda: lax.stop_gradient(of_labels(frozen)), lambda: of_labels(w)]
        reference, policy = [step() for step in steps[::order]][::order]
        gap = reference - policy
        return jnp.mean(0.04 * (jnp.exp(gap) - gap - 1) - policy)

    args = X, W, normal(5, 6, WORDS) / 2
    assert_same_function(loss, args)
    assert largest_array(jf.fuse(loss), *args) < T * WORDS / 2
    # One matmul for the reference and three for the policy, whose logits are not made twice.
    matmuls = jax.jit(jax.value_and_grad(jf.fuse(loss), (0, 1))).lower(*args).as_text()
    assert matmuls.count("stablehlo.dot_general") == 4


def masked_attention(use):
    def fn(x, is_token):
        i = jnp.arange(len(x))
        mask = jnp.minimum((i <= i[:, None]).astype(jnp.int32), is_token)
        return use(jax.nn.softmax(jnp.where(mask > 0, x @ x.T, -1e9)) @ x, mask).sum()

    return fn


LONG = normal(6, 2048, 2), (np.arange(2048) > 5).astype(np.int32)


def test_a_mask_that_is_also_reduced_is_never_whole():
    fn = masked_attention(lambda out, mask: jnp.where((mask == 0).all(-1)[:, None], 0, out))
    assert [f.fused for f in fusions(fn, *LONG)] == [True]
    assert largest_array(jf.fuse(fn), *LONG) <= 2048 * 16
    assert_rows_close(*(jax.jit(jax.grad(f))(*LONG) for f in (jf.fuse(fn), fn)), 1e-4)


def test_a_mask_that_other_code_reads_whole_is_listed():
    fn = masked_attention(lambda out, mask: out * jnp.cumsum(mask, 0)[:, :1])
    whole, tiled = sorted(fusions(fn, *LONG), key=lambda f: f.fused)
    assert tiled.fused and "cumsum at test_proofs.py" in whole.detail
