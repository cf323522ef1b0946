"""The operations that stand for fused regions, and what the later passes ask about them.

Such an operation's first operands are its *factors*: the arrays that only its matmuls read. It runs
those matmuls in the dtype that the factors arrive in, so a later pass has only to cast the factors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, cast

from jax import Array

from jaxform import Op, Transform
from jaxform._analysis.matmuls import size
from jaxform._common.trees import structs
from jaxform._fuse.devices.spreading import Spread
from jaxform._fuse.loops import online_softmax
from jaxform._fuse.loops.mixtures import Mixture
from jaxform._fuse.loops.rows import TiledRows
from jaxform._fuse.loops.sweeps import Some, jvp_of
from jaxform._fuse.operation import Tiled
from jaxform._fuse.policies import Attends
from jaxform._fuse.regions.seeds import ATTENTION, CROSS_ENTROPY
from jaxform._fuse.terms import softmax
from jaxform._fuse.terms.plans import Plan, RoutedPlan, Runner

from ..attention import hardware, routes
from ..attention.call import NoKernel
from ..attention.operations import Attention
from ..matmul import logits, plans
from ..matmul.in_tiles import HalfMatmul
from ..policy import HALVES
from .kernels import in_kernel


class MixedTiled(Tiled):
    """A region that no vendor's kernel can run, or whose kernel runs in a `shard_map`.

    Attributes:
        factors: How many of its operands are factors.
        no_kernel: For attention, why no kernel can run it.
        is_decided: Whether an autocast has cast its factors, so that an outer one leaves it alone.
        inside: For a mixture of experts, the autocast of its first round.
    """

    factors: int
    no_kernel: str = ""
    is_decided: bool = False
    inside: Transform | None = None

    def formula(self, *args: Array) -> Sequence[Array]:
        return self._run(args, prepares=False)

    def lower(self, platform: str, *args: Array) -> Sequence[Array]:
        return self._run(args, prepares=platform != "cpu")

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        """The platform is not known yet, and preparing the operands costs a CPU little."""
        return jvp_of(lambda *args: self._run(args, prepares=True), primals, tangents)

    def _run(self, args: Sequence[Array], *, prepares: bool) -> Sequence[Array]:
        if self.plan.shares:
            spread = Spread(self.plan)
            return spread.run(self._on_one_device(spread.local), args)
        dtype = args[0].dtype  # If it has factors, this is theirs.
        is_cast = self.factors > 0 and (dtype in HALVES or dtype != self.plan.operands[0].dtype)
        is_half = is_cast and dtype in HALVES
        plan = plans.in_precision(self.plan, dtype) if is_cast else self.plan
        if isinstance(plan, RoutedPlan):
            as_written = self.plan if is_half else plan
            return Mixture(cast(RoutedPlan, as_written), plan, self.inside)(*args)
        if parts := softmax.split(plan):
            return online_softmax.run(parts, args, dtype if is_half else None)
        if prepares and self.kind == CROSS_ENTROPY:
            is_shared = TiledRows.of(plan, args).devices > 1
            plan, args = logits.prepared(plan, args, is_shared=is_shared)
        return TiledRows.of(plan, args)(*args)

    def _on_one_device(self, plan: Plan) -> Runner:
        try:
            return in_kernel(plan, plan.operands[: self.factors])
        except NoKernel as error:
            return dataclasses.replace(self, plan=plan, no_kernel=str(error))

    def describe(self) -> str:
        vendor = routes.kernel_for(hardware.platform())
        path = f"not in {vendor.name}" if vendor else "in tiles"
        text = super().describe()
        return f"{text}; {path}: {self.no_kernel}" if self.no_kernel else text


class RegionSignature(NamedTuple):
    """What the later passes need to know about the operation that stands for a region."""

    kind: str
    factors: int
    matmuls: int


def signature(op: Op) -> RegionSignature | None:
    operation = op.params.get("operation")
    if isinstance(operation, Attention):
        return RegionSignature(ATTENTION, factors=3, matmuls=2)
    if isinstance(operation, Tiled):
        factors = operation.factors if isinstance(operation, MixedTiled) else 0
        return RegionSignature(operation.kind, factors, len(operation.plan.matmuls))
    return None


def attention_flops(op: Op) -> int:
    """The work in attention's forward pass, or 0 for another operation."""
    operation = op.params.get("operation")
    if not isinstance(operation, Attention):
        return 0
    q, k, v = op.in_types[:3]
    keys = operation.problem.grid[1].size
    window = operation.problem.call.masks.window
    if window:
        keys = min(keys, window)
    # The matmul by the values differs from that by the keys only in its number of features.
    return 2 * keys * size(q) * (size(k) + size(v)) // max(size(k), 1)


def describe(op: Op) -> str:
    operation = op.params["operation"]
    if isinstance(operation, MixedTiled) and operation.plan.shares:
        (shard_map,) = (x for x in op.bodies[0].ops if x.kind == "shard")
        (inner,) = filter(signature, shard_map.bodies[0].ops)
        _, _, route = describe(inner).partition("; ")
        return f"{operation.describe()}; {route}"
    if not isinstance(operation, Attention):
        return operation.describe()
    problem = operation.problem
    route = routes.describe(hardware.platform(), problem, structs(op.in_types))
    return f"{Tiled(ATTENTION, problem.plan).describe()}; {route}"


def decided(op: Op) -> Op:
    """The operation, marked so that an outer autocast leaves it as it is."""
    return op.replace(operation=dataclasses.replace(op.params["operation"], is_decided=True))


def with_inside(op: Op, autocast: Transform) -> Op:
    """A mixture of experts whose first round runs under an autocast."""
    return op.replace(operation=dataclasses.replace(op.params["operation"], inside=autocast))


def is_decided(op: Op) -> bool:
    return getattr(op.params.get("operation"), "is_decided", False)


def is_opaque(op: Op) -> bool:
    """Whether autocast must leave the formula of an operation alone."""
    return isinstance(op.params.get("operation"), MixedTiled | Attends | HalfMatmul)
