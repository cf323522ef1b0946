"""`find_nans`: the origin of a non-finite result."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxform import Program, Source, UnsupportedError, all_finite, stage
from jaxform._analysis import primitives
from jaxform._common import trees
from jaxform._common.tables import Printable, Table
from jaxform._common.trees import PyTree

from . import copies, replay, tags

_all_finite = jax.jit(all_finite)


@dataclasses.dataclass(frozen=True, repr=False)
class Origin(Printable):
    """What `find_nans` returns.

    Attributes:
        result: The path of the result that the value reached.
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
    but repeats those that return a value, and writes to closed-over Refs. The arguments are
    never changed or consumed: `fn` gets copies of modules, Refs and arrays that it donates.

    Returns:
        None if every result is finite.
    """
    fn = copies.exposed(fn)
    result = _first_non_finite(copies.call(fn, args))
    if result is None:
        return None
    program = _stage(fn, args, result)
    numbered = program.unflatten([*map(np.int32, range(len(program.outputs)))])
    pairs = jax.tree.leaves_with_path(numbered)
    paths = {int(i): f"result{jax.tree_util.keystr(p)}" for p, i in pairs if trees.is_array(i)}
    located = replay.locate(program, list(paths))
    if located is None:
        return Origin(
            result,
            "No operation or argument is to blame in a replay. Either the function returns a "
            "non-finite constant, or the failure depends on side effects or on how XLA fused it.",
        )
    site, details, result = located.site, vars(located), paths[located.output]
    shared = {
        k: details[k] for k in ("index", "iterations", "shard", "backward", "value", "operands")
    }
    if site is None:
        path = program.paths[details["argument"]]
        return Origin(
            result, f"The argument {path} holds {located.value}.", argument=path, **shared
        )
    summary = f"{site.primitive} made {located.value}."
    if site.primitive in ("get", "swap", "freeze"):
        summary = (
            f"{site.primitive} read {located.value} from a Ref, which the search cannot follow."
        )
    elif located.kind == tags.CONSTANT or any(x != x for x in located.operands):
        summary = f"{site.primitive} took in the constant {located.value}."
    elif located.kind == tags.NAN and not np.isnan(located.value):
        summary = f"{site.primitive} made {located.value}, which later became a NaN."
    if site.is_sealed or site.is_opaque:
        why = "it cannot take extra results" if site.is_sealed else "it is opaque"
        summary += f" The search cannot enter it, because {why}."
    scope = "/".join(s for s in site.scope.split("/") if s not in primitives.CHECKPOINT_SCOPES)
    place: dict[str, Any] = {"source": site.source, "scope": scope, "inside": site.inside}
    return Origin(result, summary, site.primitive, sealed=site.is_sealed, **place, **shared)


def _stage(fn: Callable[..., PyTree], args: Sequence[Array], result: str) -> Program:
    def traced(x: Array) -> Any:
        """A Python float is static, but one that may be to blame needs a path."""
        return jax.numpy.asarray(x) if type(x) is float and not x < math.inf else x

    try:
        return stage(*copies.independent((fn, *args), traced))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise UnsupportedError(
            f"{result} is not finite. To find out why, the function must be one that jax.jit can "
            f"trace, and this one is not: {str(error).splitlines()[0]}"
        ) from error


def _first_non_finite(results: Sequence[Array]) -> str | None:
    arrays = trees.partition(results, lambda x: isinstance(x, jax.Array))[0]
    is_uniform = len({frozenset(x.devices()) for x in arrays}) == 1
    if is_uniform and len(arrays) == len(jax.tree.leaves(results)) and _all_finite(arrays):
        return None
    failures = (path for path, x in jax.tree.leaves_with_path(results) if not all_finite(x))
    return next((f"result{jax.tree_util.keystr(path)}" for path in failures), None)
