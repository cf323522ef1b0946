"""`fuse` as autocast applies it: each region becomes one operation that it can decide about.

The operation's first operands are *factors*, which only matmuls read. It runs those matmuls in the
dtype that its factors arrive in, so the later passes have only to cast them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxform import Box, Op, materialize
from jaxform._common.products import size
from jaxform._common.tables import place
from jaxform._common.trees import structs
from jaxform._tiling import running, softmax, terms
from jaxform._tiling.evaluation import Evaluator
from jaxform._tiling.growth import CannotTile
from jaxform._tiling.operation import Tiled
from jaxform._tiling.plans import Plan, Runner
from jaxform._tiling.policies import Attends
from jaxform._tiling.rows import TiledRows
from jaxform._tiling.seeds import ATTENTION
from jaxform._tiling.softmax import Split
from jaxform._tiling.sweeps import Some, jvp_of
from jaxform._tiling.terms import Dot, Kind, Term
from jaxform._tiling.transform import Fuse

from .attention import hardware, matching, routes
from .attention.call import NoKernel
from .attention.operations import Attention, Problem
from .kernels.widening import HALVES
from .matmul import logits, plans
from .matmul.half import HalfMatmul
from .policy import REQUESTS, Policy


class MixedTiled(Tiled):
    """A region that no vendor's kernel can run.

    Attributes:
        factors: How many of its operands are factors.
        no_kernel: For attention, why no kernel can run it.
        is_decided: Whether an autocast has cast its factors, so that an outer one leaves it alone.
    """

    factors: int
    no_kernel: str = ""
    is_decided: bool = False

    def formula(self, *args: Array) -> Sequence[Array]:
        return self._run(args, prepares=False)

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        return self._run(args, prepares=platform != "cpu")

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        """The platform is not known yet, and preparing the operands costs a CPU little."""
        return jvp_of(lambda *args: self._run(args, prepares=True), primals, tangents)

    def _run(self, args: Sequence[Array], *, prepares: bool) -> Sequence[Array]:
        dtype = args[0].dtype
        is_cast = self.factors and (dtype in HALVES or dtype != self.plan.operands[0].dtype)
        plan = plans.in_precision(self.plan, dtype) if is_cast else self.plan
        if parts := softmax.split(plan):
            return running.run(parts, args, dtype if is_cast and dtype in HALVES else None)
        if prepares and self.kind != ATTENTION:
            plan, args = logits.prepared(plan, args, is_shared=TiledRows.of(plan, args).devices > 1)
        return TiledRows.of(plan, args)(*args)

    def describe(self) -> str:
        vendor = routes.kernel_for(hardware.platform())
        path = f"not in {vendor.name}" if vendor else "in tiles"
        return super().describe() + (f"; {path}: {self.no_kernel}" if self.no_kernel else "")


class MixedFuse(Fuse):
    policy: Policy

    def dot(self, seed: Op, op: Op) -> Dot:
        is_half = all(type_.dtype in HALVES for type_ in op.in_types)
        reason = self.policy.written_reason(op, is_half=is_half)
        if is_half and reason in REQUESTS:
            raise CannotTile(f"the half matmul at {place(op.source)} is widened: {reason.value}")
        dot = super().dot(seed, op)
        return plans.marked(dot, reason) if reason else dot

    def runner(self, kind: str, plan: Plan) -> Runner:
        plan = plans.with_exact_matmuls(plan)
        plan = dataclasses.replace(plan, is_frugal=self.policy.memory is not None)
        factors, no_kernel = plans.factors(plan), ""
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
                x.but(detail=plans.marked(x.detail, reason)) if x.kind is Kind.MATMUL else x
            )
            plan = plan.with_results(terms.rewrite(plan.results, mark))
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
    if (parts := softmax.split(plan)) is None:
        raise NoKernel("it is not a softmax of one array of scores")
    call = matching.match(plan, parts)
    if not {call.q, call.k, call.v} <= {*factors}:
        raise NoKernel("its operands have other uses")

    def make(plan: Plan) -> Runner:
        parts = cast(Split, softmax.split(plan))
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


def _from_lse(parts: Split, out: Array, lse: Array) -> dict[Term, Array]:
    """The softmax's totals, with the log-sum-exp in place of each row's maximum."""
    (mean,), shift, is_empty = parts.means, lax.stop_gradient(lse), lse == -jnp.inf
    total = jnp.where(is_empty, 0, jnp.exp(jnp.where(is_empty, 0, lse - shift)))
    is_empty = running.TiledSoftmax(parts.softmax).spread(is_empty, out, mean.raw.axes)
    means = {mean.raw: out, mean.plain: jnp.where(is_empty, mean.empty, out)}
    return means | {parts.row_max: shift, parts.smooth_max: shift, parts.total: total}


class Signature(NamedTuple):
    """What the later passes need to know about the operation that stands for a region."""

    kind: str
    factors: int
    matmuls: int


def signature(op: Op) -> Signature | None:
    operation = op.params.get("operation")
    if isinstance(operation, Attention):
        return Signature(ATTENTION, 3, 2)
    if isinstance(operation, Tiled):
        factors = operation.factors if isinstance(operation, MixedTiled) else 0
        return Signature(operation.kind, factors, len(operation.plan.matmuls))
    return None


def attention_flops(op: Op) -> int:
    """The work in attention's forward pass, or 0 for another operation."""
    operation = op.params.get("operation")
    if not isinstance(operation, Attention):
        return 0
    problem, (q, k, v) = operation.problem, op.in_types[:3]
    keys = min(problem.grid[1].size, problem.call.masks.window or problem.grid[1].size)
    return 2 * keys * size(q) * (size(k) + size(v)) // max(size(k), 1)


def describe(op: Op) -> str:
    operation = op.params["operation"]
    if not isinstance(operation, Attention):
        return operation.describe()
    problem = operation.problem
    route = routes.describe(hardware.platform(), problem, structs(op.in_types))
    return f"{Tiled(ATTENTION, problem.plan).describe()}; {route}"


def decided(op: Op) -> Op:
    """The operation, marked so that an outer autocast leaves it as it is."""
    return op.replace(operation=dataclasses.replace(op.params["operation"], is_decided=True))


def is_decided(op: Op) -> bool:
    return getattr(op.params.get("operation"), "is_decided", False)


def is_opaque(op: Op) -> bool:
    """Whether autocast must leave the formula of an operation alone."""
    return isinstance(op.params.get("operation"), MixedTiled | Attends | HalfMatmul)
