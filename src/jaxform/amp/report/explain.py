"""`explain`: what autocast did, read from the program that it made.

Autocast keeps no log. It leaves its reasons in named scopes and in the names of calls, and this
module reads them back. To see what a backward pass stores and repeats, it traces the gradient.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Source, UnsupportedError, stage
from jaxform._analysis.matmuls import is_matmul, matmul_flops
from jaxform._analysis.primitives import CHECKPOINT_SCOPES
from jaxform._analysis.trips import counted
from jaxform._common import globs
from jaxform._common.trees import PyTree, is_inexact
from jaxform._fuse.regions.notes import LEFT_WHOLE
from jaxform._fuse.regions.seeds import ATTENTION, CROSS_ENTROPY, EXPERTS, PAIRS

from .. import policy
from ..fusion import fused_ops
from ..matmul import fp8, half_matmul
from . import lineage, steps, stopping
from .explanation import HALF_NAMES, Explanation, Fusion, Product, Recomputed, Stored

# The named scope that JAX gives to what a backward pass computes again.
_REPEATED = "rematted_computation"
# Why a matmul runs in half, by the call or the kind of fusion that it is in.
_WHY_HALF = {
    half_matmul.TOTAL: "a small result stays float32",
    half_matmul.IN_HALF: "result stored in half",
    half_matmul.LOGITS: "logits stay float32",
    fp8.NAME: "large enough for FP8, or forced",
    "attention": "in fused attention",
    "cross-entropy": "in fused cross-entropy",
    "experts": "in fused experts",
    "pairs": "in fused pairs",
}
_FUSION_KINDS = ATTENTION, CROSS_ENTROPY, EXPERTS, PAIRS

# The line and the named scope that the rows of a report are grouped by.
_Place = tuple[Source, str]


class _Occurrence(NamedTuple):
    """An operation at any depth of a program.

    Attributes:
        trips: How often it runs.
        holder: The kind of the outermost fusion around it, or else the name of the nearest call.
    """

    op: Op
    trips: int
    holder: str | None


def explain(
    fn: Callable[..., PyTree], *args: PyTree, trainable: globs.Selection | None = None
) -> Explanation:
    """Report the dtype of each matmul of `fn(*args)`, what was fused, and what a gradient stores.

    Nothing runs, and arguments may be `jax.ShapeDtypeStruct`s. `fn` is usually the result of
    `autocast`, but any function will do, so a float32 one gives figures to compare with. A function
    with its own backward pass, such as a `TrainStep`, is reported as it stands.

    Args:
        fn: The function.
        *args: Its arguments.
        trainable: What the gradient is taken of: globs on the arguments' paths, as for `keep`, or
            a predicate `(path, array) -> bool`. By default, every floating-point argument.
            If it is given, even a function with its own backward pass is differentiated.
    """
    forward = stage(fn, *args)
    if not all(isinstance(size, int) for v in forward.inputs for size in v.aval.shape):
        raise ValueError("explain adds up sizes, so it needs numbers in place of symbolic shapes.")
    paths = [path.replace(".__wrapped__", "") for path in forward.paths]
    varied = globs.selected("trainable", trainable, paths, forward.arguments)
    report = _of_forward_pass(forward, paths)
    if trainable is None and steps.is_step(forward):
        return _with_backward_pass(report, forward, _stored(steps.residuals(forward)))

    types = [_as_struct(v.aval) for v in forward.inputs]
    try:
        residuals = stage(lambda *xs: _residuals(forward, xs, varied), *types)
        both_passes = stage(lambda *xs: _gradient(forward, xs, varied), *types)
    except (ValueError, TypeError, NotImplementedError, UnsupportedError) as error:
        reason = str(error).splitlines()[0]
        return dataclasses.replace(report, flops=_flops(forward), not_differentiable=reason)
    return _with_backward_pass(report, both_passes, _stored([(residuals, residuals.outputs)]))


def _of_forward_pass(forward: Body, paths: Sequence[str]) -> Explanation:
    """The parts of the report that do not depend on whether there is a backward pass."""
    deciding = [x for x in stopping.deciding_matmuls(forward) if _dtype(x.op) in HALF_NAMES]
    return Explanation(
        products=_matmuls(forward, paths),
        stored=(),
        recomputed=(),
        flops={},
        not_differentiable=None,
        fusions=_fusions(forward),
        loop_tests=_distinct_lines(x.op for x in deciding),
        unbounded_tests=_distinct_lines(x.op for x in deciding if not x.has_step_limit),
    )


def _with_backward_pass(
    report: Explanation, both_passes: Body, stored: tuple[Stored, ...]
) -> Explanation:
    return dataclasses.replace(
        report,
        stored=stored,
        recomputed=_recomputed(both_passes),
        flops=_flops(both_passes),
        repeated_flops=_repeated_flops(both_passes),
    )


def _as_struct(type_: ShapedArray) -> jax.ShapeDtypeStruct:
    sharding = type_.sharding if type_.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(
        type_.shape, type_.dtype, weak_type=type_.weak_type, sharding=sharding
    )


def _vjp(
    body: Body, inputs: Sequence[Array], varied: Sequence[bool]
) -> tuple[list[Array], Callable[[list[Array]], PyTree]]:
    """`jax.vjp` of the floating-point results, by the floating-point inputs that are `varied`."""
    differentiated = {i: x for i, x in enumerate(inputs) if varied[i] and is_inexact(x)}

    def float_results(replaced: dict[int, Array]) -> list[Array]:
        args = [replaced.get(i, x) for i, x in enumerate(inputs)]
        return [y for y in body(*args) if is_inexact(y)]

    return jax.vjp(float_results, differentiated)


def _residuals(body: Body, inputs: Sequence[Array], varied: Sequence[bool]) -> list[Array]:
    """JAX's backward function is a pytree, whose leaves are the arrays that it keeps."""
    _, backward = _vjp(body, inputs, varied)
    return jax.tree.leaves(backward)


