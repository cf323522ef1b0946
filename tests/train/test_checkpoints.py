"""Checkpoints open in other steps, and those of every release still open."""

import pathlib
import shutil
import socket
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend, gpath
from flax import serialization
from orbax.checkpoint import v1

from jaxform.train import restore
from tests.helpers import assert_close, mesh
from tests.train.stored import programs
from tests.train.stored.programs import X, start, weights

FOLDER = pathlib.Path(programs.__file__).parent
STORED = [
    *("4af21f5-bfloat16", "4af21f5-float16", "4fa6bea-float16", "4fa6bea-half_weights"),
    *("4fa6bea-lookahead", "4fa6bea-master", "4fa6bea-master_of_nothing"),
    *("f1bd813-float16", "f1bd813-half_weights"),
]


@pytest.mark.parametrize("stored", STORED)
def test_a_releases_run_goes_on(stored, tmp_path):
    shutil.unpack_archive(FOLDER / f"{stored}.zip", tmp_path)
    name = stored.partition("-")[2]
    has_no_copies = stored == "4fa6bea-half_weights"  # Later releases keep them by default.
    step, like = start(name, **({"master": False} if has_no_copies else {}))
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


@pytest.fixture(scope="module")
def states():
    """A bfloat16 step's state, and a function that gives a float16 step's state at some step."""
    state = start("float16")[1]
    return start("bfloat16")[1], lambda number: state.replace(step=jnp.int32(number))


def test_the_folders_of_a_checkpoint_manager(tmp_path, states):
    like, at = states
    with ocp.CheckpointManager(tmp_path) as manager:
        for number in (9, 10):
            manager.save(number, args=ocp.args.StandardSave(at(number)))
    (tmp_path / "11.orbax-checkpoint-tmp").mkdir()  # As an interrupted save leaves it.
    assert restore(tmp_path / "9", like).step == 9
    assert restore(tmp_path / "9" / "default", like).step == 9
    assert restore(tmp_path, like).step == 10


def test_a_checkpoint_of_the_v1_api(tmp_path, states, monkeypatch):
    like, at = states
    v1.save(tmp_path / "saved", at(3))
    monkeypatch.chdir(tmp_path)
    restored = restore("saved", like)
    assert restored.step == 3
    assert_close(weights(restored), weights(at(3)), 0)


def test_a_state_among_other_items(tmp_path, states):
    like, at = states
    others = {"data": ocp.args.JsonSave({"row": 7}), "average": ocp.args.StandardSave({"w": X})}
    with ocp.CheckpointManager(tmp_path) as manager:
        save = lambda number, **items: manager.save(number, args=ocp.args.Composite(**items))
        save(1, **others)
        save(2, train=ocp.args.StandardSave(at(2)), **others)
        save(3, actor=ocp.args.StandardSave(at(3)), critic=ocp.args.StandardSave(at(3)))
    assert restore(tmp_path / "2", like).step == 2
    with pytest.raises(ValueError, match="holds no TrainState"):
        restore(tmp_path / "1", like)
    with pytest.raises(ValueError, match="several states: actor, critic"):
        restore(tmp_path / "3", like)


def test_a_folder_without_a_checkpoint(tmp_path, states):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        restore(tmp_path / "absent", states[0])
    with pytest.raises(FileNotFoundError, match="holds no Orbax checkpoint"):
        restore(tmp_path, states[0])


def test_a_bucket(tmp_path, states, monkeypatch):
    """A local folder stands for the bucket, so no request is made."""
    like, at = states
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", at(4))
    local = lambda path: str(path).replace("gs://bucket", str(tmp_path))

    def redirected(real, *methods):
        fake = mock.MagicMock(spec=["__enter__", "__exit__", *methods])
        fake.__enter__.return_value = fake
        fake.__exit__.return_value = False
        for name in methods:
            method = getattr(real, name)
            getattr(fake, name).side_effect = lambda x, *xs, f=method: f(local(x), *xs)
        return fake

    files = redirected(backend.os_backend, "exists", "glob", "isdir", "listdir", "open")
    reader = redirected(checkpointer, "metadata", "restore")
    monkeypatch.setattr(socket.socket, "connect", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(gpath._GPath, "_backend", files)
    monkeypatch.setattr(ocp, "StandardCheckpointer", lambda: reader)
    assert restore("gs://bucket/run", like).step == 4
    assert str(reader.restore.call_args.args[0]) == "gs://bucket/run"
