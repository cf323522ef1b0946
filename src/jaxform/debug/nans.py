"""`find_nans`: the origin of a non-finite result."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxform import Source, all_finite, stage
from jaxform._common import primitives, trees
from jaxform._common.tables import Printable, Table

from . import observer, replay, tags

_all_finite = jax.jit(all_finite)
# The functions that have been seen to leave their arguments intact.
_NOT_DONATING: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True, repr=False)
class Origin(Printable):
    """What `find_nans` returns.

    Attributes:
        result: The path of the first result that is not finite.
        summary: One sentence on what happened.
        primitive: The name of the primitive that made the value, or None.
        argument: The path of the argument that held the value, or None.
        source: The user's `file`, `line` and `function`.
        scope: The named scopes around it.
        inside: The constructs around it, outermost first.
        index: The element of that result or argument. `vmap`'s lanes are among its axes, and in
            `shard_map` it is an index into the shard.
        iterations: For each enclosing loop, outermost first. In a reversed scan, such as a
            gradient's, it is still the position along the scanned axis.
        shard: The number of the shard, counting along the mapped axes, or None.
        backward: Whether the first NaN, or failing that the infinity, arose in a backward pass.
        sealed: Whether `primitive` holds code that could not be entered.
        value: The NaN or infinity that it made.
        operands: The first four operands there. For a primitive that is not elementwise, each
            one's element of the largest magnitude.
    """

    result: str
    summary: str
    primitive: str | None = None
    argument: str | None = None
    source: Source | None = None
    scope: str = ""
    inside: tuple[str, ...] = ()
    index: tuple[int, ...] = ()
    iterations: tuple[int, ...] = ()
    shard: int | None = None
    backward: bool = False
    sealed: bool = False
    value: Any = None
    operands: tuple[Any, ...] = ()

    def _sections(self) -> Sequence[str | Table]:
        label = "operands" if self.primitive in primitives.ELEMENTWISE else "largest operands"
        rows = {
            "at": self.source,
            "scope": self.scope,
            "inside": " > ".join(self.inside),
            "iterations": ", ".join(map(str, self.iterations)),
            "shard": self.shard,
            "index": list(self.index) or None,
            label: ", ".join("?" if x is None else f"{x:.6g}" for x in self.operands),
            "pass": self.primitive and ("backward" if self.backward else "forward"),
        }
        shown = [(name, value) for name, value in rows.items() if value not in (None, "")]
        return [self.summary, Table(("reaches", self.result), shown)]


def find_nans(fn: Callable[..., Any], *args: Any) -> Origin | None:
    """Run `fn(*args)`, and if a result is not finite, find where that value came from.

    It follows the element that reached the result, so it passes over NaNs that were masked away
    and over `-inf` masks, and goes back from a NaN to the overflow that caused it.

    A clean run costs what `fn` does. After a failure `fn` is traced and replayed up to four
    times, from the same arguments. A replay skips prints and other callbacks that return nothing,
    but repeats those that return a value, and writes to closed-over Refs. Donated arguments are
    never consumed: `fn` gets copies.

    Returns:
        None if every result is finite.
    """
    original = observer.with_own_refs((fn, args))
    result = _first_non_finite(_run(fn, args))
    if result is None:
        return None
    program = stage(original[0], *original[1])
    found = replay.locate(program)
    if found is None:
        return Origin(
            result,
            "No operation or argument is to blame in a replay. Either the function returns a "
            "non-finite constant, or the failure depends on side effects or on how XLA fused it.",
        )
    site, details = found.site, vars(found)
    shared = {
        k: details[k] for k in ("index", "iterations", "shard", "backward", "value", "operands")
    }
    if site is None:
        path = program.paths[details["argument"]]
        return Origin(result, f"The argument {path} holds {found.value}.", argument=path, **shared)
    summary = f"{site.primitive} made {found.value}."
    if found.kind == tags.CONSTANT:
        summary = f"{site.primitive} took in the constant {found.value}."
    elif found.kind == tags.NAN and not np.isnan(found.value):
        summary = f"{site.primitive} made {found.value}, which later became a NaN."
    if site.is_sealed or site.is_opaque:
        summary += f" It is {'sealed' if site.is_sealed else 'opaque'}: the search cannot enter it."
    place: dict[str, Any] = {"source": site.source, "scope": site.scope, "inside": site.inside}
    return Origin(result, summary, site.primitive, sealed=site.is_sealed, **place, **shared)


def _run(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call `fn`, keeping the arguments for a replay. They are copied until that proves needless."""
    arrays, combine = trees.partition(args, lambda x: isinstance(x, jax.Array))
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("find_nans needs real values. Call it outside jit, grad and vmap.")
    with contextlib.suppress(TypeError):  # It may have no hash.
        if fn in _NOT_DONATING:
            return fn(*combine(arrays))
    copies = [jnp.copy(x) for x in arrays]
    results = fn(*combine(copies))
    if not any(x.is_deleted() for x in copies):
        with contextlib.suppress(TypeError):
            _NOT_DONATING.add(fn)
    return results


def _first_non_finite(results: Any) -> str | None:
    arrays = trees.partition(results, lambda x: isinstance(x, jax.Array))[0]
    is_uniform = len({frozenset(x.devices()) for x in arrays}) == 1
    if is_uniform and len(arrays) == len(jax.tree.leaves(results)) and _all_finite(arrays):
        return None
    failures = (path for path, x in jax.tree.leaves_with_path(results) if not all_finite(x))
    return next((f"result{jax.tree_util.keystr(path)}" for path in failures), None)
