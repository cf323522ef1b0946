"""The transform that keeps a weight and its low-rank updates apart until a matmul reads them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Body, Box, Op, Transform, materialize, stage
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import unchanged

from ..analysis import summary
from ..analysis.dataflow import Bits, read, union
from ..policy import Reason
from . import analysis
from .analysis import ANALYSIS, LOW_RANK, UPDATED
from .factors import Factors

Operand = Array | Box
Results = Operand | Sequence[Operand]


def split_updates(body: Body, args: Sequence[Operand]) -> Body:
    """A whole program, with no matmul that reads a merged weight."""
    transform = _SplitUpdates((0,) * len(body.inputs), (0,) * len(body.outputs))
    if not analysis.has_update(body, transform.facts, set()):
        return body
    run = lambda *xs: [*map(materialize, transform.evaluate(body, *xs))]
    return stage(run, *args).pruned()


class _Updated(Box):
    """`value` is `base + update`, computed as it was written. What nothing reads is pruned.

    Attributes:
        base: None if there is only the update.
        factors: They add up to the update. None if they could not be followed.
    """

    slices_by_leaf: ClassVar[bool] = True

    value: Array
    base: Array | None
    update: Array
    factors: tuple[Factors, ...] | None

    def materialize(self) -> Array:
        return self.value

    def stackable(self) -> _Updated:
        """With every leaf whole along the first axis, so that a scan can slice it."""
        whole = lambda x: jnp.broadcast_to(x, (len(self.value), *x.shape[1:]))
        return jax.tree.map(whole, self)


class _SplitUpdates(Transform):
    """`facts` and `demands` are those at the edges of the operation that holds a body.

    Attributes:
        merged: For a `cond`, whether each result is an updated weight in some branch.
    """

    traces_floats: ClassVar[bool] = False

    facts: Bits
    demands: Bits
    is_nested: bool = False
    merged: tuple[bool, ...] = ()

    def evaluate(self, body: Body, *args: Operand) -> Sequence[Operand]:
        inputs, outputs = self.facts, self.demands
        if self.is_nested:
            inputs = ANALYSIS.input_facts(body, inputs)
            outputs = ANALYSIS.output_demands(body, outputs)
        facts, demands = ANALYSIS.facts(body, inputs), ANALYSIS.demands(body, inputs, outputs)
        rules: dict[Op, Callable[..., Results]] = {}
        for op in body.ops:
            operands, results = ANALYSIS.facts_of(facts, op.inputs), read(demands, op.outputs)
            is_wanted = union(results) and union(read(facts, op.outputs)) & (LOW_RANK | UPDATED)
            if is_matmul(op) and (is_wanted or union(operands) & UPDATED):
                rules[op] = _low_rank if is_wanted else _matmul
            elif union(operands) & UPDATED and analysis.hides_matmuls(op):
                rules[op] = _in_float32
            elif op.kind in primitives.OPEN and (is_wanted or _has_matmuls(op)):
                settled = ANALYSIS.through(op, operands)[0]
                wanted = ANALYSIS.back_through(op, settled, results)[1]
                pairs = zip(read(facts, op.outputs), wanted, strict=True)
                merged = tuple(bool(bits & UPDATED and demand) for bits, demand in pairs)
                inside = _SplitUpdates(settled, wanted, True, merged * (op.kind == "branch"))
                rules[op] = functools.partial(_enter, inside)
            elif (op.bodies and not is_wanted) or summary.code_of(op) or op.has_lazy_rules:
                rules[op] = unchanged
            elif is_wanted:
                name = op.primitive.name
                is_sum, is_join = name in analysis.SUMS, name in analysis.JOINS
                rules[op] = _add if is_sum else _join if is_join else _linear
        values = body.run(*args, rules=rules)
        flags = self.merged or [False] * len(values)
        return [_dense(x) if flag else x for x, flag in zip(values, flags, strict=True)]


def _in_float32(op: Op, *args: Operand) -> Results:
    with jax.named_scope(Reason.ADAPTER.mark):
        return unchanged(op, *args)


def _dense(x: Operand) -> _Updated:
    """Any operand as a base and an update of one shape, without factors."""
    if not isinstance(x, _Updated):
        return _Updated(array := materialize(x), array, jnp.zeros_like(array), None)
    return _Updated(x.value, jnp.zeros_like(x.value) if x.base is None else x.base, x.update, None)


def _join(op: Op, *args: Operand) -> Results:
    """An operation that is linear in all its float operands together."""
    if not any(isinstance(x, _Updated) for x in args):
        return op(*args)
    pairs = zip(args, op.in_types, strict=True)
    boxes = [_dense(x) if type_.dtype == jnp.float32 else x for x, type_ in pairs]
    on = lambda name: unchanged(
        op, *(getattr(x, name) if isinstance(x, _Updated) else x for x in boxes)
    )
    value, base, update = (cast(Array, on(name)) for name in ("value", "base", "update"))
    return _Updated(value, base, update, None)


def _has_matmuls(op: Op) -> bool:
    return any(summary.of_body(body).matmuls for body in op.bodies)


def _enter(transform: Transform, op: Op, *args: Operand) -> Results:
    operands, body = list(args), op.bodies[-1]
    for var, i in zip(body.inputs, body.operands, strict=True):
        if i is not None and isinstance(x := args[i], _Updated) and var.aval != op.in_types[i]:
            operands[i] = x.stackable() if op.kind == "loop" else _dense(x)
    return op.using(transform)(*operands)


def _low_rank(op: Op, x: Operand, y: Operand) -> Box:
    x, y = materialize(x), materialize(y)
    # With Explicit axes, each new matmul would have to be told its result's sharding.
    is_typed = any(any(type_.sharding.spec) for type_ in (*op.in_types, *op.out_types))
    return _Updated(value := op(x, y), None, value, None if is_typed else (Factors.of(op, x, y),))


def _add(op: Op, *args: Operand) -> Operand:
    if not any(isinstance(x, _Updated) for x in args):
        return op(*args)
    boxes = [x if isinstance(x, _Updated) else None for x in args]
    sign = operator.neg if op.primitive.name == "sub" else lambda x: x

    def total(x: Array | None, y: Array | None) -> Array | None:
        return x if y is None else sign(y) if x is None else op(x, y)

    base = total(*(x.base if isinstance(x, _Updated) else materialize(x) for x in args))
    update = total(*(box.update if box else None for box in boxes))
    first, second = (box.factors if box else () for box in boxes)
    factors = None
    if first is not None and second is not None:
        factors = *first, *(Factors(x.left, sign(x.right), x.precision) for x in second)
    assert update is not None
    shape = op.out_types[0].shape
    if any(box.value.shape != shape for box in boxes if box):
        factors = None
    base = None if base is None else jnp.broadcast_to(base, shape)
    return _Updated(op(*args), base, jnp.broadcast_to(update, shape), factors)


def _linear(op: Op, *args: Operand) -> Results:
    """A rearrangement or a scaling of one operand."""
    side = next((i for i, x in enumerate(args) if isinstance(x, _Updated)), 0)
    if not isinstance(box := args[side], _Updated):
        return op(*args)
    arrays, name = op.unbox(*args), op.primitive.name
    applied = lambda x: op.bind(*arrays[:side], x, *arrays[side + 1 :])
    values, updates = applied(box.value), applied(box.update)
    bases = [None] * len(values) if box.base is None else applied(box.base)

    def follow(result: int, x: Factors) -> Factors | None:
        if name in analysis.SCALINGS:
            return x.scaled(operator.mul if name == "mul" else operator.truediv, arrays[1 - side])
        return x.moved(op, arrays[1:], result)

    factors = (box.factors and _all(follow(i, x) for x in box.factors) for i in range(len(values)))
    return [*map(_Updated, values, bases, updates, factors)]


def _all(each: Iterable[Factors | None]) -> tuple[Factors, ...] | None:
    factors = tuple(each)
    return None if any(x is None for x in factors) else tuple(filter(None, factors))


def _matmul(op: Op, *args: Operand) -> Array:
    merged = [i for i, x in enumerate(args[:2]) if isinstance(x, _Updated) and x.base is not None]
    if not merged or not isinstance(box := args[side := merged[-1]], _Updated):
        return op(*args)
    arrays = op.unbox(*args)
    times = lambda weight: op(*arrays[:side], weight, *arrays[side + 1 :])
    is_typed = any(any(type_.sharding.spec) for type_ in (*op.in_types, *op.out_types))
    result = times(box.base)
    if box.factors is None or op.primitive.name != "dot_general" or is_typed:
        return result + times(box.update)
    terms = (x.multiplied(op, side, arrays[1 - side]).astype(result.dtype) for x in box.factors)
    return sum(terms, result)
