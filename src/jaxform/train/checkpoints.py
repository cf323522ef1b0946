"""Reading a checkpoint into a step that has another dtype, or master copies."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxform import LossScale
from jaxform._common.trees import PyTree, is_key

from .optimiser import Mastered
from .state import TrainState

if TYPE_CHECKING:
    from etils import epath

# The states of all releases have these fields, which tell them from a checkpoint's other items.
_FIELDS = frozenset({"params", "opt_state", "loss_scale"})


def restore(path: str | os.PathLike[str], like: TrainState) -> TrainState:
    """Read a state that Orbax saved. It needs `orbax-checkpoint`.

    Orbax itself needs `like` to have exactly the saved tree. Here, either may lack the loss scale,
    and the saved one may lack master copies. The next step adds whatever it needs.

    Args:
        path: A checkpoint's folder, such as `"step-1"` or `"gs://bucket/run/1"`. For the folder of
            a `CheckpointManager`, its latest finished step is read.
        like: A state from `TrainStep.init`, of arrays or of types, which says where arrays go.

    Raises:
        FileNotFoundError: If the folder is missing, or holds no checkpoint.
        ValueError: If the checkpoint holds no `TrainState`, or several.
    """
    import orbax.checkpoint as ocp
    from etils import epath

    folder = epath.Path(path)
    if not folder.is_absolute():  # A bucket's path is absolute, and resolving it would spoil it.
        folder = folder.resolve()
    checkpoint = _checkpoint_in(folder)
    with ocp.StandardCheckpointer() as checkpointer:
        trees = {
            item: checkpointer.metadata(item).item_metadata.tree for item in _items(checkpoint)
        }
        item = _only_state(checkpoint, trees)
        saved = trees[item]
        has_master = isinstance(saved["opt_state"], dict) and "master" in saved["opt_state"]
        like = _as_saved(
            like, has_scale=bool(jax.tree.leaves(saved["loss_scale"])), has_master=has_master
        )
        return checkpointer.restore(item, like)


def _checkpoint_in(folder: epath.Path) -> epath.Path:
    """The folder itself, or the latest step in that of a `CheckpointManager`."""
    import orbax.checkpoint as ocp

    if ocp.path.format_utils.is_orbax_checkpoint(folder):  # It raises if there is no such folder.
        return folder
    steps = ocp.path.step.checkpoint_steps_paths(folder)
    if not steps:
        raise FileNotFoundError(f"{folder} holds no Orbax checkpoint, and no finished step.")
    return max(steps, key=lambda step: ocp.path.step.step_from_checkpoint_name(step.name))


def _items(checkpoint: epath.Path) -> list[epath.Path]:
    """The folders of its pytrees. A manager and Orbax's v1 API give each a folder of its own."""
    import orbax.checkpoint as ocp

    is_pytree = ocp.path.format_utils.is_pytree_checkpoint
    if is_pytree(checkpoint):
        return [checkpoint]
    return sorted(item for item in checkpoint.iterdir() if item.is_dir() and is_pytree(item))


def _only_state(checkpoint: epath.Path, trees: Mapping[epath.Path, PyTree]) -> epath.Path:
    """The item whose tree is that of a `TrainState`."""
    states = [
        item for item, tree in trees.items() if isinstance(tree, dict) and tree.keys() >= _FIELDS
    ]
    if not states:
        raise ValueError(
            f"{checkpoint} holds no TrainState. To start from weights alone, read them with Orbax "
            "and give them to TrainStep.init."
        )
    if len(states) > 1:
        names = ", ".join(item.name for item in states)
        raise ValueError(f"{checkpoint} holds several states: {names}. Give the folder of one.")
    return states[0]


def _as_saved(like: TrainState, *, has_scale: bool, has_master: bool) -> TrainState:
    if isinstance(like.opt_state, Mastered) and not has_master:
        count = len(jax.tree.leaves(like.opt_state.master))
        copies = tuple(
            (position - count, i) for position, i in like._layout.copies if position >= count
        )
        like = like._but(
            opt_state=like.opt_state.inner, _layout=dataclasses.replace(like._layout, copies=copies)
        )
    if not has_scale or like.loss_scale is not None:
        return like.replace(loss_scale=like.loss_scale if has_scale else None)
    placed = lambda x: jax.ShapeDtypeStruct(
        (), jnp.result_type(x), sharding=getattr(like.step, "sharding", None)
    )
    return like.replace(loss_scale=jax.tree.map(placed, LossScale()))


def register_with_flax() -> None:
    """Let `flax.serialization` save a state. Flax is never imported."""
    if serialization := sys.modules.get("flax.serialization"):
        serialization.register_serialization_state(TrainState, _saved, _restored, override=True)


def _saved(state: TrainState) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path): jax.random.key_data(x) if is_key(x) else x
        for path, x in jax.tree.leaves_with_path(state)
    }


def _restored(like: TrainState, saved: dict[str, jax.Array]) -> TrainState:
    like = _as_saved(
        like,
        has_scale=".loss_scale.value" in saved,
        has_master=any(name.startswith(".opt_state.master") for name in saved),
    )
    if different := sorted(saved.keys() ^ _saved(like).keys()):
        raise ValueError(f"Only one of the saved state and the given one has {different[0]}.")

    def restored(path: tuple, old: jax.Array) -> jax.Array:
        new = saved[jax.tree_util.keystr(path)]
        if is_key(old):
            new = jax.random.wrap_key_data(jnp.asarray(new), impl=jax.random.key_impl(old))
        if new.shape != old.shape:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {old.shape}, but was saved with "
                f"{new.shape}."
            )
        return jax.device_put(new, getattr(old, "sharding", None))

    return jax.tree.map_with_path(restored, like)
