"""`explain`: what autocast did, read from the program that it made."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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
from . import lineage, loop_tests, steps
from .explanation import HALF_NAMES, Explanation, Fusion, Product, Recomputed, Stored

_REPEATED = "rematted_computation"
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
_KINDS = ATTENTION, CROSS_ENTROPY, EXPERTS, PAIRS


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
    types = [_as_struct(v.aval) for v in forward.inputs]
    paths = [path.replace(".__wrapped__", "") for path in forward.paths]
    varied = globs.selected("trainable", trainable, paths, forward.arguments)
    rows, fusions, tests = _matmuls(forward, paths), _fusions(forward), _loop_tests(forward)
    if trainable is None and steps.is_step(forward):
        backward = _stored(steps.residuals(forward)), _recomputed(forward), _flops(forward)
        return Explanation(rows, *backward, None, fusions, *tests, _repeated_flops(forward))
    try:
        kept = stage(lambda *xs: jax.tree.leaves(_vjp(forward, xs, varied)[1]), *types)
        both = stage(lambda *xs: _gradient(forward, xs, varied), *types)
    except (ValueError, TypeError, NotImplementedError, UnsupportedError) as error:
        reason = str(error).splitlines()[0]
        return Explanation(rows, (), (), _flops(forward), reason, fusions, *tests)
    backward = _stored([(kept, kept.outputs)]), _recomputed(both), _flops(both)
    return Explanation(rows, *backward, None, fusions, *tests, _repeated_flops(both))


def _as_struct(type_: ShapedArray) -> jax.ShapeDtypeStruct:
    sharding = type_.sharding if type_.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(
        type_.shape, type_.dtype, weak_type=type_.weak_type, sharding=sharding
    )


def _vjp(
    body: Body, inputs: Sequence[Array], varied: Sequence[bool]
) -> tuple[list[Array], Callable[[list[Array]], PyTree]]:
    def floats_of(some: dict[int, Array]) -> list[Array]:
        return [*filter(is_inexact, body(*(some.get(i, x) for i, x in enumerate(inputs))))]

    return jax.vjp(floats_of, {i: x for i, x in enumerate(inputs) if varied[i] and is_inexact(x)})


def _gradient(body: Body, inputs: Sequence[Array], varied: Sequence[bool]) -> PyTree:
    outputs, backward = _vjp(body, inputs, varied)
    return outputs, backward(outputs)


def _operations(
    body: Body, trips: int = 1, call: str | None = None
) -> Iterator[tuple[Op, int, str | None]]:
    """Each operation, with how often it runs and the kind of fusion or the call that it is in."""
    for op in body.ops:
        yield op, trips, call
        signature = fused_ops.signature(op)
        around = call if call in _KINDS else signature.kind if signature else op.name
        for inner in op.bodies:
            yield from _operations(inner, trips * counted(op, inner), around)


def _where(op: Op) -> tuple[Source, str]:
    parts = policy.unmarked(op.scope).split("/")
    return op.source, "/".join(part for part in parts if part not in CHECKPOINT_SCOPES)


def _dtype(op: Op) -> str:
    return max((type_.dtype for type_ in op.in_types[:2]), key=lambda dtype: dtype.itemsize).name


def _matmuls(body: Body, paths: Sequence[str]) -> tuple[Product, ...]:
    groups: dict[tuple, list[tuple[int, int, list[int]]]] = collections.defaultdict(list)
    matmuls = (each for each in _operations(body) if is_matmul(each[0]))
    for (op, trips, call), (_, inputs) in zip(matmuls, lineage.suppliers(body), strict=True):
        reason = policy.marked_reason(op.scope) or policy.marked_half(op.scope)
        is_half = _dtype(op) in HALF_NAMES
        why = reason.value if reason else _WHY_HALF.get(str(call) * is_half, "as written")
        groups[*_where(op), _dtype(op), why].append((trips, trips * matmul_flops(op), inputs))
    rows = []
    for key, each in groups.items():
        calls, flops, each_inputs = zip(*each, strict=True)
        rows.append(Product._make((*key, sum(calls), sum(flops))))
        ranked = (i for rank in itertools.zip_longest(*each_inputs) for i in rank if i is not None)
        rows[-1].weights = tuple(paths[i] for i in dict.fromkeys(ranked) if i < len(paths))
    return tuple(rows)


def _loop_tests(body: Body) -> tuple[tuple[Source, ...], tuple[Source, ...]]:
    halves = [(op.source, x) for op, x in loop_tests.tested(body) if _dtype(op) in HALF_NAMES]
    unbounded = (source for source, has_limit in halves if not has_limit)
    return tuple(dict(halves)), tuple(dict.fromkeys(unbounded))


def _fusions(body: Body) -> tuple[Fusion, ...]:
    calls: collections.Counter[tuple] = collections.Counter()
    for op, trips, around in _operations(body):
        signature = fused_ops.signature(op)
        if signature and around not in _KINDS:  # One inside another is a device's share of that.
            calls[*_where(op), signature.kind, True, fused_ops.describe(op)] += trips
        elif op.primitive.name == "name" and op.params["name"].startswith(LEFT_WHOLE):
            kind, _, reason = op.params["name"].removeprefix(LEFT_WHOLE).partition(": ")
            calls[*_where(op), kind, False, reason] += trips
    return tuple(Fusion._make((*key, count)) for key, count in calls.items())


def _flops(body: Body) -> dict[str, int]:
    totals: collections.Counter[str] = collections.Counter()
    for op, trips, _ in _operations(body):
        if is_matmul(op):
            totals[_dtype(op)] += trips * matmul_flops(op)
    return dict(totals)


def _repeated_flops(body: Body) -> int:
    total = 0
    for op in body.ops:
        if _REPEATED in op.local_scope.split("/"):
            total += matmul_flops(op) if is_matmul(op) else 0
            total += sum((x.trips or 1) * sum(_flops(x).values()) for x in op.bodies)
        elif op.primitive.name != "fused_operation":
            total += sum((inner.trips or 1) * _repeated_flops(inner) for inner in op.bodies)
    return total


def _makers(body: Body) -> dict[Var, Op]:
    """The innermost operation that computes each variable."""
    makers: dict[Var, Op] = {}
    for op in body.ops:
        makers.update(dict.fromkeys(op.outputs, op))
        for inner in op.bodies:
            inner_makers = _makers(inner)
            for atom, result in zip(inner.outputs, inner.results, strict=True):
                if result is not None and type(atom) is not Literal and atom in inner_makers:
                    makers[op.outputs[result]] = inner_makers[atom]
    return makers


def _stored(residuals: Iterable[tuple[Body, Sequence[Var | Literal]]]) -> tuple[Stored, ...]:
    totals: collections.Counter[Any] = collections.Counter()
    for body, atoms in residuals:
        makers = _makers(body)
        for var in dict.fromkeys(v for v in atoms if isinstance(v, Var) and v in makers):
            size = math.prod(var.aval.shape) * var.aval.dtype.itemsize
            totals[*_where(makers[var]), str(var.aval.dtype)] += size
    return tuple(Stored._make((*key, size)) for key, size in totals.most_common())


def _recomputed(body: Body) -> tuple[Recomputed, ...]:
    names: dict[Var, dict[str, None]] = collections.defaultdict(dict)
    for op, _, _ in _operations(body):
        if not op.bodies and _REPEATED in op.scope.split("/"):
            names[_where(op)][op.primitive.name] = None
    return tuple(Recomputed._make((*key, tuple(primitives))) for key, primitives in names.items())
