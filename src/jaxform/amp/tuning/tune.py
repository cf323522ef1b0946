"""`tune`, its search and its report.

The search has four steps:

1. Rank the matmuls by the error that rounding each one causes alone.
2. Bisect for the shortest start of that ranking which, kept in float32, meets the tolerance.
3. Drop those of its matmuls that can be spared.
4. Check the choice with autocast itself. The steps before use an emulation, which compiles once.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxform import Op, Program, Source, stage
from jaxform._common.tables import Printable, Table, place
from jaxform._common.trees import PyTree

from ..analysis import matmul_ids
from ..autocast import autocast
from ..policy import CastPolicy, Patterns, unmarked
from ..report import lineage
from .trials import Outcome, Trials

# The emulation rounds a little differently from autocast, so a choice may fail and be made again.
_ATTEMPTS = 3
# After a failure, the emulation must beat its last error by this factor, once for each attempt.
_TIGHTENING = 0.8
# How many runs may go into dropping matmuls from a choice that is already good enough.
_PRUNINGS = 12
# How many matmuls the report lists, apart from those that are kept.
_SHOWN = 20


class Share(NamedTuple):
    """One matmul's part in the error.

    Attributes:
        name: What `keep` knows it by.
        error: The error that it causes alone. Infinite if it overflows, or makes a loop run on.
        share: Its part of the sum of the squared errors.
        weight: The path of the argument that seems to be its weight, or "".
    """

    name: str
    source: Source
    scope: str
    error: float
    share: float
    weight: str


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning(Printable):
    """What `tune` returns. An error is infinite after an overflow, or if a loop ran on.

    Attributes:
        keep: The list to give to `autocast` or `TrainStep`.
        met: Whether autocast with `keep` is within the tolerance.
        error: The error of autocast with `keep`.
        untuned_error: Its error without.
        products: Each matmul's share, largest first.
        has_gradient: Whether the errors cover the gradient as well as the results.
    """

    keep: list[str]
    met: bool
    error: float
    untuned_error: float
    tolerance: float
    products: tuple[Share, ...]
    has_gradient: bool

    def _sections(self) -> Sequence[str | Table]:
        rows = []
        for rank, matmul in enumerate(self.products):
            is_kept = matmul.name in self.keep
            if is_kept or rank < _SHOWN:
                where = place(matmul.source), matmul.weight or matmul.scope, matmul.name
                kept = "yes" if is_kept else ""
                rows.append((*where, _size(matmul.error), f"{matmul.share:.1%}", kept))

        sections: list[str | Table] = []
        if rows:
            headings = "Matmuls", "weight or scope", "name", "error alone>", "share>", "kept"
            sections.append(Table(headings, rows))
        if self.has_gradient:
            sections.append(
                "Each error is the larger of the result's and the gradient's. A float16 gradient "
                "is taken with a loss scale."
            )
        return [*sections, self._verdict()]

    def _verdict(self) -> str:
        error, count = _size(self.error), len(self.products)
        if not self.met:
            return (
                f"No keep meets the tolerance of {self.tolerance:g}: with every matmul in "
                f"float32, the error is {error}."
            )
        if not self.keep:
            return f"The error is {error}, within {self.tolerance:g}. Nothing needs to be kept."
        keeps_all = len(self.keep) == count
        lesson = " So autocast gains nothing at this tolerance." if keeps_all else ""
        return (
            f"Keeping {len(self.keep)} of {count} matmuls takes the error from "
            f"{_size(self.untuned_error)} to {error}.{lesson}\nkeep={self.keep!r}"
        )


def _size(error: float) -> str:
    return f"{error:.1e}" if math.isfinite(error) else "unbounded"


def tune(
    fn: Callable[..., PyTree],
    *args: PyTree,
    dtype: DTypeLike = jnp.bfloat16,
    tolerance: float = 0.01,
    force: Patterns = (),
) -> Tuning:
    """Find the few matmuls that must stay in float32 for `fn(*args)` to be within a tolerance.

    It runs `fn` many times on these values, but compiles only a few programs. Its answer has been
    checked with `autocast` itself.

    Args:
        fn: The function, without autocast.
        *args: Typical arguments.
        dtype: As for `autocast`.
        tolerance: The largest relative L2 error of any array in the results. For an array of
            integers, the share that may differ. If the first result, or one named "loss", is a
            scalar, it also bounds the error of its gradient in each argument, which in float16 is
            taken with a loss scale. `while` loops may take a quarter more steps.
        force: As for `autocast`.

    Raises:
        ValueError: If `fn` gives a NaN in float32.
    """
    policy = CastPolicy.checked(dtype, (), force, recompute=False, fuse=False)
    if not isinstance(tolerance, Real) or not tolerance >= 0:
        raise ValueError(f"tolerance is a relative error such as 0.01, not {tolerance!r}.")
    program = stage(fn, *args)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in program.arguments):
        raise TypeError("tune needs real arrays, outside jit. With shapes alone, use explain.")
    trials = Trials(program, policy, _argument_numbers(program, args))
    if not trials.is_finite:
        raise ValueError(
            "The function gives a NaN even in float32. jaxform.debug.find_nans shows where."
        )
    named = matmul_ids.by_name(program)
    names = list(named)

    @functools.cache
    def real(*kept: int) -> Outcome:
        """The outcome of autocast itself, with these matmuls in float32."""
        candidate = autocast(fn, dtype, keep=[names[i] for i in kept], force=force)
        return trials.real(stage(candidate, *args))

    effects = trials.effects()
    ranked = sorted(range(len(names)), key=lambda i: -effects[i])
    kept = _search(trials, real, ranked, tolerance)
    rows = _rows(program, named, effects)
    tuned, untuned = real(*kept), real()
    return Tuning(
        keep=[names[i] for i in kept],
        met=tuned.meets(tolerance),
        error=tuned.reported_error,
        untuned_error=untuned.reported_error,
        tolerance=tolerance,
        products=tuple(rows[i] for i in ranked),
        has_gradient=trials.has_gradient,
    )


def _argument_numbers(program: Program, args: Sequence[PyTree]) -> list[int]:
    """The argument that each of the program's inputs is a leaf of, or -1 if there is none."""
    numbers = {id(x): number for number, arg in enumerate(args) for x in jax.tree.leaves(arg)}
    return [numbers.get(id(x), -1) for x in program.arguments]


