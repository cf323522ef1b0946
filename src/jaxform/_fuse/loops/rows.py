"""Running a region on blocks of rows, with the columns whole. This suits any function of a row."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxform import Fused
from jaxform._analysis.primitives import TRANSCENDENTAL
from jaxform._common.meshes import device_count

from ..terms import graphs, one_pass
from ..terms.cuts import Cut
from ..terms.evaluation import Evaluator
from ..terms.model import Matmul, Term
from ..terms.named_axes import estimated_size
from ..terms.plans import Plan
from .blocks import dims
from .sweeps import Blocks, Some, Sweep, WithGradient, jvp_of

# With no more elements than this, an array is kept for the backward pass and not computed again.
_SMALL = 2**24
# The bytes of matmul results in a block. A CPU wants them in its cache, and an accelerator wants
# few, large kernels.
_ON_CPU, _ELSEWHERE, _FRUGAL, _EXPORTED = 2**24, 2**29, 2**27, 2**26
# Each block reads the weights and adds to their gradient. With this many rows, that costs little
# beside the matmuls.
_ROWS_ON_CPU, _ROWS_ELSEWHERE = 128, 2048


class TiledRows(Fused):
    """A plan, run on blocks of its rows.

    Attributes:
        devices: How many devices share the large arrays. What is small, or a block, is so on each.
    """

    plan: Plan
    devices: int = 1

    @classmethod
    def of(cls, plan: Plan, args: Sequence[Array]) -> TiledRows:
        return cls(plan, device_count(args))

    def formula(self, *args: Array) -> Sequence[Array]:
        return self._sweep(*args)

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        """Where it can, this avoids computing the large arrays again in the backward pass."""
        plan = self.plan
        varied = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        smooth = graphs.dependents(plan.results, (plan.operands[i] for i in varied), smooth=True)
        wanted = [i for i, x in enumerate(plan.results) if x in smooth]
        gradient_size = sum(estimated_size(plan.operands[i].axes) for i in varied)
        is_small = plan.largest // self.devices <= max(_SMALL, _largest_operand(plan))
        is_scalar = len(wanted) == 1 and not plan.results[wanted[0]].axes
        # A loss scale arrives only with the cotangent, too late to keep float16 from underflowing.
        has_float16 = any(x is not None and x.dtype == jnp.float16 for x in primals)
        is_real = all(x.is_float for x in smooth)
        # Devices would exchange that gradient in float32, which is not worth it for small logits.
        pays = gradient_size <= 2 * plan.largest if self.devices == 1 else not is_small
        may_scale_later = is_real and not (has_float16 or plan.has_nonlinear_derivative)
        if is_scalar and may_scale_later and pays:
            results, changes = self._with_gradient(primals, tangents, varied, wanted[0])
        elif is_small:
            return jvp_of(_unblocked(one_pass.rewritten(plan)).whole, primals, tangents)
        else:
            results, changes = self(*primals), self._sweep.tangents(primals, tangents, wanted)
        by_index = dict(zip(wanted, changes, strict=True))
        return results, [by_index.get(i) for i in range(len(results))]

    def _with_gradient(
        self, primals: Some, tangents: Some, varied: tuple[int, ...], scalar: int
    ) -> tuple[list[Array], list[Array]]:
        """A scalar's gradient is made block by block in the forward pass, and only scaled later."""
        sweep, count = self._sweep, len(self.plan.results)
        unsummed = tuple(i for i in varied if None not in sweep.operands[i])
        outputs = dataclasses.replace(
            sweep,
            kernel=WithGradient(sweep.kernel, varied, unsummed, scalar),
            results=(*sweep.results, *(sweep.operands[i] for i in varied)),
        )(*primals)
        pairs = zip(outputs[count:], (t for t in tangents if t is not None), strict=True)
        dtype = jnp.promote_types(outputs[scalar].dtype, jnp.float32)
        shares = (jnp.sum(grad.astype(dtype) * t.astype(dtype)) for grad, t in pairs)
        return outputs[:count], [functools.reduce(jnp.add, shares).astype(outputs[scalar].dtype)]

    @property
    def _sweep(self) -> Sweep:
        plan, grid = self.plan, (self.plan.row,)
        operands, results = (
            tuple(dims(x.axes, grid) for x in xs) for xs in (plan.operands, plan.results)
        )
        return Sweep(
            _Kernel(one_pass.rewritten(plan)), _Grid(plan, self.devices), operands, results
        )


@dataclasses.dataclass(frozen=True)
class _Kernel:
    plan: Plan

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        row = self.plan.row
        evaluate = Evaluator(tiles, {row: blocks[0]})
        return [
            evaluate.counted_once(evaluate(x), x.axes, (row,) if row in x.axes else ())
            for x in self.plan.results
        ]


@dataclasses.dataclass(frozen=True)
class _Grid:
    plan: Plan
    devices: int

    def __call__(self, platform: str | None) -> list[Cut]:
        plan, length = self.plan, self.plan.row.size
        is_accelerator = platform not in (None, "cpu")
        budget = _ON_CPU if platform else _EXPORTED
        if is_accelerator:
            budget = _FRUGAL if plan.is_frugal else _ELSEWHERE
        dots = [x.dot for x in plan.matmuls if plan.is_large(x)]
        width = sum(dot.multiply.itemsize if dot.multiply and is_accelerator else 4 for dot in dots)
        # XLA does not compute these twice, so it stores all but the softmax's own.
        costly = sum(x.name in TRANSCENDENTAL and plan.is_large(x) for x in plan.terms)
        width += 2 * max(costly - 1, 0) * is_accelerator
        rows = _ROWS_ELSEWHERE if is_accelerator else _ROWS_ON_CPU
        columns = max(estimated_size(a for a in x.axes if a in plan.columns) for x in plan.terms)
        elements = max(budget // max(width, 2), min(rows * columns, _largest_operand(plan)))
        return [Cut.of(length, length * elements * self.devices // plan.largest)]


def _unblocked(plan: Plan) -> Plan:
    def replace(_: Term, x: Term) -> Term:
        if not isinstance(x, Matmul) or x.dot.multiply is None:
            return x
        return x.but(dot=x.dot._replace(multiply=x.dot.multiply.unblocked()))

    return plan.rewritten(replace)


def _largest_operand(plan: Plan) -> int:
    return max((estimated_size(x.axes) for x in plan.operands if plan.row not in x.axes), default=0)
