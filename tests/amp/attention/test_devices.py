"""A kernel on several devices, however its operands are split."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform.amp.attention.kernel import Kernel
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
