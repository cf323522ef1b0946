"""Running a region on blocks of rows, with the columns whole. This suits any function of a row.

For a mean cross-entropy, the rows are the tokens and the columns are the classes:

    for each block i of the tokens:
        logits = hidden[i] @ weights
        loss += (logsumexp(logits) - logits[labels[i]]).sum() / count

The derivative is taken in one of three ways:

1. If it is that of one scalar, as here, each block makes its share of the gradient while it has its
   logits. The backward pass only multiplies that gradient by the scalar's cotangent.
2. If the large arrays are small after all, they are made whole and kept, as JAX would keep them.
3. Otherwise the backward pass is a second sweep, which computes each block's logits again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence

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
from .blocks import Blocks, dims
from .sweeps import Some, Sweep, jvp_of
from .tile_functions import WithGradient

# With no more elements than this, an array is kept for the backward pass and not computed again.
_SMALL = 2**24
# A gradient that is made in the forward pass is held until the backward pass. That saves too little
# memory if it has more than this many times the elements of the largest array.
_LARGEST_EARLY_GRADIENT = 2
# The bytes of the large arrays' tiles. A CPU wants them in its cache, and an accelerator wants few,
# large matmuls. An exported program may run on either.
_BYTES_ON_CPU, _BYTES_ON_ACCELERATOR, _BYTES_IF_FRUGAL, _BYTES_IF_EXPORTED = (
    2**24,
    2**29,
    2**27,
    2**26,
)
# Each block reads the weights and adds to their gradient. With this many rows, that costs little
# beside the matmuls.
_ROWS_ON_CPU, _ROWS_ON_ACCELERATOR = 128, 2048
_FLOAT32_BYTES, _HALF_BYTES = 4, 2
# XLA writes out a few steps of a formula's gradient, in float32.
_BYTES_OF_A_PAIR = 16


class TiledRows(Fused):
    """A plan, run on blocks of its rows.

    Attributes:
        devices: How many devices share the large arrays. The limits on sizes are for each device.
    """

    plan: Plan
    devices: int = 1

    @classmethod
    def of(cls, plan: Plan, args: Sequence[Array]) -> TiledRows:
        return cls(plan, device_count(args))

    def formula(self, *args: Array) -> Sequence[Array]:
        return self._sweep(*args)

    def jvp(self, primals: Some, tangents: Some) -> tuple[Sequence[Array], Some]:
        plan = self.plan
        varied = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
        sources = [plan.operands[i] for i in varied]
        differentiated = graphs.dependents(plan.results, sources, smooth=True)
        wanted = [i for i, x in enumerate(plan.results) if x in differentiated]
        is_one_scalar = len(wanted) == 1 and not plan.results[wanted[0]].axes
        if (
            is_one_scalar
            and self._may_scale_later(primals, differentiated)
            and self._early_gradient_pays(sources)
        ):
            results, wanted_tangents = self._with_gradient(primals, tangents, varied, wanted[0])
        elif self._is_small:
            return jvp_of(_unblocked(one_pass.rewritten(plan)).whole, primals, tangents)
        else:
            results = self(*primals)
            wanted_tangents = self._sweep.tangents(primals, tangents, wanted)
        by_index = dict(zip(wanted, wanted_tangents, strict=True))
        return results, [by_index.get(i) for i in range(len(results))]

    @property
    def _is_small(self) -> bool:
        """Whether holding the large arrays costs little, by itself or beside the weights."""
        if self.plan.is_of_pairs:
            return False
        return self.plan.largest // self.devices <= max(_SMALL, _weights_size(self.plan))

    def _may_scale_later(self, primals: Some, differentiated: Collection[Term]) -> bool:
        """Whether the gradient for a cotangent of 1, times the true cotangent, is the gradient."""
        # A loss scale arrives only with the cotangent, too late to keep float16 from underflowing.
        has_float16 = any(x is not None and x.dtype == jnp.float16 for x in primals)
        is_real = all(x.is_float for x in differentiated)
        return is_real and not has_float16 and not self.plan.has_nonlinear_derivative

    def _early_gradient_pays(self, operands: Sequence[Term]) -> bool:
        if self.devices > 1:
            # Devices would exchange that gradient in float32, which small logits do not repay.
            return not self._is_small
        gradient_size = sum(estimated_size(x.axes) for x in operands)
        return gradient_size <= _LARGEST_EARLY_GRADIENT * self.plan.largest

    def _with_gradient(
        self, primals: Some, tangents: Some, varied: tuple[int, ...], scalar: int
    ) -> tuple[list[Array], list[Array]]:
        """The results, and the tangent of the one at index `scalar`, from a single sweep."""
        sweep = self._sweep
        unsummed = tuple(i for i in varied if None not in sweep.operands[i])
        sweep = dataclasses.replace(
            sweep,
            function=WithGradient(sweep.function, varied, unsummed, scalar),
            results=(*sweep.results, *(sweep.operands[i] for i in varied)),
        )
        outputs = sweep(*primals)
        count = len(self.plan.results)
        results, grads = outputs[:count], outputs[count:]

        # The tangent is the inner product of the gradient and the operands' tangents. So its
        # transpose, which is the backward pass, only scales the gradient.
        dtype = results[scalar].dtype
        wide = jnp.promote_types(dtype, jnp.float32)
        pairs = zip(grads, (x for x in tangents if x is not None), strict=True)
        products = (jnp.sum(grad.astype(wide) * tangent.astype(wide)) for grad, tangent in pairs)
        return results, [functools.reduce(jnp.add, products).astype(dtype)]

    @property
    def _sweep(self) -> Sweep:
        plan = self.plan
        return Sweep(
            function=_ResultsOfRows(one_pass.rewritten(plan)),
            cutter=_RowCutter(plan, self.devices),
            operands=tuple(dims(x.axes, (plan.row,)) for x in plan.operands),
            results=tuple(dims(x.axes, (plan.row,)) for x in plan.results),
        )


@dataclasses.dataclass(frozen=True)
class _ResultsOfRows:
    """The tiles of a plan's results for one block of rows."""

    plan: Plan

    def __call__(self, blocks: Blocks, *tiles: Array) -> list[Array]:
        row = self.plan.row
        evaluate = Evaluator(tiles, {row: blocks[0]})
        results = []
        for x in self.plan.results:
            tile = evaluate(x)
            if row in x.axes:  # A sum over the rows has left the repeated ones out already.
                tile = evaluate.counted_once(tile, x.axes, (row,))
            results.append(tile)
        return results


