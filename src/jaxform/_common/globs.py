"""Choosing scopes and the leaves of a pytree, by globs or by predicates."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import jax

Predicate = TypeVar("Predicate")
_Chooser: TypeAlias = str | Callable[[str, jax.Array], bool]
Selection: TypeAlias = _Chooser | Iterable[_Chooser]
_LISTED = 30


@functools.lru_cache(maxsize=256)
def _compile(glob: str) -> re.Pattern[str]:
    parts = {"*": ".*", "?": "."}
    return re.compile("".join(parts.get(c) or re.escape(c) for c in glob) + r"([/.\[].*)?", re.S)


def matches(glob: str, text: str) -> bool:
    """A glob that matches a scope or a path also matches everything below it."""
    return _compile(glob).fullmatch(text) is not None


def listed(
    option: str, selection: str | Predicate | Iterable[str | Predicate], takes: str
) -> tuple[str | Predicate, ...]:
    """The entries of an option that takes one glob or predicate, or several."""
    is_many = isinstance(selection, Iterable) and not (
        isinstance(selection, str) or callable(selection)
    )
    entries: tuple = (
        tuple(selection) if is_many and isinstance(selection, Iterable) else (selection,)
    )
    for entry in entries:
        if not (isinstance(entry, str) or callable(entry)):
            raise TypeError(f"{option} takes {takes}, not {entry!r}.")
    return entries


def choosers(option: str, selection: Selection) -> tuple[_Chooser, ...]:
    return listed(option, selection, "globs such as '*lora*', or a function (path, array)")


def selected(
    option: str, selection: Selection | None, paths: Sequence[str], leaves: Sequence[jax.Array]
) -> list[bool]:
    """Whether each leaf is chosen. With None, all are."""
    if selection is None:
        return [True] * len(paths)
    chosen = [False] * len(paths)
    for entry in choosers(option, selection):
        flags = [
            matches(entry, path) if isinstance(entry, str) else bool(entry(path, leaf))
            for path, leaf in zip(paths, leaves, strict=True)
        ]
        if not any(flags):
            raise ValueError(f"{option}'s {entry!r} matches none of the paths: {listing(paths)}")
        chosen = [a or b for a, b in zip(chosen, flags, strict=True)]
    return chosen


def listing(names: Sequence[str]) -> str:
    more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return (", ".join(names[:_LISTED]) or "none") + more
