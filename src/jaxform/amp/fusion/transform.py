"""`jaxform.fuse` as autocast applies it: each tiled region becomes one operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Box, Op, materialize
from jaxform._common.tables import place
from jaxform._fuse.loops.online_softmax import TiledSoftmax
from jaxform._fuse.operation import Tiled
from jaxform._fuse.regions.growth import CannotTile
from jaxform._fuse.regions.seeds import ATTENTION
from jaxform._fuse.terms import graphs, softmax
from jaxform._fuse.terms.evaluation import Evaluator
from jaxform._fuse.terms.model import Dot, Matmul, Term
from jaxform._fuse.terms.plans import Plan, RoutedPlan, Runner
from jaxform._fuse.terms.softmax import SoftmaxParts
from jaxform._fuse.transform import Fuse

from ..attention import matching
from ..attention.call import NoKernel
from ..attention.operations import Attention, Problem
from ..matmul import plans
from ..policy import HALVES, REQUESTS, Policy
from .fused_ops import MixedTiled


class MixedFuse(Fuse):
    """`fuse`, with a vendor's kernel for attention wherever one computes the same function."""

    policy: Policy

    def dot(self, seed: Op, op: Op) -> Dot:
        is_half = all(type_.dtype in HALVES for type_ in op.in_types)
        reason = self.policy.written_reason(op, is_half=is_half)
        if is_half and reason in REQUESTS:
            raise CannotTile(f"the half matmul at {place(op.source)} is widened: {reason.value}")
        dot = super().dot(seed, op)
        return plans.marked(dot, reason) if reason else dot

    def runner(self, kind: str, plan: Plan) -> Runner:
        plan = dataclasses.replace(plan, is_frugal=self.policy.memory is not None)
        factors, no_kernel = plans.factors(plan), ""
        if isinstance(plan, RoutedPlan):
            # Tokens are rounded once gathered, so that their gradients add up in float32. With no
            # first round, only the chosen experts' weights are to be read, and so to be rounded.
            factors = [
                x for x in factors if not x.axes or (plan.capacity and plan.row not in x.axes)
            ]
        if kind == ATTENTION:
            try:
                return _in_kernel(plan, factors)
            except NoKernel as error:
                no_kernel = str(error)
        return _reordered(
            plan, factors, lambda plan: MixedTiled(kind, plan, len(factors), no_kernel)
        )

    def enter(self, op: Op, *args: Array | Box) -> Array | Sequence[Array]:
        """What `jaxform.fuse` has tiled already is decided about as a whole."""
        tiled = op.params.get("operation")
        if type(tiled) is not Tiled:
            return super().enter(op, *args)
        reasons = (self.policy.written_reason(x, is_half=False) for x in _matmuls(op))
        plan, reason = tiled.plan, next(filter(None, reasons), None)
        if reason is not None:
            mark = lambda _, x: (
                x.but(dot=plans.marked(x.dot, reason)) if isinstance(x, Matmul) else x
            )
            plan = plan.with_results(graphs.rewrite(plan.results, mark))
        return self.runner(tiled.kind, plan)(*map(materialize, args))


def _matmuls(op: Op) -> Iterator[Op]:
    if op.primitive.name == "dot_general":
        yield op
    for body in op.bodies:
        for inner in body.ops:
            yield from _matmuls(inner)


def _reordered(plan: Plan, first: Sequence[Term], make: Callable[[Plan], Runner]) -> Runner:
    """Run the plan with some operands first."""
    order = list(dict.fromkeys([*first, *plan.operands]))
    run = make(plan.with_operands(order))
    return lambda *args: run(*(args[plan.operands.index(x)] for x in order))


def _in_kernel(plan: Plan, factors: Sequence[Term]) -> Runner:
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

    return _reordered(plan, [call.q, call.k, call.v], make)


def _from_lse(parts: SoftmaxParts, out: Array, lse: Array) -> dict[Term, Array]:
    """The softmax's totals, with the log-sum-exp in place of each row's maximum."""
    (mean,), shift, is_empty = parts.means, lax.stop_gradient(lse), lse == -jnp.inf
    total = jnp.where(is_empty, 0, jnp.exp(jnp.where(is_empty, 0, lse - shift)))
    is_empty = TiledSoftmax(parts.softmax).spread(is_empty, out, mean.raw.axes)
    means = {mean.raw: out, mean.plain: jnp.where(is_empty, mean.empty, out)}
    return means | {parts.row_max: shift, parts.smooth_max: shift, parts.total: total}
