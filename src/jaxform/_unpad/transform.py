"""`unpad`: the transform that runs a function's layers on their live rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxform import Body, Transform, UnsupportedError, stage
from jaxform._common import promotion, trees
from jaxform.graph import Value

from .groups import Analysis, Group, Reading, row_lengths
from .packing import Packing, Rows
from .running import SiteRun, UnpadPlan
from .sizes import LiveRows, Size

P = ParamSpec("P")
R = TypeVar("R")


def unpad(fn: Callable[P, R], rows: LiveRows) -> Callable[P, R]:
    """The same function, with each layer computed only on the rows that a result depends on.

    Its value and gradients do not change, and neither do dropout's bits. The result is an ordinary
    function with static shapes: apply `fuse` or `autocast` to it, and then `jax.grad`.

    Args:
        fn: The function that `rows` was counted for.
        rows: The sizes to compile for, from `live_rows`. They suit any batch of the same shapes
            that has no more live rows.

    Raises:
        ValueError: When it is called outside `jit`, if the batch has more live rows than that.
            Under `jit`, its float results and their gradients are NaN, and its signed integers
            have their dtype's least value.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> loss = lambda w, x, mask: jnp.where(mask, (x @ w).sum(1), 0).sum()
        >>> args = jnp.ones((4, 4)), jnp.ones((100, 4)), jnp.arange(100) < 30
        >>> float(jf.unpad(loss, jf.live_rows(loss, *args))(*args))
        480.0
    """
    if not isinstance(rows, LiveRows):
        raise TypeError(f"unpad takes the result of live_rows as its rows, not {rows!r}.")
    is_full = all(size.computed == size.length for size in rows.sizes)
    return fn if is_full else _OnCountedRows(rows)(fn)


class Unpad(Transform):
    """A subclass says which arguments masks may come from, and how many rows to compute."""

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    def reading(self, args: Sequence[Array]) -> Reading:
        raise NotImplementedError

    def sizes(self, groups: Sequence[Group]) -> Sequence[Size]:
        raise NotImplementedError

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        reading, rooms = self.reading(args), list[_Room]()

        @promotion.standard()
        def unpadded(*args: Array) -> tuple[list[Array], list[Array]]:
            """The results, and the size that each group which is packed needs for this batch."""
            analysis = analysed(body, args, reading)
            starts, needed = dict[Value, Packing](), []
            pairs = zip(analysis.groups, self.sizes(analysis.groups), strict=True)
            for number, (group, size) in enumerate(pairs):
                if group.is_live is None or size.computed == size.length:
                    continue
                rows = Rows.of(group.is_live, size.computed // reading.runs, number)
                starts |= {x.value: Packing(rows, x.dims, row_lengths(x)) for x in group.uses}
                rooms.append(_Room(group.source, size.computed))
                needed.append(group.is_live.sum(1).max() * reading.runs)
            run = SiteRun(
                analysis.site, UnpadPlan(starts, analysis.narrowed, analysis.queries), args
            )
            return [jnp.asarray(run.whole(value)) for value in analysis.site.graph.outputs], needed

        # The analysis makes many masks that nothing reads, so its program is pruned before it runs.
        program = stage(unpadded, *args)
        results, needed = program.unflatten(program.pruned()(*args))
        fits = [*map(_Room.fits, rooms, needed)]
        if not any(isinstance(x, jax.core.Tracer) for x in fits):
            return results
        all_fit = functools.reduce(jnp.logical_and, fits)
        return [trees.spoilt_unless(all_fit, x) for x in results]


@promotion.standard()
def analysed(body: Body, args: Sequence[Array], reading: Reading) -> Analysis:
    """The analysis of a body that a transform has been given."""
    return Analysis(body.using(Transform()).pruned(), args, reading)


class _OnCountedRows(Unpad):
    rows: LiveRows

    def reading(self, args: Sequence[Array]) -> Reading:
        return self.rows._reading

    def sizes(self, groups: Sequence[Group]) -> Sequence[Size]:
        lengths, counted = [x.length for x in groups], [x.length for x in self.rows.sizes]
        if lengths != counted:
            raise ValueError(
                f"These rows were counted for layers on {counted} rows, but this call has layers "
                f"on {lengths}. Call live_rows with this function, and arguments of the same "
                "shapes."
            )
        return self.rows.sizes

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        guarded = list(args)
        for i in self.rows._reading.float_masks:
            guarded[i] = _guarded(body.paths[i] or "a mask", args[i])
        return super().evaluate(body, *guarded)


class _Room(NamedTuple):
    """How many rows the layers from some line are computed on."""

    source: str
    rows: int

    def fits(self, needed: Array) -> Array:
        if not isinstance(needed, jax.core.Tracer) and needed > self.rows:
            raise ValueError(
                f"The layers from {self.source} need {needed} rows for this batch, but unpad was "
                f"given room for {self.rows}. Call live_rows on this batch."
            )
        return needed <= self.rows


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(path: str, mask: Array) -> Array:
    """The identity. A weight of zero has a derivative, for which its row would be needed."""
    return mask


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _(path: str, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    if not isinstance(tangents[0], SymbolicZero):
        raise UnsupportedError(
            f"unpad skips the rows where {path} is zero, so it cannot differentiate by {path}. If "
            "that is a weight, give live_rows a jax.ShapeDtypeStruct in its place."
        )
    return primals[0], tangents[0]
