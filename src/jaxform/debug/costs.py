"""`cost`: the arithmetic and memory traffic of a program, without running it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from jaxform import Body, Op, Source, stage
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import MATMULS, is_matmul, matmul_flops
from jaxform._analysis.trips import counted
from jaxform._common.tables import Printable, Table, place, quantity
from jaxform._common.trees import PyTree

_KEYS = ("line", "scope", "primitive", "dtype")
_SHOWN = 8
_FREE = (primitives.IDENTITIES | primitives.REARRANGEMENTS | primitives.EXCHANGES) | (
    primitives.names(
        "axis_index bitcast_convert_type empty empty2 freeze get iota lu_pivots_to_permutation "
        "new_ref platform_index program_id random_bits random_fold_in random_seed random_split "
        "random_unwrap random_wrap swap"
    )
)
_ONE_PASS = (primitives.CUMULATIVE | {"argmax", "argmin", "top_k"}) | primitives.names(
    "pmax pmin psum psum_invariant reduce_scatter"
)


class Work(NamedTuple):
    flops: int
    bytes: int


class Row(NamedTuple):
    """One operation, with all the times that it runs."""

    source: Source
    scope: str
    primitive: str
    dtype: str
    flops: int
    bytes: int


class UnknownLoop(NamedTuple):
    """A `while` loop, and the cost of one trip through its test and its body."""

    source: Source
    flops: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Cost(Printable):
    """What `cost` returns.

    Attributes:
        unknown_loops: The loops whose length is not known. The totals count one trip of each.
        opaque: The primitives whose arithmetic is not known, such as callbacks. The totals
            count only their bytes.
    """

    rows: tuple[Row, ...]
    unknown_loops: tuple[UnknownLoop, ...]
    opaque: tuple[tuple[str, Source], ...]

    @property
    def flops(self) -> int:
        return _total(self.rows).flops

    @property
    def bytes(self) -> int:
        return _total(self.rows).bytes

    @property
    def matmul_flops(self) -> int:
        """The part of `flops` that is in matmuls and convolutions."""
        return _total(row for row in self.rows if row.primitive in MATMULS).flops

    def by(self, key: str) -> dict[Any, Work]:
        """The totals for each "line", "scope", "primitive" or "dtype", dearest first."""
        if key not in _KEYS:
            raise ValueError(f"Costs can be grouped by {', '.join(_KEYS)}, not by {key!r}.")
        groups: dict[Any, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[_KEYS.index(key)], []).append(row)
        totals = {name: _total(rows) for name, rows in groups.items()}
        return dict(sorted(totals.items(), key=lambda item: _rank(item[1]), reverse=True))

    def _sections(self) -> Sequence[str | Table]:
        def table(key: str) -> Table:
            groups = list(self.by(key).items())
            rows = [(place(k) if key == "line" else k or "(none)", w) for k, w in groups[:_SHOWN]]
            if rest := groups[_SHOWN:]:
                rows.append((f"{len(rest)} more", _total(work for _, work in rest)))
            cells = [(name, quantity(w.flops), quantity(w.bytes, "B")) for name, w in rows]
            return Table((key.capitalize(), "FLOPs>", "bytes>"), cells)

        notes = [
            f"{quantity(self.flops, 'FLOP')}, of which {quantity(self.matmul_flops, 'FLOP')} in "
            f"matmuls and convolutions; {quantity(self.bytes, 'B')} read and written."
        ]
        notes += [
            f"Unknown: how often the while loop at {place(loop.source)} runs. One trip is counted: "
            f"{quantity(loop.flops, 'FLOP')} and {quantity(loop.bytes, 'B')}."
            for loop in self.unknown_loops
        ]
        notes += [f"Opaque: {name} at {place(source)}." for name, source in self.opaque]
        keys = [key for key in _KEYS if key != "scope" or any(row.scope for row in self.rows)]
        return [*map(table, keys), "\n".join(notes)]


def _total(items: Iterable[Any]) -> Work:
    listed = list(items)
    return Work(sum(x.flops for x in listed), sum(x.bytes for x in listed))


def _rank(work: Work) -> tuple[int, ...]:
    """A symbolic size counts as more than any number."""
    return tuple(x if isinstance(x, int) else 2**127 for x in work)


def cost(fn: Callable[..., PyTree], *args: PyTree) -> Cost:
    """Count the FLOPs and bytes of `fn(*args)`. Nothing runs, and arguments may be only shapes.

    A multiply-add counts as 2, and any elementwise function as 1. Bytes are what each operation
    reads and writes before XLA fuses any. A `scan` counts every trip, a `cond` its dearest
    branch, and a `shard_map` all of its shards. Dead code does not count.
    """
    loops: list[UnknownLoop] = []
    opaque: dict[tuple[str, Source], None] = {}

    def rows_of(body: Body) -> list[Row]:
        return [row for op in body.ops for row in rows_of_op(op)]

    def rows_of_op(op: Op) -> list[Row]:
        name = op.primitive.name
        bodies = [b for b in op.bodies if b.role not in _NOT_RUN]
        if not bodies:
            flops = _flops(op)
            if flops is None:
                opaque[name, op.source] = None
            return [Row(op.source, op.scope, name, _dtype(op), flops or 0, _bytes(op))]
        parts = [*map(rows_of, bodies)]
        if op.kind == "branch":
            return max(parts, key=lambda rows: _rank(_total(rows)))
        rows, times = [row for part in parts for row in part], _times(op)
        if bodies[0].trips is None:
            loops.append(UnknownLoop(op.source, *_total(rows)))
        elif all(body.outputs and set(body.results) == {None} for body in bodies):
            opaque[name, op.source] = None  # Nothing says how often it runs its code.
        return [row._replace(flops=times * row.flops, bytes=times * row.bytes) for row in rows]

    return Cost(tuple(rows_of(stage(fn, *args).pruned())), tuple(loops), tuple(opaque))


_NOT_RUN = ("combiner", "index_map", "matvec", "vecmat", "transpose_solve")


def _times(op: Op) -> Any:
    params = op.params
    if op.kind == "shard":
        return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    if op.kind == "kernel":
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return counted(op, op.bodies[0])


def _size(type_: ShapedArray) -> Any:
    return math.prod(type_.shape) if isinstance(type_, jax.core.ShapedArray) else 0


def _dtype(op: Op) -> str:
    """That of a product's operands, and otherwise of the result."""
    types = op.in_types if is_matmul(op) else (*op.out_types, *op.in_types)
    return next((str(type_.dtype) for type_ in types if hasattr(type_, "dtype")), "none")


