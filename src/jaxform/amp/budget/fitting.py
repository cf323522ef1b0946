"""Running a program within a budget, or refusing to."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend.core import Var

from jaxform import Body, stage
from jaxform._common.functions import Flat, of_some
from jaxform._common.subsets import largest_subset
from jaxform._common.tables import place, quantity
from jaxform._common.trees import is_inexact

from ..residuals import storage
from . import costs
from .pieces import LayerPlanner


class BudgetError(ValueError):
    """A memory budget cannot be met.

    Attributes:
        least: The smallest budget that can, in bytes.
    """

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


def run_within(total: int, device_count: int, program: Body, *args: Array) -> Sequence[Array]:
    """Run a program so that `device_count` of it keep at most `total` bytes together.

    The plan's sizes are estimates, so each choice is checked by tracing its forward pass.
    """
    budget = total // device_count
    if not program.ops:
        return program(*args)
    if not all(isinstance(n, int) for v in program.inputs for n in getattr(v.aval, "shape", ())):
        raise ValueError("A memory budget adds up sizes, so it needs numbers, not symbolic shapes.")

    whole = program.part(range(len(program.ops)))  # Traced values that it closes over are inputs.
    values = {**program.constants, **dict(zip(program.inputs, args, strict=True))}
    arrays = [values[v] for v in whole.inputs]
    is_input = [v not in program.constants or _is_traced(values[v]) for v in whole.inputs]
    varied = tuple(i for i, x in enumerate(arrays) if is_input[i] and is_inexact(x))

    def kept_by_default(varied: Sequence[int]) -> int | None:
        return _kept_bytes(functools.partial(_shared, whole), arrays, varied)

    size = kept_by_default(varied)
    if size is None:  # Some input has no derivative, so the caller cannot be asking for that one.
        varied = tuple(largest_subset(varied, lambda some: kept_by_default(some) is not None))
        size = kept_by_default(varied)
    if size is None or size <= budget:
        return _shared(program, *args)

    chain = LayerPlanner().chain(whole, varied)
    option = chain.options[0]
    while size > budget:
        if option.size <= chain.options[-1].size:
            least = device_count * size
            raise BudgetError(_refusal(total, least, program), least)
        # Allow for how far off the last estimate was, and always ask for less than it.
        corrected_budget = option.size * budget / size
        option = chain.within(min(corrected_budget, option.size - 1))
        measured = _kept_bytes(option.run, arrays, varied)
        size = option.size if measured is None else measured
    values.update(zip(whole.outputs, option.run(*arrays), strict=True))
    return [values[v] if isinstance(v, Var) else v.val for v in program.outputs]


def _shared(program: Body, *args: Array) -> Sequence[Array]:
    """Run a program so that JAX differentiates equal checkpoints only once."""
    ops = enumerate(program.ops)
    spans = [range(i, i + 1) for i, op in ops if op.params.get("policy") in storage.POLICIES]
    return program.run(*args, regions=dict.fromkeys(spans, storage.as_it_is), share=True)


def _is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def _kept_bytes(fn: Flat, args: Sequence[Array], varied: Sequence[int]) -> int | None:
    """As `explain` counts them. None if `fn` has no derivative in one of the varied inputs."""

    def residuals(*xs: Array) -> list[Array]:
        def float_outputs(*varied_args: Array) -> list[Array]:
            outputs = of_some(fn, xs, varied)(*varied_args)
            return [y for y in outputs if is_inexact(y)]

        _, pullback = jax.vjp(float_outputs, *(xs[i] for i in varied))
        return jax.tree.leaves(pullback)

    try:
        forward = stage(residuals, *args)
    except (ValueError, TypeError, NotImplementedError):
        return None
    made = {v for op in forward.ops for v in op.outputs}
    return sum(map(costs.nbytes, made.intersection(costs.variables(forward.outputs))))


def _refusal(budget: int, least: int, program: Body) -> str:
    text = (
        f"A memory budget of {budget} bytes cannot be met. The least that can is memory={least} "
        f"(about {quantity(least, 'B')})."
    )
    nested = (each for op in program.ops for each in costs.with_nested(op))
    for op in nested:
        if op.kind == "checkpoint" and not costs.is_repeatable(op):
            return f"{text} The jax.checkpoint at {place(op.source)} keeps its own policy."
        if not op.bodies and not costs.is_repeatable(op):
            return f"{text} The {op.primitive.name} at {place(op.source)} must not run twice."
    return f"{text} A smaller batch, or microbatches, would need less."
