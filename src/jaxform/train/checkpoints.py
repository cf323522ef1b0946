"""Reading a checkpoint into a step that has another dtype, or master copies."""

from __future__ import annotations

import dataclasses
import os
import sys

import jax
import jax.numpy as jnp

from jaxform import LossScale
from jaxform._common.trees import is_key

from .optimiser import Mastered
from .state import TrainState


def restore(path: str | os.PathLike[str], like: TrainState) -> TrainState:
    """Read a state that Orbax's `StandardCheckpointer` saved. It needs `orbax-checkpoint`.

    Orbax itself needs `like` to have exactly the saved tree. Here, either may lack the loss scale,
    and the saved one may lack master copies. The next step adds whatever it needs.

    Args:
        path: The checkpoint's folder.
        like: A state from `TrainStep.init`, of arrays or of types, which says where arrays go.
    """
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.metadata(os.path.abspath(path)).item_metadata.tree
        has_master = isinstance(saved["opt_state"], dict) and "master" in saved["opt_state"]
        like = _as_saved(
            like, has_scale=bool(jax.tree.leaves(saved["loss_scale"])), has_master=has_master
        )
        return checkpointer.restore(os.path.abspath(path), like)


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