def _gradient(body: Body, inputs: Sequence[Array], varied: Sequence[bool]) -> PyTree:
    outputs, backward = _vjp(body, inputs, varied)
    return outputs, backward(outputs)  # Nothing runs, so any cotangents of the right types serve.


def _operations(body: Body, trips: int = 1, holder: str | None = None) -> Iterator[_Occurrence]:
    for op in body.ops:
        yield _Occurrence(op, trips, holder)
        if holder in _FUSION_KINDS:
            inner_holder: str | None = holder
        else:
            signature = fused_ops.signature(op)
            inner_holder = signature.kind if signature else op.name
        for inner in op.bodies:
            yield from _operations(inner, trips * counted(op, inner), inner_holder)


def _place(op: Op) -> _Place:
    """Its line, and its scope as the user wrote it."""
    parts = policy.unmarked(op.scope).split("/")
    return op.source, "/".join(part for part in parts if part not in CHECKPOINT_SCOPES)


def _distinct_lines(ops: Iterable[Op]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(op.source for op in ops))


def _dtype(matmul: Op) -> str:
    """That of its wider operand."""
    dtypes = [type_.dtype for type_ in matmul.in_types[:2]]
    return max(dtypes, key=lambda dtype: dtype.itemsize).name


def _why(matmul: _Occurrence) -> str:
    """The reason for its dtype."""
    op = matmul.op
    if reason := policy.marked_reason(op.scope) or policy.marked_half(op.scope):
        return reason.value
    if _dtype(op) in HALF_NAMES and matmul.holder in _WHY_HALF:
        return _WHY_HALF[matmul.holder]
    return "as written"


