"""Checkpoints open in other steps, and those of every release still open."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from jaxform.train import restore
from tests.helpers import assert_close, mesh
from tests.train.stored import programs
from tests.train.stored.programs import X, start, weights

FOLDER = pathlib.Path(programs.__file__).parent
STORED = [
    *("4af21f5-bfloat16", "4af21f5-float16", "4fa6bea-float16", "4fa6bea-half_weights"),
    *("4fa6bea-lookahead", "4fa6bea-master", "4fa6bea-master_of_nothing"),
]


@pytest.mark.parametrize("stored", STORED)
def test_a_releases_run_goes_on(stored, tmp_path):
    shutil.unpack_archive(FOLDER / f"{stored}.zip", tmp_path)
    name = stored.partition("-")[2]
    step, like = start(name, **({"master": False} if name == "half_weights" else {}))
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(tmp_path / "state", like)
    assert (state.step, state.model_state) == (2, 2)
    assert_close(weights(step(state, X)[0]), np.load(tmp_path / "next.npy"), 0.01)


def test_half_weights_gain_a_master_copy(tmp_path):
    shutil.unpack_archive(FOLDER / "4fa6bea-half_weights.zip", tmp_path)
    step, like = start("half_weights", mesh=mesh(2))
    state, _ = step(restore(tmp_path / "state", like), X)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, state, like))
    assert_close(weights(state), np.load(tmp_path / "next.npy"), 0.01)


@pytest.mark.parametrize(("first", "second"), [("float16", "bfloat16"), ("bfloat16", "float16")])
def test_from_a_mesh_to_one_device_and_another_dtype(first, second, tmp_path):
    step, state = start(first, mesh=mesh(2))
    state, _ = step(state, X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
    other, like = start(second)
    types = other.init(jax.eval_shape(programs.model_of), np.int32(0), jax.random.key(0))
    for restored in (
        restore(tmp_path / "state", types),
        serialization.from_bytes(like, serialization.to_bytes(state)),
    ):
        assert all(len(x.devices()) == 1 for x in jax.tree.leaves(restored))
        assert_close(weights(restored), weights(state), 0)
        assert other(restored, X)[0].step == 2


def test_flax_serialization():
    step, state = start("master", dtype=jnp.float16, mesh=mesh())
    state, _ = step(state, X)
    like = start("master", dtype=jnp.float16, mesh=mesh())[1]
    restored = serialization.from_bytes(like, serialization.to_bytes(state))
    both = step(restored, X), step(state, X)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), *both))
