"""Taking boxes through a custom derivative, for a transform that has claimed every primitive.

The boxes enter the function. The custom rule knows only arrays, so it gives the derivative of the
array that each result stands for. Any other leaf of a result has the function's own derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxform._compat import jaxprs, values

from ..model.box import Box, Operand, materialize, value_leaf
from ..model.cache import Store
from ..model.errors import UnsupportedError
from ..model.forms import Form
from ..model.program import Op
from ..run.tracing import Traced

OnArrays = Callable[[Op, Sequence[Array]], Sequence[Array]]


def apply(op: Op, args: Sequence[Operand], on_arrays: OnArrays) -> Sequence[Operand]:
    """`on_arrays(op, arrays)` applies the operation with its rules."""
    traced = op.bodies[0].trace(*args)
    assert isinstance(traced, Traced)
    results = traced.result_forms
    if not any(isinstance(x, Box) for x in args) and all(form.is_plain for form in results):
        return on_arrays(op, op.unbox(*args))
    (leaves, tree), (ambient, state) = jax.tree.flatten(list(args)), op._frame.ambient()
    jaxpr, count, name, source = traced.jaxpr, len(traced.operands), op.name, op.source
    blank = op._but(frame=op._frame.with_ambient([None] * len(ambient), state).but(memo=None))  # type: ignore[list-item]

    def function(*xs: Array) -> list[Array]:
        return jaxprs.evaluate(jaxpr, *xs[:count])

    def with_rule(ambient: Sequence[Array], leaves: Sequence[Array]) -> Sequence[Array]:
        frame = blank._frame.with_ambient(ambient, state).but(memo=Store(None), observed=set())
        resumed = blank._but(frame=frame)
        resumed._claimed = True  # Boxes that the function makes are now to be materialised.
        return on_arrays(resumed, [*map(materialize, tree.unflatten(leaves))])

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outputs = call(*primals)
        ruled = _ruled(results, len(outputs))
        if ruled is None or blank.has_side_effects:
            raise UnsupportedError(
                f"Boxes pass through {name}, at {source}, so it cannot also be differentiated: "
                + ("that would repeat its side effects." if ruled is not None else _NO_LEAF)
                + f" Write a rule for {blank.primitive.name}, or for named({name!r})."
            )
        others = [i for i, x in enumerate(outputs) if i not in ruled and _is_inexact(x)]
        changes = dict.fromkeys(range(len(outputs)))
        by_rule = lambda *xs: with_rule(xs[count:], xs[count - len(leaves) : count])
        changes.update(zip(ruled, _tangents(by_rule, primals, tangents), strict=True))
        if others:
            plain = lambda *xs: [y for i, y in enumerate(function(*xs)) if i in others]
            changes.update(zip(others, _tangents(plain, primals, tangents), strict=True))
        zero = lambda i: zero_from_primal(outputs[i], symbolic_zeros=True)
        return outputs, [zero(i) if t is None else t for i, t in changes.items()]

    call = jax.custom_jvp(function)
    call.defjvp(jvp, symbolic_zeros=True)
    return traced.results(call(*traced.operands, *ambient))


_NO_LEAF = "its rule gives the derivative of an array, which is no single leaf of the result's box."


def _ruled(results: Sequence[Form], total: int) -> list[int] | None:
    """The index of the output that holds each result's array. The new state comes before them."""
    start, indices = total - sum(form.size for form in results), []
    for form in results:
        if (leaf := 0 if form.is_plain else value_leaf(form)) is None:
            return None
        indices.append(start + leaf)
        start += form.size
    return indices


def _tangents(
    fn: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Sequence[Array]
) -> Sequence[Array]:
    varied = {
        i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and _is_inexact(t)
    }
    of_some = lambda some: list(fn(*(some.get(i, x) for i, x in enumerate(primals))))
    return jax.jvp(of_some, ({i: primals[i] for i in varied},), (varied,))[1]


def _is_inexact(x: Array) -> bool:
    return jnp.issubdtype(values.type_of(x).dtype, jnp.inexact)
