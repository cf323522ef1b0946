"""A kernel on several devices, however its operands are split."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform._fuse.devices import shares
from jaxform.amp.attention.kernel import Kernel
from jaxform.train import TrainStep
from tests.amp.attention import masks
from tests.amp.attention.checks import assert_right, fusions, use
from tests.amp.attention.spellings import T, attend, causal, valid
from tests.helpers import normal

GRID = Mesh(np.array(jax.devices()).reshape(2, 2), ("i", "j"))
BIAS = normal(1, 2, T, T)


@pytest.fixture
def shapes(monkeypatch):
    """Those of the queries in each call of the backward kernel. A shard's comes last."""
    seen = []

    class Spy(Kernel):
        def backward(self, x, *results):
            seen.append(x.q.shape)
            return super().backward(x, *results)

    use(monkeypatch, Spy)
    jax.clear_caches()
    return seen


def split(x, *spec):
    return jax.device_put(x, NamedSharding(GRID, P(*spec)))


def grouped(q, k, bias=0.0):
    k = k.repeat(q.shape[2] // k.shape[2], 2)
    return attend(lambda s: s + bias)(q, k, k)


def test_the_padding_of_uneven_shards_adds_nothing_to_a_shared_bias(shapes):
    def fn(x, bias, places):
        x = jax.lax.with_sharding_constraint(x[:6] + places, NamedSharding(GRID, P(("i", "j"))))
        return grouped(x, x, bias)

    assert_right(fn, (split(normal(0, 8, T, 2, 8), ("i", "j")), BIAS, normal(2, T, 2, 8)))
    assert shapes[-1] == (2, T, 2, 1, 8)


def test_more_devices_than_heads_of_keys(shapes):
    assert_right(
        grouped, (split(normal(0, 2, T, 8, 8), None, None, ("j", "i")), normal(1, 2, T, 2, 8))
    )
    assert shapes[-1] == (2, T, 1, 2, 8)


def test_a_split_batch_under_vmap(shapes):
    fn = lambda x, bias: jax.vmap(lambda x: grouped(x, x, bias))(x.reshape(2, 4, T, 2, 8))
    assert_right(fn, (split(normal(0, 8, T, 2, 8), ("i", "j")), BIAS))
    assert np.prod(shapes[-1]) == 2 * T * 2 * 8


@pytest.mark.parametrize(
    "edit",
    [
        lambda s, _: causal(s),
        lambda s, keep: jnp.where(keep, s, -jnp.inf),
        lambda s, keep: jnp.where(keep, s / 2, jnp.full_like(s, -jnp.inf)),
    ],
    ids=["causal", "padding", "full_like"],
)
def test_a_mask_that_vmap_broadcasts_on_a_mesh(edit, shapes):
    fn = jax.vmap(lambda x, keep: attend(edit)(x, x, x, keep), (0, None))
    args = split(normal(0, 2, 2, T, 2, 8), "i", "j"), split(valid(T, T // 2), "j")
    assert [each.fused for each in fusions(fn, args)] == [True]
    assert_right(fn, args)
    assert np.prod(shapes[-1]) == T * 2 * 8


def test_inside_a_partly_manual_shard_map(shapes):
    specs = {"in_specs": (P("i"), P()), "out_specs": P("i"), "axis_names": {"i"}}
    fn = jax.shard_map(lambda x, bias: grouped(x, x, bias[0]), mesh=GRID, **specs)
    assert_right(fn, (split(normal(0, 4, T, 4, 8), "i"), BIAS))
    assert shapes[-1] == (2, T, 2, 1, 8)


@pytest.mark.parametrize("name", ["packed", "prefix", "sink_and_empty_rows"])
@pytest.mark.parametrize("is_manual", [False, True])
def test_masks_that_depend_on_data(name, is_manual, shapes, short_blocks):
    fn, args = masks.CASES[name][0]()
    specs = tuple(P("i") if np.ndim(x) > 1 else P() for x in args)
    fn = jax.shard_map(fn, mesh=GRID, in_specs=specs, out_specs=P("i")) if is_manual else fn
    assert_right(fn, tuple(split(x, *spec) for x, spec in zip(args, specs, strict=True)))
    assert np.prod(shapes[-1][:-4]) == 1


def test_the_compilation_caches_key_follows_from_the_program(shapes):
    def callbacks(scale):
        jax.clear_caches()
        x = split(normal(0, 4, T, 2, 8), "i")
        fn = jf.autocast(attend(lambda s: scale * s))
        lowered = jax.jit(jax.grad(lambda x: jnp.sin(fn(x, x, x)).sum())).lower(x)
        return lowered, re.findall(
            r'CustomSPMDPartitioning.*backend_config = "(\w+)"', lowered.as_text()
        )

    (first, names), (second, again), (_, others) = map(callbacks, (1.0, 1.0, 2.0))
    assert len(set(names)) == 2
    assert (again, first.as_text()) == (names, second.as_text())
    assert not set(names) & set(others)
    del first
    second.compile()


@pytest.mark.parametrize(("heads", "shard"), [(8, (128, 1, 2, 8)), (1, (32, 1, 1, 8))])
def test_a_split_sequence(heads, shard, shapes, monkeypatch):
    """Each device takes whole heads if there are enough, and otherwise some of the queries."""
    monkeypatch.setattr(shares, "_SHORTEST_SHARE", 1)
    fn = lambda q, k: attend(causal)(q, *[k.repeat(heads // k.shape[2], 2)] * 2)
    q, k = (normal(i, 1, 128, n, 8) for i, n in enumerate((heads, min(heads, 2))))
    args = tuple(split(x, None, ("i", "j")) for x in (q, k))
    assert_right(fn, args)
    assert shapes[-1][1:] == shard[1:] and shard[0] <= shapes[-1][0] <= shard[0] + 1
    (row,) = fusions(fn, args)
    assert "split over j" in row.detail


def library(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def for_a_tpu(fn, *args, **options):
    text = jax.jit(fn, **options).trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text and "CustomSPMDPartitioning" not in text
    return text


@pytest.mark.parametrize("name", ["auto", "explicit", "in_shardings", "shard_map", "x64"])
def test_a_tpu_needs_no_custom_partitioning(name):
    kind = AxisType.Explicit if name == "explicit" else AxisType.Auto
    by_example = NamedSharding(Mesh(jax.devices(), ("i",), (kind,)), P("i"))
    fn, x, options = jf.autocast(library), jax.ShapeDtypeStruct((8, 256, 4, 64), jnp.float32), {}
    if name == "shard_map":
        fn = jax.shard_map(fn, mesh=by_example.mesh, in_specs=P("i"), out_specs=P("i"))
    if name == "in_shardings":
        options = {"in_shardings": by_example}
    else:
        x = x.update(sharding=by_example)
    with (
        jax.enable_x64(name == "x64"),
        jax.set_mesh(by_example.mesh if name == "explicit" else None),
    ):
        text = for_a_tpu(jax.grad(lambda x: jnp.sin(fn(x, 2 * x, -x)).sum()), x, **options)
    assert "tensor<2x4x256x128xbf16>" in text  # A device has two examples, with all their heads.


def test_an_fsdp_step_for_a_tpu():
    def loss(params, batch):
        return jnp.square(library(*((batch @ w).reshape(8, 256, 2, 64) for w in params))).mean()

    step = TrainStep(loss, optax.sgd(0.1), mesh=GRID, sharding="fsdp")
    text = for_a_tpu(step, step.init([jnp.ones((16, 128))] * 3), jnp.ones((8, 256, 16)))
    assert "tensor<2x2x256x128xbf16>" in text
