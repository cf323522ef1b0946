"""`tune`, its search and its report."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxform import Source, stage
from jaxform._common.tables import Printable, Table, place
from jaxform._common.trees import PyTree

from ..analysis import matmul_ids
from ..autocast import autocast
from ..policy import CastPolicy, Patterns, unmarked
from ..report import lineage
from .trials import Outcome, Trials

# The emulation rounds a little differently from autocast, so a choice may fail and be made again.
_ATTEMPTS = 3
# How many runs may go into dropping matmuls from a choice that is already good enough.
_PRUNINGS = 12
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
        rows = [
            (
                place(p.source),
                p.weight or p.scope,
                p.name,
                _size(p.error),
                f"{p.share:.1%}",
                "yes" * is_kept,
            )
            for i, p in enumerate(self.products)
            if (is_kept := p.name in self.keep) or i < _SHOWN
        ]
        table = Table(
            ("Matmuls", "weight or scope", "name", "error alone>", "share>", "kept"), rows
        )
        notes = [
            "Each error is the larger of the result's and the gradient's. A float16 gradient is "
            "taken with a loss scale."
        ] * self.has_gradient
        return [*([table] if rows else []), *notes, self._verdict()]

    def _verdict(self) -> str:
        error, count = _size(self.error), len(self.products)
        if not self.met:
            return (
                f"No keep meets the tolerance of {self.tolerance:g}: with every matmul in "
                f"float32, the error is {error}."
            )
        if not self.keep:
            return f"The error is {error}, within {self.tolerance:g}. Nothing needs to be kept."
        lesson = " So autocast gains nothing at this tolerance." * (len(self.keep) == count)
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
    owners = {id(x): k for k, arg in enumerate(args) for x in jax.tree.leaves(arg)}
    groups = [owners.get(id(x), -1) for x in program.arguments]
    trials, named = Trials(program, policy, groups), matmul_ids.by_name(program)
    names, ops = list(named), [first for first, *_ in named.values()]
    if not trials.is_finite:
        raise ValueError(
            "The function gives a NaN even in float32. jaxform.debug.find_nans shows where."
        )

    @functools.cache
    def real(*kept: int) -> Outcome:
        return trials.real(
            stage(autocast(fn, dtype, keep=[names[i] for i in kept], force=force), *args)
        )

    effects = trials.effects()
    ranked = sorted(range(len(names)), key=lambda i: -effects[i])
    kept = _search(trials, real, ranked, tolerance)
    supplied = {op.key: inputs for op, inputs in lineage.suppliers(program, matmul_ids.has_id)}
    weights = [program.paths[inputs[0]] if (inputs := supplied[op.key]) else "" for op in ops]
    shares = _shares(effects)
    rows = (
        Share(names[i], ops[i].source, unmarked(ops[i].scope), effects[i], shares[i], weights[i])
        for i in ranked
    )
    after, before = (math.inf if each.slow else each.error for each in (real(*kept), real()))
    met = real(*kept).meets(tolerance)
    keep = [names[i] for i in kept]
    return Tuning(keep, met, after, before, tolerance, tuple(rows), trials.has_gradient)


def _shares(effects: Sequence[float]) -> list[float]:
    is_unbounded = math.inf in effects
    squares = [float(x == math.inf) if is_unbounded else x * x for x in effects]
    total = sum(squares) or 1.0
    return [x / total for x in squares]


def _search(
    trials: Trials, real: Callable[..., Outcome], ranked: list[int], tolerance: float
) -> list[int]:
    if real().meets(tolerance):
        return []

    @functools.cache
    def emulated(kept: frozenset[int]) -> Outcome:
        return trials.emulated(set(ranked) - kept)

    def suffices(target: float, kept: list[int]) -> bool:
        return emulated(frozenset(kept)).meets(target)

    target, kept = tolerance, list[int]()
    for attempt in range(1, 1 + _ATTEMPTS):
        if emulated(frozenset(kept)).meets(target):  # And yet it failed.
            target = emulated(frozenset(kept)).error * 0.8**attempt
        kept = _few(ranked, functools.partial(suffices, target))
        if real(*sorted(kept)).meets(tolerance):
            return sorted(kept)
    return sorted(ranked)


def _few(ranked: list[int], suffices: Callable[[list[int]], bool]) -> list[int]:
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(ranked[:n]))
    runs = itertools.count()
    return _fewest(ranked[:count], [], lambda some: next(runs) < _PRUNINGS and suffices(some))


def _fewest(
    ranked: list[int], chosen: list[int], suffices: Callable[[list[int]], bool]
) -> list[int]:
    """Those of `ranked` to add to `chosen`, preferring the first. None of them can be spared."""
    if not ranked or suffices(chosen):
        return []
    if len(ranked) == 1:
        return ranked
    first, second = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    late = _fewest(second, chosen + first, suffices)
    return _fewest(first, chosen + late, suffices) + late