def _rows(
    program: Program, named: Mapping[str, Sequence[Op]], effects: Sequence[float]
) -> list[Share]:
    suppliers = {op.key: inputs for op, inputs in lineage.suppliers(program, matmul_ids.has_id)}
    rows = []
    for name, effect, share in zip(named, effects, _shares(effects), strict=True):
        op = named[name][0]
        inputs = suppliers[op.key]
        weight = program.paths[inputs[0]] if inputs else ""
        rows.append(Share(name, op.source, unmarked(op.scope), effect, share, weight))
    return rows


def _shares(effects: Sequence[float]) -> list[float]:
    """Each one's part of the sum of squares. If some are infinite, those share it equally."""
    if math.inf in effects:
        squares = [1.0 if x == math.inf else 0.0 for x in effects]
    else:
        squares = [x * x for x in effects]
    total = sum(squares) or 1.0
    return [x / total for x in squares]


def _search(
    trials: Trials, real: Callable[..., Outcome], ranked: list[int], tolerance: float
) -> list[int]:
    """The matmuls to keep in float32. If no attempt meets the tolerance, that is all of them."""
    if real().meets(tolerance):
        return []

    @functools.cache
    def emulated(kept: frozenset[int]) -> Outcome:
        return trials.emulated(set(ranked) - kept)

    def suffices(target: float, kept: list[int]) -> bool:
        return emulated(frozenset(kept)).meets(target)

    target = tolerance
    kept: list[int] = []
    for attempt in range(1, 1 + _ATTEMPTS):
        # Autocast has failed with `kept`. If the emulation passes it, the target is too easy.
        last = emulated(frozenset(kept))
        if last.meets(target):
            target = last.error * _TIGHTENING**attempt
        kept = sorted(_choose(ranked, functools.partial(suffices, target)))
        if real(*kept).meets(tolerance):
            return kept
    return sorted(ranked)


def _choose(ranked: list[int], suffices: Callable[[list[int]], bool]) -> list[int]:
    """The shortest start of the ranking that suffices, without those that can be spared."""
    length = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(ranked[:n]))
    runs = itertools.count()

    def is_shown_to_suffice(kept: list[int]) -> bool:
        """Once the runs are used up, nothing more is dropped."""
        return next(runs) < _PRUNINGS and suffices(kept)

    return _fewest(ranked[:length], [], is_shown_to_suffice)


def _fewest(
    ranked: list[int], chosen: list[int], suffices: Callable[[list[int]], bool]
) -> list[int]:
    """Those of `ranked` to add to `chosen`, preferring the first. None of them can be spared.

    It finds what the second half must add to all of the first, and then what the first half must
    add to that. So one run can drop a whole half.
    """
    if not ranked or suffices(chosen):
        return []
    if len(ranked) == 1:
        return ranked
    middle = len(ranked) // 2
    first, second = ranked[:middle], ranked[middle:]
    from_second = _fewest(second, chosen + first, suffices)
    from_first = _fewest(first, chosen + from_second, suffices)
    return from_first + from_second
