import random

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import mesh


def values(scale, flags):
    step = lambda scale, finite: (scale.update(finite), scale.update(finite).value)
    return jax.jit(lambda scale: lax.scan(step, scale, jnp.array(flags))[1])(scale).tolist()


def test_it_grows_after_exactly_the_interval():
    flags = [True] * 3 + [True, True, False] + [True] * 3
    assert values(jf.LossScale(4.0, 3), flags) == [4, 4, 8, 8, 8, 4, 4, 4, 8]


@pytest.mark.parametrize("seed", range(5))
def test_it_matches_a_python_model(seed):
    rng = random.Random(seed)
    flags, interval = [rng.random() < 0.7 for _ in range(200)], rng.randint(1, 4)
    value, run, expected = 2.0, 0, []
    for finite in flags:
        run = run + 1 if finite else 0
        if not finite or run == interval:
            value, run = min(max(value * (2 if finite else 0.5), 0.25), 16), 0
        expected.append(value)
    assert values(jf.LossScale(2.0, interval, 0.25, 16.0), flags) == expected


def test_it_never_reaches_infinity_and_goes_below_one():
    assert values(jf.LossScale(growth_interval=1), [True] * 200)[-1] == 2.0**24
    assert values(jf.LossScale(), [False] * 200)[-1] == 2.0**-14


def test_settings_survive_a_checkpoint_whatever_it_is_restored_into(tmp_path):
    scale = jf.LossScale(8.0, 2, 4.0, 16.0).update(True)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "scale", {"scale": scale})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "scale", {"scale": jf.LossScale()})["scale"]
    assert values(restored, [True] * 3 + [False] * 3) == [16, 16, 16, 8, 4, 4]


def test_dtypes_and_other_leaves():
    scale = jf.LossScale(2.0**20)
    assert scale.scale(jnp.float16(2)) == 2.0**21
    zero = np.zeros(2, jax.dtypes.float0)
    grads = scale.unscale({"h": jnp.float16(2**15), "i": jnp.int32(3), "s": "text", "z": zero})
    assert (grads["h"], grads["h"].dtype) == (2.0**-5, jnp.float16)
    assert (grads["i"], grads["s"], grads["z"] is zero) == (3, "text", True)


@pytest.mark.parametrize(
    "settings",
    [
        *({"initial": bad} for bad in (0, -1.0, np.inf, np.nan, 2.0**30, "1", jnp.ones(2))),
        *({"growth_interval": bad} for bad in (0, 1.5, True, 2**31)),
        {"minimum": 0.0},
        {"maximum": np.inf},
        {"maximum": 2.0**-20},
    ],
)
def test_invalid_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        jf.LossScale(**settings)


def test_misuse():
    with pytest.raises(AttributeError, match="immutable"):
        jf.LossScale().value = 1.0
    for bad in ({"w": jnp.ones(2)}, jnp.ones(2, bool), jnp.float32(1)):
        with pytest.raises(TypeError, match="one boolean"):
            jf.LossScale().update(bad)


def test_all_finite():
    assert jf.all_finite({"a": jnp.full(9, 3e38), "b": [None, "text", 1, jax.random.key(0)]})
    assert jf.all_finite([])
    for bad in (jnp.float16(jnp.inf), jnp.array([0, jnp.nan]), float("inf"), np.array(np.nan * 1j)):
        assert not jf.all_finite([jnp.ones(2), bad])


def test_replicas_agree():
    check = lambda x: jf.all_finite(x, "i")[None]
    answers = jax.shard_map(check, mesh=mesh(), in_specs=P("i"), out_specs=P("i"))
    assert answers(jnp.array([0, 0, jnp.inf, 0])).tolist() == [False] * 4


def test_flax_serialises_it():
    scale = jf.LossScale(8.0, growth_interval=3).update(True)
    restored = serialization.from_bytes([jf.LossScale()], serialization.to_bytes([scale]))
    assert jax.tree.leaves(restored) == jax.tree.leaves(scale)
