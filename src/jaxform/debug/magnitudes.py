"""`ranges`: how large and how small a program's numbers get."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.typing import DTypeLike

from jaxform import Body, Op, Program, Source, stage, walk
from jaxform._analysis import primitives
from jaxform._common.tables import Printable, Table, place
from jaxform._common.trees import PyTree

from . import copies, observer, tags
from .observer import Observer, Register, is_float

_HALVES = ("float16", "bfloat16")
_FLOAT16_MAX = 65504.0
_SHOWN = 12
# For these, a bound that rounds to infinity does as well.
_BOUNDS = primitives.names("clamp eq ge gt le lt max min ne")


class Line(NamedTuple):
    """The results of one line's operations, in the forward or the backward pass.

    Attributes:
        smallest: The least magnitude other than zero.
        largest: The greatest finite magnitude.
        primitive: The first one that overflowed as the function ran, or that would in float16.
            If none does, the one that gave `largest`. It is "argument" or "constant" for a value
            that the line reads, and that is too large for float16.
        overflow: For "float16" and "bfloat16", the share of values that are too large for it.
            An infinity that the line itself made counts for both.
        vanish: For each, the share of values that are not zero, but would round to zero.
    """

    source: Source
    backward: bool
    primitive: str
    smallest: float
    largest: float
    overflow: dict[str, float]
    vanish: dict[str, float]


@dataclasses.dataclass(frozen=True, repr=False)
class Ranges(Printable):
    """What `ranges` returns.

    Attributes:
        lines: In the order of the program.
        sealed: The constructs whose results were seen, but not the values inside them.
    """

    lines: tuple[Line, ...]
    sealed: tuple[tuple[str, Source], ...]

    def unsafe(self, dtype: DTypeLike = jnp.float16) -> tuple[Line, ...]:
        """The lines that would overflow if all of the function ran in `dtype`."""
        name = jnp.dtype(dtype).name
        if name not in _HALVES:
            raise ValueError(f"The report covers float16 and bfloat16, not {name}.")
        return tuple(line for line in self.lines if line.overflow[name])

    @property
    def loss_scale(self) -> float | None:
        """For a gradient function, a power of two that fills half of float16's range.

        It is None if the backward pass has already overflowed. Then measure it in float32.
        """
        if any(line.backward for line in self.unsafe(jnp.bfloat16)):
            return None
        largest = max((line.largest for line in self.lines if line.backward), default=0.0)
        return 2.0 ** math.floor(math.log2(_FLOAT16_MAX / 2 / largest)) if largest else None

    def _sections(self) -> Sequence[str | Table]:
        def risk(line: Line) -> tuple[float, ...]:
            return line.overflow["float16"], line.vanish["float16"], line.largest

        shown = sorted(self.lines, key=risk, reverse=True)[:_SHOWN]
        headings = ["Line", "pass", "primitive", "smallest>", "largest>"]
        headings += [f"{what} {h}>" for h in ("f16", "bf16") for what in ("overflow", "vanish")]
        rows = [
            (
                *(place(line.source), "backward" if line.backward else "forward", line.primitive),
                *(f"{line.smallest:.2g}", f"{line.largest:.3g}"),
                *(_share(shares[h]) for h in _HALVES for shares in (line.overflow, line.vanish)),
            )
            for line in shown
        ]
        notes = []
        if len(shown) < len(self.lines):
            notes.append(f"These are the {len(shown)} of {len(self.lines)} lines most at risk.")
        for name in _HALVES:
            unsafe = dict.fromkeys(place(line.source) for line in self.unsafe(name))
            notes.append(f"In {name}, {', '.join(unsafe) or 'no line'} would overflow.")
        if self.loss_scale is not None:
            notes.append(f"Suggested loss scale: 2**{math.log2(self.loss_scale):.0f}.")
        notes += [f"Not seen: the inside of {name} at {place(at)}." for name, at in self.sealed]
        return [Table(headings, rows), "\n".join(notes)]


def _share(share: float) -> str:
    return f"{100 * share:.2g}%".replace("1e+02", "100") if share else "-"


def _limits(name: str) -> tuple[float, float]:
    """Magnitudes from the first up round to infinity, and up to the second round to zero."""
    info = jnp.finfo(name)
    return float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2), float(
        info.smallest_subnormal
    ) / 2


@jax.jit
def _measure(x: jax.Array, is_new: Any) -> tuple[jax.Array, jax.Array]:
    """The extremes (negating the least, so both are maxima), and the counts."""
    size = jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)).astype(float)
    finite = jnp.isfinite(size)
    if x.dtype.kind != "c" and jnp.finfo(x.dtype).nexp >= 8:
        finite &= x > jnp.finfo(x.dtype).min / 2  # Such a mask is chosen to suit the dtype.
    seen, blown = finite & (size > 0), jnp.isinf(size) & is_new
    extremes = [jnp.where(seen, s, -jnp.inf).max(initial=-jnp.inf) for s in (size, -size)]
    tests = [blown]
    for high, low in map(_limits, _HALVES):
        tests += [blown | (finite & (size >= high)), seen & (size <= low)]
    return jnp.stack(extremes), jnp.stack([x.size, *(test.sum(dtype=float) for test in tests)])


def _only_strengthens(op: Op) -> bool:
    """Whether it only gives a dtype to a Python number, such as a bound of `jnp.clip`."""
    if op.primitive.name != "convert_element_type":
        return False
    (before,), (after,) = op.in_types, op.out_types
    is_number = before.weak_type and not before.shape and after.dtype == jnp.float32
    return is_number or before.dtype == after.dtype


def _key(op: Op) -> tuple[Source, bool, str]:
    return op.source, op.backward, op.primitive.name


class _Measure(Observer):
    rows: Register
    sealed: Register

    def observe(self, op: Op, *args: Array) -> Sequence[Array]:
        results = self.apply(op, *args)
        if observer.is_sealed(op):
            self.sealed.number((op.primitive.name, op.source))
        floats = [x for x, t in zip(results, op.out_types, strict=True) if is_float(t)]
        for x in () if tags.is_move(op) or _only_strengthens(op) else floats:
            finite = [jnp.isfinite(a) for a in args if is_float(jax.typeof(a))]
            is_new: Any = op.primitive.name not in ("log", "log1p", "log2")  # These make masks.
            for flags in finite:
                is_new &= flags if op.primitive.name in primitives.ELEMENTWISE else flags.all()
            (extremes, counts), row = op.state, self.rows.number(_key(op))
            new_extremes, new_counts = _measure(x, is_new)
            op.state = extremes.at[row].max(new_extremes), counts.at[row].add(new_counts)
        return results

    def merge_shards(self, before: PyTree, after: PyTree, axes: tuple[Hashable, ...]) -> PyTree:
        return lax.pmax(after[0], axes), before[1] + lax.psum(after[1] - before[1], axes)


def ranges(fn: Callable[..., PyTree], *args: PyTree) -> Ranges:
    """Run `fn(*args)` once, and report the magnitudes that each source line computes.

    It answers whether the function would be safe in float16, and which line would not, even where
    the overflow would leave the results finite. Give it a gradient function to see the backward
    pass too, and to get a loss scale.
    """
    program = stage(*copies.independent((copies.exposed(fn), *args)))
    run, measure = observer.as_function(program), _Measure(Register(), Register())
    count = len({_key(op) for op in walk(run, *program.arguments)})
    start = jnp.full((count, 2), -jnp.inf, float), jnp.zeros((count, 6), float)
    totals = jax.jit(lambda *inputs: measure.with_state(run)(start, *inputs)[1])(*program.arguments)
    by_line: dict[tuple[Source, bool], list[Any]] = {}
    for (*line, name), *row in zip(measure.rows.keys(), *jax.device_get(totals), strict=False):
        if row[1][0]:  # It may be in a branch that was not taken.
            by_line.setdefault((line[0], line[1]), []).append((name, *row))
    lines = (_line(*line, rows) for line, rows in by_line.items())
    return Ranges((*_too_large(program), *lines), tuple(measure.sealed.keys()))


def _too_large(program: Program) -> Iterator[Line]:
    """The arguments and constants that float16 cannot hold, at the first line that reads each."""
    seen: set[int] = set()

    def visit(body: Body, constants: dict[Any, tuple[str, Any]]) -> Iterator[Line]:
        constants = constants | {v: ("constant", x) for v, x in body.constants.items()}
        for op in body.ops:
            operands = [
                ("constant", v.val) if type(v) is Literal else constants.get(v) for v in op.inputs
            ]
            for inner in op.bodies:
                pairs = zip(inner.inputs, inner.operands, strict=True)
                yield from visit(
                    inner, {v: x for v, i in pairs if i is not None and (x := operands[i])}
                )
            if (
                operands
                and operands[0]
                and (_only_strengthens(op) or op.primitive is lax.broadcast_in_dim_p)
            ):
                (name, x), dtype = operands[0], op.out_types[0].dtype
                constants[op.outputs[0]] = (
                    name,
                    x if jax.typeof(x).dtype == dtype else dtype.type(x),
                )
                continue
            for name, x in (
                () if op.bodies or op.primitive.name in _BOUNDS else filter(None, operands)
            ):
                if id(x) not in seen and is_float(jax.typeof(x)):
                    seen.add(id(x))
                    line = _line(
                        op.source, op.backward, [(name, *jax.device_get(_measure(x, False)))]
                    )
                    yield from [line] * (line.overflow["float16"] > 0)

    arguments = zip(program.inputs, program.arguments, strict=True)
    return visit(program, {v: ("argument", x) for v, x in arguments})


def _line(source: Source, backward: bool, rows: list[Any]) -> Line:
    overflowed = (name for column in (1, 2) for name, _, counts in rows if counts[column])
    name = next(overflowed, max(rows, key=lambda row: row[1][0])[0])
    largest, least = (max(float(row[1][i]) for row in rows) for i in (0, 1))
    total, _, *counts = np.sum([row[2] for row in rows], 0, float).tolist()
    overflow, vanish = (
        {h: n / (total or 1) for h, n in zip(_HALVES, counts[i::2], strict=True)} for i in (0, 1)
    )
    smallest = -least if largest > 0 else 0.0
    return Line(source, backward, name, smallest, max(largest, 0.0), overflow, vanish)
