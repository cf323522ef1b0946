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
    if (parts := softmax.split(plan)) is None:
        raise NoKernel("it is not a softmax of one array of scores")
    call = matching.match(plan, parts)
    if not {call.q, call.k, call.v} <= {*factors}:
        raise NoKernel("its operands have other uses")

    def make(plan: Plan) -> Runner:
        parts = cast(SoftmaxParts, softmax.split(plan))
        problem, (mean,) = Problem(plan, matching.match(plan, parts)), parts.means

        def run(*args: Array) -> list[Array]:
            dtype = args[0].dtype if len({x.dtype for x in args[:3]}) == 1 else jnp.float32
            padded = (
                problem.pad(x.astype(dtype), y.axes)
                for x, y in zip(args[:3], plan.operands, strict=False)
            )
            out, lse, *_ = Attention(problem)(*padded, *args[3:])
            evaluate = Evaluator(args)
            out = problem.unpad(out, mean.raw.axes, problem.result_layout).astype(mean.raw.dtype)
            evaluate.values[mean.plain] = out
            if problem.call.needs_lse:
                lse = problem.unpad(lse, parts.softmax.row_axes, problem.row_layout)
                evaluate.values.update(_from_lse(parts, out, lse))
            return [*map(evaluate, parts.results)]

        return run

    return reordered(plan, [call.q, call.k, call.v], make)


def _from_lse(parts: SoftmaxParts, out: Array, lse: Array) -> dict[Term, Array]:
    """The softmax's totals, with the log-sum-exp in place of each row's maximum."""
    (mean,), shift, is_empty = parts.means, lax.stop_gradient(lse), lse == -jnp.inf
    total = jnp.where(is_empty, 0, jnp.exp(jnp.where(is_empty, 0, lse - shift)))
    is_empty = TiledSoftmax(parts.softmax).spread(is_empty, out, mean.raw.axes)
    means = {mean.raw: out, mean.plain: jnp.where(is_empty, mean.empty, out)}
    return means | {parts.row_max: shift, parts.smooth_max: shift, parts.total: total}
