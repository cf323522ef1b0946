"""`sow`: the identity, with a name."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import markers
from jaxform._common import trees
from jaxform._common.trees import PyTree

T = TypeVar("T")

# Under a harvest a sow has an effect, so that JAX neither drops nor repeats it. Elsewhere it has
# none, and costs nothing. This is part of the key of JAX's caches.
harvesting = jax.make_user_context(False)


class _Sown(jax.debug.DebugEffect):
    """JAX allows a debug effect in every construct."""


_SOWN = _Sown()


@dataclasses.dataclass(frozen=True)
class SownStructure:
    """A sown pytree, less its arrays and numbers. `static` has None in their places."""

    tree: PyTree
    static: tuple[Any, ...]

    @classmethod
    def split(cls, value: Any) -> tuple[list[Any], SownStructure]:
        leaves, tree = jax.tree.flatten(value)
        traced = [trees.is_array(x) or isinstance(x, numbers.Number) for x in leaves]
        static = tuple(None if t else x for x, t in zip(leaves, traced, strict=True))
        return [x for x, t in zip(leaves, traced, strict=True) if t], cls(tree, static)

    def build(self, arrays: Sequence[Array]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten([next(remaining) if x is None else x for x in self.static])

    def __repr__(self) -> str:
        return repr(self.tree)


def _batch(args: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    results = sow_p.bind(
        *markers.lanes_first(args, axes), **params | {"lanes": params["lanes"] + 1}
    )
    return results, [0] * len(results)


sow_p = markers.marker("sow", _batch, lambda kept, **_: {_SOWN} if kept else set())


def _bind(value: T, extra: Sequence[Array], tag: Hashable, name: str, mode: str) -> T:
    if not isinstance(name, str):
        raise TypeError(f"The name of a sown value must be a string, not {name!r}.")
    arrays, structure = SownStructure.split(value)
    results = sow_p.bind(
        *map(jnp.asarray, (*arrays, *extra)),
        count=len(arrays),
        structure=structure,
        tag=tag,
        path=(name,),
        mode=mode,
        lanes=0,
        kept=harvesting.value,
    )
    if not harvesting.value:  # A Python number may be needed as one, for a shape.
        results = [y if trees.is_array(x) else x for x, y in zip(arrays, results, strict=True)]
    return structure.build(results)


def sow(value: T, *, tag: Hashable, name: str, mode: str = "strict", key: Any = None) -> T:
    """Return `value`, and offer it to any harvest of `tag` around this call.

    Args:
        value: Any pytree.
        tag: Which harvests see it.
        name: Its key in their dictionaries.
        mode: What happens if the name is sown again. "strict" refuses, "clobber" keeps the last
            value, and "append" stacks them all.
        key: Arrays to tie the sow to. JAX's `grad` moves whatever does not change in a loop out
            of it, so a sow of such a value needs the loop's carry here to be seen at each step.
    """
    if mode not in ("strict", "clobber", "append"):
        raise ValueError(
            f"The mode of {name!r} must be 'strict', 'clobber' or 'append', not {mode!r}."
        )
    return _bind(value, trees.partition(key)[0], tag, name, mode)


def sow_cond(value: T, pred: Array, *, tag: Hashable, name: str, mode: str = "cond_clobber") -> T:
    """Like `sow`, but only where the scalar `pred` holds.

    A harvest reaps the last value whose predicate held, or zeros if none did, and a plant takes
    the place of only those values.
    """
    if mode != "cond_clobber":
        raise ValueError(f"The mode of {name!r} must be 'cond_clobber', not {mode!r}.")
    if jnp.shape(pred):
        raise ValueError(
            f"The predicate of {name!r} must be a scalar, not of shape {jnp.shape(pred)}."
        )
    return _bind(value, [jnp.asarray(pred, bool)], tag, name, mode)
