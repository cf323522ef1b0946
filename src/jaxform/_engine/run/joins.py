"""Bringing values to one form, where the paths through a loop or a branch meet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxform._compat import jaxprs, values

from ..model import forms
from ..model.box import Box, Operand, type_of
from ..model.errors import UnsupportedError
from ..model.forms import Form
from ..model.program import Body, Op
from ..model.state import unify_states
from .tracing import Record, Runner

_IN_LOOP = "before an iteration and {} after it"


def _can_join(form: Form) -> bool:
    return not form.is_plain and form.tree.node_data()[0].join is not Box.join


def _join(first: Any, second: Any) -> tuple[Any, Any] | None:
    first, second = (x if isinstance(x, Box) else values.as_array(x) for x in (first, second))
    if isinstance(first, Box) and (joined := first.join(second)) is not None:
        return joined
    if isinstance(second, Box) and (joined := second.join(first)) is not None:
        return joined[::-1]
    return None


def widen(op: Op, value: Any, other: Form, type_: values.Type, *, first: bool) -> Any:
    """Join a value with one of which only the form is known. `type_` is their array's type.

    `first` says which of the two `value` is, so that both sides of a join ask in one order.
    """
    form = Form.of(value)
    if form.unify(other) is None and (_can_join(form) or _can_join(other)):
        pair = (value, other.zeros())
        if (joined := _join(*(pair if first else pair[::-1]))) is not None:
            value, partner = joined if first else joined[::-1]
            form, other = Form.of(value), Form.of(partner)
            if form.unify(other) is None:
                raise TypeError(
                    f"Box.join must return two values of one form, not {form} and {other}."
                )
    unified = form.unify(other)
    if unified is None or unified.is_plain:
        return values.coerce(op.unbox(value)[0], type_)
    return unified.coerce(value)


def join_forms(op: Op, candidates: Sequence[Form], type_: values.Type) -> Form:
    """The form that the results of all branches can take."""
    joined, *boxes = sorted(candidates, key=lambda form: not form.is_plain)
    if all(form.is_plain for form in candidates):
        return Form.plain(type_)
    for form in boxes:
        if form != joined and not form.is_plain:
            joined = _join_pair(op, joined, form, type_)
            if joined.is_plain:
                break
    return joined


def _join_pair(op: Op, first: Form, second: Form, type_: values.Type) -> Form:
    joined: list[Form] = []

    def probe(*leaves: Array) -> list[Any]:
        joined.append(Form.of(widen(op, first.take(iter(leaves)), second, type_, first=True)))
        return []

    jaxprs.trace(probe, first.types, jaxprs.describe_function("join"))
    return joined[0]


def conforming(run: Runner | None, what: str, state: Form, targets: Sequence[Form]) -> Runner:
    """Extend a runner so that the state and the leading results end in the given forms."""

    def conform(body: Body, *args: Operand) -> list[Any]:
        results = list(run(body, *args) if run else body(*args))
        op = body._holder._but(frame=body._frame)
        for i, target in enumerate(targets):
            if Form.of(results[i]) != target:
                type_ = target.types[0] if target.is_plain else type_of(results[i])
                results[i] = widen(op, results[i], target, type_, first=False)
                if target.is_plain:  # Another path was materialised, whatever this one joins to.
                    results[i] = values.coerce(op.unbox(results[i])[0], type_)
            if (form := Form.of(results[i])).unify(target) is None:
                raise UnsupportedError(
                    f"Joining {what} {i} gave {target} on one path and {form} on another. "
                    "Box.join must give one form, whichever of two values it is called on."
                )
        cell = body._frame.state
        cell.load(state, map(values.coerce, cell.flatten()[0], state.types))
        return results

    return conform


def settle(
    op: Op,
    carry: Sequence[Operand],
    types: Sequence[values.Type],
    record: Callable[[tuple[Form, ...], Any], Record],
) -> tuple[list[Any], Record]:
    """Widen a loop's initial carry and state until one iteration gives them the same forms.

    `record(carry_forms, targets)` traces an iteration; `targets` is None, or the arguments
    `state` and `targets` of `conforming`. Returns the carry and the final trace.
    """
    cell, carry = op._frame.state, list(carry)
    materialised: set[int] = set()  # These stay arrays, or they would grow all over again.
    # A change can take one iteration to pass from each part of the carry to the next.
    for _ in range(8 + 2 * (len(carry) + cell.flatten()[1].size)):
        leaves, state = cell.flatten()
        before = forms.forms_of(carry, types)
        traced = record(before, None)
        after = traced.results[: len(carry)]
        joined_state = unify_states(state, traced.state, _IN_LOOP)
        cell.load(joined_state, map(values.coerce, leaves, joined_state.types))
        for i, (old, new) in enumerate(zip(before, after, strict=True)):
            if old != new and i not in materialised:
                carry[i] = widen(op, carry[i], new, types[i], first=True)
                if not isinstance(carry[i], Box):
                    materialised.add(i)
        joined = forms.forms_of(carry, types)
        if joined == before and joined_state == state:
            exact = traced.state == state and all(map(fits, after, before))
            return carry, traced if exact else record(before, (state, before))
    index = next((i for i, form in enumerate(before) if form != joined[i]), 0)
    raise UnsupportedError(
        f"Carry {index} of the loop never settles on one form: the last iteration tried took it "
        f"from {before[index]} to {joined[index]}. Make Box.join stop growing, for instance by "
        "returning None past some size, so that the carry is materialised."
    )


def fits(form: Form, target: Form) -> bool:
    """Arrays have the types that the loop declared, which JAX has already found to agree."""
    return form == target or (form.is_plain and target.is_plain)
