"""The transformations that read and replace sown values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar

from jax import Array

from jaxform import Op, Transform, rule
from jaxform._common import flags
from jaxform._common.functions import wrapping
from jaxform._common.trees import PyTree

from . import plants as nesting
from .rules import Harvest
from .sowing import harvesting, sow_p
from .survey import Filter

Function = Callable[..., PyTree]
Names = Iterable[str]


def _harvester(
    tag: Hashable, allowlist: Any, blocklist: Any, exclusive: bool, reaps: bool
) -> Function:
    flags.check(exclusive=exclusive)

    def names(selection: Names) -> frozenset[str]:
        return frozenset([selection] if isinstance(selection, str) else selection)

    allowed = None if allowlist is None else names(allowlist)
    blocked = names(blocklist)

    def run(
        fn: Function, plants: PyTree, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[Any, dict[str, Any]]:
        if not isinstance(plants, Mapping):
            raise TypeError(f"The first argument must be a dictionary of plants, not {plants!r}.")
        transform = Harvest(Filter(tag, allowed, blocked, exclusive, not harvesting.value), reaps)
        with harvesting(True):
            out, (planted, reaped) = transform.with_state(fn)(dict(plants), *args, **kwargs)
        return out, nesting.nested(reaped, planted.crops)

    return run


def harvest(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Replace some of the values that `f` sows, and collect the rest.

    Args:
        f: The function.
        tag: The tag of the sows to take.
        allowlist: If given, only these names or scopes are taken.
        blocklist: These names or scopes are not.
        exclusive: Whether to hide the sows with other tags from outer harvests.

    Returns:
        A function `(plants, *args, **kwargs) -> (result, reaps)`. Both are dictionaries by name.
        A name that is planted is not reaped.

    Raises:
        ValueError: When called, if a plant has an unknown name or the wrong type, or if a value
            is sown where its mode does not allow.
    """
    return wrapping(f, _harvester(tag, allowlist, blocklist, exclusive, True), same_signature=False)


def call_and_reap(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Like `harvest` with no plants: `(*args, **kwargs) -> (result, reaps)`."""
    run = _harvester(tag, allowlist, blocklist, exclusive, True)
    return wrapping(f, lambda f, /, *args, **kwargs: run(f, {}, *args, **kwargs))


def reap(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Like `call_and_reap`, but the function returns only what was reaped."""
    run = _harvester(tag, allowlist, blocklist, exclusive, True)
    return wrapping(f, lambda f, /, *args, **kwargs: run(f, {}, *args, **kwargs)[1])


def plant(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Like `harvest`, but `(plants, *args, **kwargs) -> result`. An outer harvest gets the rest."""
    run = _harvester(tag, allowlist, blocklist, exclusive, False)
    return wrapping(f, lambda *args, **kwargs: run(*args, **kwargs)[0], same_signature=False)


class _Nest(Transform):
    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    scope: str

    @rule(sow_p)
    def sow(self, op: Op, *args: Array) -> Any:
        return op.replace(path=(self.scope, *op.params["path"]))(*args)


def nest(f: Function, *, scope: str) -> Function:
    """Put what `f` sows in a dictionary of its own, under the key `scope`."""
    if not isinstance(scope, str):
        raise TypeError(f"A scope must be a string, not {scope!r}.")
    return _Nest(scope).eager(f)
