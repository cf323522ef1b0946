"""`jaxform.fuse` as autocast applies it: each tiled region becomes one operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from jax import Array

from jaxform import Box, Op, materialize
from jaxform._common.tables import place
from jaxform._fuse.operation import Tiled
from jaxform._fuse.regions.choices import CannotTile
from jaxform._fuse.regions.seeds import ATTENTION
from jaxform._fuse.terms import graphs
from jaxform._fuse.terms.model import Dot, Matmul, Term
from jaxform._fuse.terms.plans import Plan, RoutedPlan, Runner
from jaxform._fuse.transform import Fuse

from ..attention.call import NoKernel
from ..matmul import plans
from ..policy import HALVES, REQUESTS, CastPolicy, Reason
from .fused_ops import MixedTiled
from .kernels import in_kernel, reordered


class MixedFuse(Fuse):
    """`fuse`, with a vendor's kernel for attention wherever one computes the same function."""

    policy: CastPolicy

    def dot(self, seed: Op, op: Op) -> Dot:
        is_half = all(type_.dtype in HALVES for type_ in op.in_types)
        reason = self.policy.written_reason(op, is_half=is_half)
        if is_half and reason in REQUESTS:
            raise CannotTile(f"the half matmul at {place(op.source)} is widened: {reason.value}")
        dot = super().dot(seed, op)
        return plans.marked(dot, reason) if reason else dot

    def runner(self, kind: str, plan: Plan) -> Runner:
        plan = dataclasses.replace(plan, is_frugal=self.policy.memory is not None)
        factors = plans.factors(plan)
        if isinstance(plan, RoutedPlan):
            # Tokens are rounded once gathered, so that their gradients add up in float32. With no
            # first round, only the chosen experts' weights are to be read, and so to be rounded.
            factors = [
                x for x in factors if not x.axes or (plan.capacity and plan.row not in x.axes)
            ]
        no_kernel = ""
        if kind == ATTENTION and not plan.shares:  # Otherwise each device has a plan of its own.
            try:
                return in_kernel(plan, factors)
            except NoKernel as error:
                no_kernel = str(error)
        return reordered(
            plan, factors, lambda plan: MixedTiled(kind, plan, len(factors), no_kernel)
        )

    def enter(self, op: Op, *args: Array | Box) -> Array | Sequence[Array]:
        """What `jaxform.fuse` has tiled already is decided about as a whole."""
        tiled = op.params.get("operation")
        if type(tiled) is not Tiled:
            return super().enter(op, *args)
        reasons = (self.policy.written_reason(x, is_half=False) for x in _matmuls(op))
        reason = next(filter(None, reasons), None)
        plan = tiled.plan if reason is None else _with_reason(tiled.plan, reason)
        return self.runner(tiled.kind, plan)(*map(materialize, args))


def _with_reason(plan: Plan, reason: Reason) -> Plan:
    """The plan with all its matmuls marked to stay in float32."""

    def mark(_: Term, term: Term) -> Term:
        if not isinstance(term, Matmul):
            return term
        return term.but(dot=plans.marked(term.dot, reason))

    return plan.with_results(graphs.rewrite(plan.results, mark))


def _matmuls(op: Op) -> Iterator[Op]:
    if op.primitive.name == "dot_general":
        yield op
    for body in op.bodies:
        for inner in body.ops:
            yield from _matmuls(inner)
