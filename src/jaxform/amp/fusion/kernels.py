"""Running a plan as the operation that calls a vendor's kernel for attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jaxform._fuse.loops.online_softmax import TiledSoftmax
from jaxform._fuse.terms import softmax
from jaxform._fuse.terms.evaluation import Evaluator
from jaxform._fuse.terms.model import Term
from jaxform._fuse.terms.plans import Plan, Runner
from jaxform._fuse.terms.softmax import SoftmaxParts

from ..attention import matching
from ..attention.call import NoKernel
from ..attention.operations import Attention, Problem


def reordered(plan: Plan, first: Sequence[Term], make: Callable[[Plan], Runner]) -> Runner:
    """Run the plan with some operands first."""
    order = list(dict.fromkeys([*first, *plan.operands]))
    run = make(plan.with_operands(order))
    return lambda *args: run(*(args[plan.operands.index(x)] for x in order))


def in_kernel(plan: Plan, factors: Sequence[Term]) -> Runner:
    """A function that runs the plan in an attention kernel. It raises `NoKernel` if none fits."""
    parts = softmax.split(plan)
    if parts is None:
        raise NoKernel("it is not a softmax of one array of scores")
    call = matching.match(plan, parts)
    if not {call.q, call.k, call.v} <= set(factors):
        raise NoKernel("its operands have other uses")
    return reordered(plan, [call.q, call.k, call.v], _kernel_runner)


def _kernel_runner(plan: Plan) -> Runner:
    """`in_kernel`, for a plan whose first operands are the queries, the keys and the values."""
    parts = cast(SoftmaxParts, softmax.split(plan))
    problem = Problem(plan, matching.match(plan, parts))
    (mean,) = parts.means

    def run(*args: Array) -> list[Array]:
        qkv, others = args[:3], args[3:]
        have_one_dtype = len({x.dtype for x in qkv}) == 1
        dtype = qkv[0].dtype if have_one_dtype else jnp.float32
        padded = [
            problem.pad(x.astype(dtype), operand.axes)
            for x, operand in zip(qkv, plan.operands, strict=False)
        ]
        out, lse, *_ = Attention(problem)(*padded, *others)
        out = problem.unpad(out, mean.raw.axes, problem.result_layout).astype(mean.raw.dtype)

        # The rest of the plan is evaluated from what the kernel gave.
        evaluate = Evaluator(args)
        evaluate.values[mean.plain] = out
        if problem.call.needs_lse:
            lse = problem.unpad(lse, parts.softmax.row_axes, problem.row_layout)
            evaluate.values.update(_from_lse(parts, out, lse))
        return [evaluate(result) for result in parts.results]

    return run


def _from_lse(parts: SoftmaxParts, out: Array, lse: Array) -> dict[Term, Array]:
    """The softmax's totals, with the log-sum-exp in place of each row's maximum."""
    (mean,) = parts.means
    shift = lax.stop_gradient(lse)
    is_empty_row = lse == -jnp.inf
    # The total is 1, but has the derivative of `lse`. The inner `where` keeps NaN out of that.
    total = jnp.where(is_empty_row, 0, jnp.exp(jnp.where(is_empty_row, 0, lse - shift)))
    is_empty = TiledSoftmax(parts.softmax).spread(is_empty_row, out, mean.raw.axes)
    return {
        mean.raw: out,
        mean.plain: jnp.where(is_empty, mean.empty, out),
        parts.row_max: shift,
        parts.smooth_max: shift,
        parts.total: total,
    }