def _matmuls(body: Body, paths: Sequence[str]) -> tuple[Product, ...]:
    """One row for the matmuls that share a place, a dtype and a reason."""
    groups = collections.defaultdict(list)
    matmuls = (each for each in _operations(body) if is_matmul(each.op))
    for matmul, (_, suppliers) in zip(matmuls, lineage.suppliers(body), strict=True):
        groups[_place(matmul.op), _dtype(matmul.op), _why(matmul)].append((matmul, suppliers))

    rows = []
    for (place, dtype, why), members in groups.items():
        calls = sum(matmul.trips for matmul, _ in members)
        flops = sum(matmul.trips * matmul_flops(matmul.op) for matmul, _ in members)
        row = Product(*place, dtype, why, calls, flops)
        row.weights = _weight_paths([suppliers for _, suppliers in members], paths)
        rows.append(row)
    return tuple(rows)


def _weight_paths(suppliers: Sequence[Sequence[int]], paths: Sequence[str]) -> tuple[str, ...]:
    """The likeliest weight of each matmul in a row, then the next likeliest of each, and so on."""
    by_rank = itertools.chain.from_iterable(itertools.zip_longest(*suppliers))
    return tuple(paths[i] for i in dict.fromkeys(by_rank) if i is not None and i < len(paths))


def _fusions(body: Body) -> tuple[Fusion, ...]:
    calls: collections.Counter[tuple[_Place, str, bool, str]] = collections.Counter()
    for op, trips, holder in _operations(body):
        signature = fused_ops.signature(op)
        # A fusion inside another is only a device's share of that one.
        if signature and holder not in _FUSION_KINDS:
            calls[_place(op), signature.kind, True, fused_ops.describe(op)] += trips
        elif op.primitive.name == "name" and op.params["name"].startswith(LEFT_WHOLE):
            kind, _, reason = op.params["name"].removeprefix(LEFT_WHOLE).partition(": ")
            calls[_place(op), kind, False, reason] += trips
    return tuple(
        Fusion(*place, kind, is_fused, detail, count)
        for (place, kind, is_fused, detail), count in calls.items()
    )


def _flops(body: Body) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for op, trips, _ in _operations(body):
        if is_matmul(op):
            totals[_dtype(op)] += trips * matmul_flops(op)
    return dict(totals)


def _repeated_flops(body: Body) -> int:
    total = 0
    for op in body.ops:
        is_repeated = _REPEATED in op.local_scope.split("/")
        if is_repeated and is_matmul(op):
            total += matmul_flops(op)
        for inner in op.bodies:
            trips = counted(op, inner)
            if is_repeated:
                total += trips * sum(_flops(inner).values())
            elif op.primitive.name != "fused_operation":
                total += trips * _repeated_flops(inner)
    return total


def _producers(body: Body) -> dict[Var, Op]:
    """The innermost operation that computes each variable."""
    producers: dict[Var, Op] = {}
    for op in body.ops:
        producers.update(dict.fromkeys(op.outputs, op))
        for inner in op.bodies:
            inner_producers = _producers(inner)
            for atom, result in zip(inner.outputs, inner.results, strict=True):
                if result is not None and type(atom) is not Literal and atom in inner_producers:
                    producers[op.outputs[result]] = inner_producers[atom]
    return producers


def _stored(residuals: Iterable[tuple[Body, Sequence[Var | Literal]]]) -> tuple[Stored, ...]:
    """Their bytes by place and dtype, largest first. An argument has no producer, and is free."""
    totals: collections.Counter[tuple[_Place, str]] = collections.Counter()
    for body, atoms in residuals:
        producers = _producers(body)
        computed = [v for v in atoms if isinstance(v, Var) and v in producers]
        for var in dict.fromkeys(computed):
            size = math.prod(var.aval.shape) * var.aval.dtype.itemsize
            totals[_place(producers[var]), str(var.aval.dtype)] += size
    return tuple(Stored(*place, dtype, size) for (place, dtype), size in totals.most_common())


def _recomputed(body: Body) -> tuple[Recomputed, ...]:
    primitives: dict[_Place, list[str]] = collections.defaultdict(list)
    for op, _, _ in _operations(body):
        if not op.bodies and _REPEATED in op.scope.split("/"):
            primitives[_place(op)].append(op.primitive.name)
    return tuple(
        Recomputed(*place, tuple(dict.fromkeys(names))) for place, names in primitives.items()
    )
