"""The state that rules read and write through `op.state`."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxform._compat import values
from jaxform._compat.values import PyTree

from .errors import UnsupportedError
from .forms import Form


class Missing(enum.Enum):
    """Why there is no state."""

    NOT_GIVEN = (
        "A rule used op.state, but the transform was given no state. Apply it with "
        "transform.with_state(fn), and pass the initial state as the first argument."
    )
    OUT_OF_REACH = (
        "A rule used op.state in a derivative, batching or partitioning rule of a construct that "
        "cannot take extra operands or results. "
        "Have the rule leave op.state alone when op.inside shows that "
        "construct, or move the operation out of it."
    )


def as_arrays(state: PyTree) -> Any:
    """A copy of a pytree in which every leaf is an array."""

    def convert(path: Any, leaf: Any) -> Any:
        if not (values.is_array(leaf) or isinstance(leaf, bool | int | float | complex)):
            raise TypeError(
                f"The leaves of a state must be arrays or numbers, but "
                f"state{jax.tree_util.keystr(path)} is {leaf!r}."
            )
        return values.as_array(leaf)

    return jax.tree.map_with_path(convert, state)


class StateCell:
    """The current state, shared by all the code that runs in one trace."""

    def __init__(self, value: Any = Missing.NOT_GIVEN) -> None:
        self.value = value

    @property
    def exists(self) -> bool:
        return not isinstance(self.value, Missing)

    def get(self) -> Any:
        if not self.exists:
            raise UnsupportedError(self.value.value)
        self._follow_mesh()
        return self.value

    def _follow_mesh(self) -> None:
        """`auto_axes` and `explicit_axes` retype their arguments, but know nothing of the state."""
        mesh = jax.sharding.get_abstract_mesh()

        def is_behind(x: object) -> bool:
            current = jax.typeof(x).sharding.mesh if isinstance(x, Array) else mesh
            return current != mesh and (current.shape, current.manual_axes) == (
                mesh.shape,
                mesh.manual_axes,
            )

        if not mesh.empty and any(map(is_behind, jax.tree.leaves(self.value))):
            move = lambda x: jax.sharding.reshard(x, jax.P()) if is_behind(x) else x
            self.value = jax.tree.map(move, self.value)

    def set(self, state: PyTree) -> None:
        self.get()
        self.value = as_arrays(state)

    def flatten(self) -> tuple[list[Any], Form]:
        """The leaves and the form. A missing state has no leaves."""
        if not self.exists:
            return [], Form.of(None)
        self.value = as_arrays(self.get())  # A rule may have changed a container in place.
        return jax.tree.leaves(self.value), Form.of(self.value)

    def like(self, form: Form, leaves: Sequence[Array]) -> StateCell:
        """A new cell with these leaves, or without state if this one has none."""
        return StateCell(form.tree.unflatten(leaves) if self.exists else self.value)

    def load(self, form: Form, leaves: Any) -> None:
        self.value = self.like(form, leaves).value

    def changes(self, leaves: list[Array], form: Form) -> list[str]:
        """The paths of the leaves that are no longer the ones that `flatten` gave."""
        now, current = self.flatten()
        if current.tree != form.tree:
            return ["state"]
        pairs = zip(form.paths(), leaves, now, strict=True)
        return [f"state{path}" for path, old, new in pairs if old is not new]


def unify_states(before: Form, after: Form, where: str) -> Form:
    """The form that a state has on both paths through a loop or a branch."""
    unified = before.unify(after)
    if unified is not None:
        return unified
    old, new = (dict(zip(form.paths(), form.types, strict=True)) for form in (before, after))

    def show(types: dict[str, Any], path: str) -> str:
        return values.format_types([types[path]]) if path in types else "absent"

    differences = [
        f"state{path} is {show(old, path)} {where.format(show(new, path))}"
        for path in old | new
        if path not in old or path not in new or values.unify(old[path], new[path]) is None
    ] or [f"the state is {before.tree} {where.format(after.tree)}"]
    raise TypeError(
        f"The type of the state must not depend on the path taken: {'; '.join(differences)}. "
        "Give the initial state the structure, shapes and dtypes that the rules produce."
    )
