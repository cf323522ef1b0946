"""However a mixture is written, it runs on its chosen tokens and gives the plain result."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxform as jf
from jaxform import debug
from tests.experts import mixtures
from tests.experts.mixtures import assert_same_for_any_routing, layer, parameters, routings, rows
from tests.fuse.checks import fusions
from tests.helpers import assert_close, here, normal

BATCH = next(routings())
name_of = lambda fn: fn.__name__


def is_routed(fn, *args):
    found = rows(jf.fuse(fn), *(args or (parameters(), *BATCH)))
    return bool(found) and all(row.fused for row in found)


@pytest.mark.parametrize("spelling", mixtures.BY_GATES + mixtures.BY_INDICES, ids=name_of)
def test_each_spelling_is_routed(spelling):
    assert is_routed(layer(spelling))


@pytest.mark.parametrize("gates", mixtures.GATES, ids=name_of)
def test_each_way_to_make_gates_is_routed(gates):
    assert is_routed(layer(gates=gates))


@pytest.mark.parametrize("rank", mixtures.RANKERS, ids=name_of)
def test_each_ranking_is_routed(rank):
    assert is_routed(layer(rank=rank))


@pytest.mark.parametrize(
    "fn",
    [
        layer(mixtures.with_dropout, mixtures.by_relu),
        layer(mixtures.scan, mixtures.by_scatter, mixtures.sigmoid_with_a_bias),
        layer(mixtures.picking, hidden=mixtures.interleaved),
        layer(mixtures.gathering, rank=mixtures.switch),
        layer(mixtures.ragged, hidden=mixtures.normalised),
    ],
    ids=["dropout", "scan", "picking", "gathering", "ragged"],
)
def test_no_token_is_dropped_whatever_the_routing(fn):
    assert_same_for_any_routing(fn)


@pytest.mark.parametrize("seed", range(3))
def test_random_mixtures(seed):
    mixtures.check(seed)


def test_the_work_follows_the_chosen_pairs():
    args = parameters(32), *next(routings((4, 512), 32))
    plain, fused = (debug.cost(f, *args).matmul_flops for f in (layer(), jf.fuse(layer())))
    assert fused < 0.15 * plain


def test_a_few_tokens_read_only_their_experts_weights():
    """The weights of the experts that no token chose are NaN."""
    x, bias = normal(0, 1, 2, mixtures.WIDTH), 30.0 * (jnp.arange(mixtures.COUNT) < 2)
    params = parameters()
    spoiled = params | {"experts": {k: w.at[2:].set(jnp.nan) for k, w in params["experts"].items()}}
    assert_close(jax.jit(jf.fuse(layer()))(spoiled, x, bias), layer()(params, x, bias))


def test_a_straight_through_gate_stays_dense():
    def straight_through(scores, _):
        soft = jax.nn.softmax(scores)
        return jax.nn.one_hot(soft.argmax(-1), soft.shape[-1]) + soft - lax.stop_gradient(soft)

    (row,) = rows(jf.fuse(layer(gates=straight_through)), parameters(), *BATCH)
    assert not row.fused and "nothing proves that a gate is zero" in row.detail
    assert_same_for_any_routing(layer(gates=straight_through))


def test_a_second_reader_of_all_the_experts_is_named():
    def spelling(w, x, hidden, weights, ids):
        outputs = mixtures.all_experts(w, x, hidden)
        picked = jnp.take_along_axis(outputs, ids[..., None], 2)
        return (picked * weights[..., None]).sum(2) + jnp.square(outputs).mean(2)

    line = here() - 2
    (row,) = rows(jf.fuse(layer(spelling)), parameters(), *BATCH)
    assert not row.fused and f"test_spellings.py:{line}" in row.detail


def test_a_relu_network_is_no_mixture():
    def fn(w, x):
        return x + jax.nn.relu(jax.nn.relu(x @ w[0]) @ w[1]) * (x @ w[2])

    assert not rows(jf.fuse(fn), normal(0, 3, 64, 64), normal(1, 256, 64))


def windowed(q, k, v):
    is_near = jnp.abs(jnp.arange(64) - jnp.arange(64)[:, None]) < 8
    scores = jnp.where(is_near, jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, windowed])
def test_attention_is_no_mixture(attend):
    x = normal(0, 2, 64, 4, 8)
    assert not rows(jf.fuse(attend), x, x, x)


def test_a_ctc_loss_is_not_attention():
    def loss(w, x, labels):
        paddings = jnp.zeros(x.shape[:2]), jnp.zeros(labels.shape)
        return optax.ctc_loss(x @ w, paddings[0], labels, paddings[1]).mean()

    args = normal(0, 32, 300), normal(1, 2, 128, 32), jnp.ones((2, 80), int)
    assert "attention" not in [row.kind for row in jf.amp.explain(jf.fuse(loss), *args).fusions]


@pytest.mark.parametrize("shares_queries", [False, True])
def test_masked_attention_is_no_mixture(shares_queries):
    """Its weights are sparse gates too, and its keys may come from a stack of matrices."""

    def attend(x, w, bias, latents):
        q, k, v = jnp.einsum("btd,dcnh->cbtnh", x, w)
        if shares_queries:
            scores = jnp.einsum("qnh,bknh->bnqk", latents, k)
        else:
            scores = jnp.einsum("bqnh,bknh->bnqk", q, k)
        scores = jnp.where(jnp.tri(65, dtype=bool), jnp.tanh(scores) + bias, -1e30)
        return jnp.einsum("bnqk,bknh->bqnh", jax.nn.softmax(scores), v)

    args = normal(0, 3, 65, 8), normal(1, 8, 3, 4, 2), normal(2, 4, 1, 65), normal(3, 65, 4, 2)
    assert [each.kind for each in fusions(attend, *args)] == ["attention"]