def _bytes(op: Op) -> Any:
    name, types = op.primitive.name, [*op.in_types, *op.out_types]
    if name in primitives.IDENTITIES:
        return 0
    if name in ("gather", "slice", "dynamic_slice"):  # They read only what they return.
        types[0] = op.out_types[0]
    if name in ("dynamic_update_slice", "scatter", *primitives.SCATTERS):  # They work in place.
        updates = types[1 if name == "dynamic_update_slice" else 2]
        types = [*types[1:-1], *[updates] * (1 + (name in primitives.SCATTERS))]
    return sum(_size(t) * t.dtype.itemsize for t in types if isinstance(t, jax.core.ShapedArray))


def _flops(op: Op) -> Any:
    name, params = op.primitive.name, op.params
    if is_matmul(op):
        return matmul_flops(op)
    if name in _FREE:
        return 0
    if not op.inputs or not op.outputs:
        return None
    read, made = _size(op.in_types[0]), _size(op.out_types[0])
    if name == "integer_pow":
        power = abs(params["y"])
        return made * (max(power.bit_length() + power.bit_count() - 2, 0) + (params["y"] < 0))
    if name in primitives.ELEMENTWISE:
        return made
    if name in primitives.REDUCTIONS or name == "reduce":
        return read - made if read else 0
    if name in _ONE_PASS:
        return read
    if name in primitives.WINDOWS:
        return made * (math.prod(params["window_dimensions"]) - 1)
    if name == "select_and_scatter_add":
        return read * math.prod(params["window_dimensions"])
    if name in primitives.SCATTERS:
        return _size(op.in_types[2])
    shape: Any = getattr(op.in_types[0], "shape", ())
    if not all(isinstance(size, int) for size in shape):
        return None
    if not read:
        return None if made else 0
    if name == "sort":
        return round(read * math.log2(shape[params["dimension"]]))
    if name == "fft":
        return round(5 * max(read, made) * math.log2(math.prod(params["fft_lengths"])))
    if name in ("cholesky", "lu"):
        return read * min(shape[-2:]) * (2 if name == "lu" else 1) // 3
    return made * shape[-1] if name == "triangular_solve" else None
