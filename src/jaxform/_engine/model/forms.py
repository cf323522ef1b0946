"""The static part of a value: what a trace is specialised on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxform._compat import values
from jaxform._compat.values import PyTree

_LEAF = jax.tree.structure(0)


class Form(NamedTuple):
    """The structure of an array, a box or a state, and the types of its leaves."""

    tree: PyTree
    types: tuple[values.Type, ...]

    @classmethod
    def of(cls, value: Any) -> Form:
        leaves, tree = jax.tree.flatten(value)
        return cls(tree, tuple(map(values.type_of, leaves)))

    @classmethod
    def plain(cls, type_: values.Type) -> Form:
        return cls(_LEAF, (type_,))

    @property
    def is_plain(self) -> bool:
        return self.tree == _LEAF

    @property
    def size(self) -> int:
        return len(self.types)

    def take(self, leaves: Iterator[Array]) -> Any:
        """Build a value of this form from the next leaves."""
        return self.tree.unflatten([next(leaves) for _ in self.types])

    def zeros(self) -> Any:
        return self.tree.unflatten(map(values.zeros, self.types))

    def paths(self) -> list[str]:
        numbered = self.tree.unflatten(range(self.size))
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]

    def unify(self, other: Form) -> Form | None:
        """The form that both can be coerced to without being restructured, if there is one."""
        if self.tree != other.tree:
            return None
        types = tuple(map(values.unify, self.types, other.types))
        return None if any(type_ is None for type_ in types) else Form(self.tree, types)

    def coerce(self, value: Any) -> Any:
        return self.tree.unflatten(map(values.coerce, jax.tree.leaves(value), self.types))

    def __str__(self) -> str:
        types = values.format_types(self.types)
        return types if self.is_plain else f"{self.tree.node_data()[0].__name__}({types})"


def forms_of(args: Sequence[Any], declared: Sequence[values.Type]) -> tuple[Form, ...]:
    """The forms of operands. An array has the type that its body declares."""
    return tuple(
        Form.plain(type_) if form.is_plain else form
        for form, type_ in zip(map(Form.of, args), declared, strict=True)
    )


def rebuild(forms: Iterable[Form], leaves: Iterable[Array]) -> list[Any]:
    remaining = iter(leaves)
    return [form.take(remaining) for form in forms]


def size(forms: Iterable[Form]) -> int:
    return sum(form.size for form in forms)
