"""Attention and losses on a sequence that is split over devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxform as jf
from jaxform._fuse.devices import shares
from jaxform._fuse.loops import online_softmax
from jaxform._fuse.loops.scores import ScoreTile
from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh, normal

LENGTH = 128
pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture(autouse=True)
def _short_shares(monkeypatch):
    monkeypatch.setattr(shares, "_SHORTEST_SHARE", 16)


def behind(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])[None]


def hide(is_seen, scores, fill=-1e9):
    return jnp.where(is_seen, scores, fill)


def with_dropout(weights):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.7, weights.shape), weights, 0)


def slopes(scores):
    return jnp.arange(1, scores.shape[1] + 1)[:, None, None] / 50 * behind(scores)


softmax = jax.nn.softmax
# Each gives the weights, from the scores and each token's document.
WEIGHTS = {
    "causal": lambda s, _: softmax(hide(behind(s) >= 0, s)),
    "window": lambda s, _: softmax(hide((behind(s) >= 0) & (behind(s) < 40), s)),
    "both_sides": lambda s, _: softmax(hide((behind(s) > -9) & (behind(s) < 9), s, -jnp.inf)),
    "documents": lambda s, ids: softmax(hide(ids[:, None, :, None] == ids[:, None, None], s)),
    "empty_rows": lambda s, ids: softmax(
        hide((behind(s) >= 0) & (behind(s) < 9) & (ids[:, None, None] != 1), s)
    ),
    "alibi_dropout": lambda s, _: with_dropout(softmax(hide(behind(s) >= 0, s - slopes(s)))),
    "whole_rows": lambda s, _: softmax(s) - softmax(2 * s) / 2,
}


def attention(name, queries=None):
    def loss(q, k, v, ids):
        weights = WEIGHTS[name](jnp.einsum("btnh,bsnh->bnts", q[:, :queries], k), ids)
        return jnp.sin(jnp.einsum("bnts,bsnh->btnh", weights, v)).sum()

    return loss


def arguments(examples=1, heads=1):
    ids = np.tile(np.arange(LENGTH) // 50, (examples, 1))
    return *(normal(i, examples, LENGTH, heads, 8) / 2 for i in range(3)), ids


def compiled_if_right(fn, args, sharding=None, transform=jf.fuse, tolerance=1e-5):
    sharding = sharding or NamedSharding(mesh(), PartitionSpec(None, "i"))
    placed = jax.device_put(args, sharding)
    step = jax.jit(jax.value_and_grad(transform(fn), (0, 1, 2))).lower(*placed).compile()
    expected = jax.jit(jax.value_and_grad(fn, (0, 1, 2)))(*args)
    assert_close(jax.device_get(step(*placed)), expected, tolerance)
    return step.as_text()


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_device_takes_some_queries(name):
    text = compiled_if_right(attention(name), arguments(heads=1 + 2 * (name == "alibi_dropout")))
    is_windowed = name in ("window", "both_sides")
    assert ("all-gather" not in text) == is_windowed
    assert ("collective-permute" in text) == (name != "whole_rows")


def test_queries_that_the_devices_do_not_divide():
    compiled_if_right(attention("alibi_dropout", queries=LENGTH - 3), arguments())


@pytest.mark.parametrize(("examples", "heads"), [(1, 4), (2, 2)])
def test_heads_and_examples_are_shared_out_first(examples, heads):
    text = compiled_if_right(attention("alibi_dropout"), arguments(examples, heads))
    assert "all-to-all" in text and "all-gather" not in text


def test_groups_of_heads_are_shared_out():
    def loss(q, k, v, _):
        grouped = jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)
        return jnp.sin(grouped).sum()

    assert "collective-permute" not in compiled_if_right(loss, arguments(heads=4))


def test_an_explicit_mesh_says_what_is_split():
    explicit, args = mesh(kind=AxisType.Explicit), arguments(4)
    fn = jf.fuse(lambda q, k, v: softmax(q @ k.mT) @ v)
    for spec, is_spread in (PartitionSpec(None, "i"), True), (PartitionSpec("i"), False):
        with jax.set_mesh(explicit):
            q = jax.device_put(args[0][:, :, 0], spec)
            k = jax.device_put(args[1][:, :, 0], PartitionSpec(spec[0]))
            (row,) = jf.amp.explain(fn, q, k, k).fusions
            found = jax.device_get(jax.jit(fn)(q, k, k))
        assert ("split over i" in row.detail) == is_spread
        assert_close(found, fn(args[0][:, :, 0], *[args[1][:, :, 0]] * 2))


def test_a_causal_mask_is_balanced(monkeypatch):
    """With their own queries, the devices would visit 3, 7, 11 and 15 pairs of blocks."""
    visits, update = [], ScoreTile.updated

    def counting(self, running):
        note = lambda device, _: visits.append(int(device)) or np.float32(0)
        zero = jax.pure_callback(note, running[0].sum(), jax.lax.axis_index("i"), self.scores)
        return [x + zero for x in update(self, running)]

    args, split = arguments(), NamedSharding(mesh(), PartitionSpec(None, "i"))
    monkeypatch.setattr(online_softmax, "_MASKED_SIDE", 16)
    monkeypatch.setattr(ScoreTile, "updated", counting)
    jax.block_until_ready(jax.jit(jf.fuse(attention("causal")))(*jax.device_put(args, split)))
    assert np.bincount(visits).tolist() == [9] * 4


@pytest.mark.parametrize("shift", [0, 1])
def test_a_loss_stays_split(shift):
    def loss(x, w, bias, labels):
        logits = x[:, : LENGTH - shift] @ w + bias[None, None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:, shift:]).mean()

    args = normal(0, 2, LENGTH, 8), normal(1, 8, 300), normal(2, 300), arguments(2)[3]
    split, whole = (NamedSharding(mesh(), x) for x in (PartitionSpec(None, "i"), PartitionSpec()))
    text = compiled_if_right(loss, args, (split, whole, whole, split))
    assert not re.search(r"f32\[\S*,8\]\S* all-gather", text)


def language_model(params, tokens):
    x = params["embed"][tokens]
    heads = [(x @ w).reshape(*tokens.shape, 1, -1) for w in params["qkv"]]
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
    logits = (x @ params["embed"].T)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AxisType.Auto, {"microbatches": 2}),
        (AxisType.Explicit, {"sharding": "fsdp"}),
        (AxisType.Auto, {"independent": True}),
    ],
    ids=["microbatches", "fsdp", "independent"],
)
def test_a_train_step(kind, options):
    params = {"embed": normal(0, 300, 32) / 4, "qkv": normal(1, 3, 32, 32) / 4}
    tokens = np.random.default_rng(0).integers(
        0, 300, (2 * options.get("microbatches", 1), LENGTH), np.int32
    )
    grid = jax.make_mesh((2, 2), ("data", "time"), (kind,) * 2)
    step = TrainStep(language_model, optax.sgd(1.0), mesh=grid, sequence_axes="time", **options)
    state = step.init(params)
    assert "collective_permute" in step.lower(state, tokens).as_text()
    state, metrics = step(state, tokens)
    grads = jax.tree.map(np.subtract, params, jax.device_get(state.params))
    loss, expected = jax.jit(jax.value_and_grad(language_model))(params, tokens)
    assert_close(jax.device_get(metrics.loss), loss, 1e-3)
    assert_close(grads, expected, 0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_axes": "j"}, "sequence_axes must be among"),
        ({"sequence_axes": "i", "batch_axes": "i"}, "must not share"),
        ({"sequence_axes": "i", "unpad": True}, "Pack the examples"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        TrainStep(language_model, optax.sgd(1.0), mesh=mesh(), **options)