@dataclasses.dataclass(frozen=True)
class _RowCutter:
    """Chooses how many rows a block has."""

    plan: Plan
    devices: int

    def __call__(self, platform: str | None) -> list[Cut]:
        plan = self.plan
        is_accelerator = platform not in (None, "cpu")
        within_budget = self._budget(platform) // self._bytes_per_element(is_accelerator)

        # A tile may exceed the budget to have enough rows, until it is as large as the weights.
        enough_rows = _ROWS_ON_ACCELERATOR if is_accelerator else _ROWS_ON_CPU
        columns = max(estimated_size(a for a in x.axes if a in plan.columns) for x in plan.terms)
        efficient = min(enough_rows * columns, _weights_size(plan))

        elements = max(within_budget, efficient) * self.devices
        length = plan.row.size
        return [Cut.of(length, length * elements // plan.largest)]

    def _budget(self, platform: str | None) -> int:
        if platform is None:
            return _BYTES_IF_EXPORTED
        if platform == "cpu":
            return _BYTES_ON_CPU
        if self.plan.is_of_pairs:
            return _BYTES_ON_ACCELERATOR // 2
        return _BYTES_IF_FRUGAL if self.plan.is_frugal else _BYTES_ON_ACCELERATOR

    def _bytes_per_element(self, is_accelerator: bool) -> int:
        """The memory that a block takes for each element of a large array's tile."""
        if self.plan.is_of_pairs:
            return _BYTES_OF_A_PAIR
        large = [x for x in self.plan.terms if self.plan.is_large(x)]
        total = 0
        for dot in (x.dot for x in large if isinstance(x, Matmul)):
            total += dot.multiply.itemsize if dot.multiply and is_accelerator else _FLOAT32_BYTES
        # XLA does not compute these twice, so it stores all but the softmax's own.
        costly = sum(x.name in TRANSCENDENTAL for x in large)
        if is_accelerator and costly > 1:
            total += _HALF_BYTES * (costly - 1)
        return max(total, _HALF_BYTES)


def _unblocked(plan: Plan) -> Plan:
    """The plan with the matmuls that suit whole arrays, where no gradient adds up over blocks."""

    def replace(_: Term, x: Term) -> Term:
        if not isinstance(x, Matmul) or x.dot.multiply is None:
            return x
        return x.but(dot=x.dot._replace(multiply=x.dot.multiply.unblocked()))

    return plan.rewritten(replace)


def _weights_size(plan: Plan) -> int:
    """The elements in the largest operand that every block reads whole."""
    return max((estimated_size(x.axes) for x in plan.operands if plan.row not in x.axes), default=0)
