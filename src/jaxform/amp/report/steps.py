"""Reading a function that has its own backward pass, as a training step or a gradient has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import Var

from jaxform import Body, Op, Program

from ..analysis.bits import Bits, Facts, union

_FROM_BACKWARD = 1  # An operation of a backward pass has gone into it.


class _GradientOrigins(Facts):
    def transfer(self, op: Op, operands: Bits) -> Sequence[int]:
        facts = _FROM_BACKWARD if op.backward else union(operands)
        return [facts] * len(op.outputs)


def is_step(program: Program) -> bool:
    """Whether it returns the gradient of an argument, or an argument updated by its gradient.

    A loss may hold a gradient too, such as a force or a penalty. If its first result is a scalar
    that depends on one, it has yet to be differentiated.
    """
    facts = _GradientOrigins().outputs(program, (0,) * len(program.inputs))
    from_backward = [v for v, bits in zip(program.outputs, facts, strict=True) if bits]
    argument_shapes = {v.aval.shape for v in program.inputs}
    if not any(v.aval.shape in argument_shapes for v in from_backward):
        return False
    is_loss = _first_result_is_scalar(program) and from_backward[0] is program.outputs[0]
    return not is_loss


def _first_result_is_scalar(program: Program) -> bool:
    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in program.outputs]
    results = program.unflatten(types)
    first = results[0] if isinstance(results, tuple | list) and results else results
    return isinstance(first, jax.ShapeDtypeStruct) and not first.shape


def residuals(body: Body) -> Iterator[tuple[Body, list[Var]]]:
    """Each body that holds both passes, with what the backward one reads of the forward one."""
    forward = [op for op in body.ops if not op.backward]
    made = {v for op in forward for v in op.outputs}
    reads = (v for op in body.ops if op.backward for v in op.inputs)
    kept = [v for v in reads if isinstance(v, Var) and v in made]
    if kept:
        yield body, kept
        return
    for op in forward:
        for inner in op.bodies:
            yield from residuals(inner)
