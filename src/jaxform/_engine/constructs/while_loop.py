"""`lax.while_loop`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._compat import jaxprs, values

from ..model import forms
from ..model.box import Box, Operand, is_leafwise
from ..model.construct import Builtin
from ..model.forms import Form
from ..model.program import Body, Op
from ..run import joins, tracing
from ..run.tracing import Record, Runner, select


class While(Builtin):
    kind = "loop"
    params = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")

    def bodies(self, op: Op) -> Sequence[Body]:
        first, count = op.params["cond_nconsts"], op.params["body_nconsts"]
        total = len(op.inputs)
        carry = range(first + count, total)
        return [
            Body(op, op.params["cond_jaxpr"], "test", operands=[*range(first), *carry], trips=None),
            Body(
                op,
                op.params["body_jaxpr"],
                operands=range(first, total),
                results=range(len(carry)),
                carries=range(count, total - first),
                trips=None,
            ),
        ]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        test, body = op.bodies
        first, count = op.params["cond_nconsts"], op.params["body_nconsts"]
        test_consts, consts = args[:first], args[first : first + count]
        carry = list(args[first + count :])
        types = [v.aval for v in body.inputs]
        # Under `vmap` the test has a value for each lane, and JAX selects the lanes of each
        # carry by it. The leaves of the state, and of some boxes, have no lanes.
        batched = bool(test.outputs[0].aval.shape)
        if batched:
            carry = _with_lanes(op, carry)
        run = _run_with_lanes if batched else None
        carry, step = _settle(op, body, consts, carry, types, run, "batched" if batched else None)
        test_forms = forms.forms_of([*test_consts, *carry], [v.aval for v in test.inputs])
        check = tracing.record(test, test_forms, tracing.run_unboxed, "unboxed")
        changes = any(check.writes) or check.state != step.state
        if changes or (batched and any(step.writes)):
            return _test_in_body(op, test_consts, consts, carry)
        return _bind(op, check, test_consts, step, consts, carry)


def _with_lanes(op: Op, items: Sequence[Operand]) -> list[Operand]:
    return [x if isinstance(x, Box) and is_leafwise(x) else op.unbox(x)[0] for x in items]


def _run_with_lanes(body: Body, *args: Operand) -> list[Operand]:
    return _with_lanes(body._holder._but(frame=body._frame), body(*args))


def _select_lanes(op: Op, going: jax.Array, new: Any, old: Any, type_: Any) -> Any:
    def select_leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.select(lax.broadcast_in_dim(going, x.shape, range(going.ndim)), x, y)

    pair = (
        joins.widen(op, new, Form.of(old), type_, first=False),
        joins.widen(op, old, Form.of(new), type_, first=True),
    )
    return jax.tree.map(select_leaf, *_with_lanes(op, pair))


def _settle(
    op: Op,
    body: Body,
    consts: Sequence[Any],
    carry: Sequence[Any],
    types: Sequence[Any],
    run: Runner | None,
    tag: Any,
) -> tuple[list[Any], Record]:
    const_forms = forms.forms_of(consts, types[: len(consts)])

    def record(carry: tuple[Form, ...], targets: Any) -> Record:
        runner = joins.conforming(run, "carry", *targets) if targets else run
        return tracing.record(body, (*const_forms, *carry), runner, (tag, targets))

    return joins.settle(op, carry, types[len(consts) :], record)


def _bind(
    op: Op,
    check: Record,
    test_consts: Sequence[Any],
    step: Record,
    consts: Sequence[Any],
    carry: Sequence[Any],
) -> list[Operand]:
    """Apply the loop, with the leaves of the state that `step` writes in front of its carry."""
    ambient, _ = op._frame.ambient()
    carried = [False] * (len(ambient) - len(step.writes)) + list(step.writes)
    carry_leaves = jax.tree.leaves(list(carry))

    def arrange(
        record: Record, consts: Sequence[Array], outputs: list[int]
    ) -> tuple[Any, list[Any]]:
        read = [r and not c for r, c in zip(record.reads, carried, strict=True)]
        leaves = jax.tree.leaves(list(consts))
        start = record.first_argument + len(leaves)
        inputs = [
            *range(len(record.consts)),
            *record.ambient_inputs(read),
            *range(record.first_argument, start),
            *record.ambient_inputs(carried),
            *range(start, start + len(carry_leaves)),
        ]
        jaxpr = jaxprs.rewire(record.jaxpr, inputs, outputs)
        operands = [*record.consts, *select(ambient, read), *leaves]
        return jaxprs.same_class(op.params["body_jaxpr"], jaxpr), operands

    test_jaxpr, test_operands = arrange(check, test_consts, check.outputs(check.writes))
    body_jaxpr, body_operands = arrange(step, consts, step.outputs(step.writes))
    flat = op.bind(
        *test_operands,
        *body_operands,
        *select(ambient, carried),
        *carry_leaves,
        cond_jaxpr=test_jaxpr,
        body_jaxpr=body_jaxpr,
        cond_nconsts=len(test_operands),
        body_nconsts=len(body_operands),
    )
    return step.unpack(op._frame, step.writes, flat)


def _test_in_body(
    op: Op, test_consts: Sequence[Any], consts: Sequence[Any], carry: Sequence[Any]
) -> list[Any]:
    """Run the test before the loop and at the end of the body, and carry its answer."""
    test, body = op.bodies
    first, count = len(test_consts), len(test_consts) + len(consts)

    def iterate(body: Body, *args: Any) -> list[Any]:
        going, *old = args[count:]
        if going.ndim:
            holder = body._holder._but(frame=body._frame)
            triples = zip(
                _run_with_lanes(body, *args[first:count], *old), old, op.out_types, strict=True
            )
            new = [_select_lanes(holder, going, *triple) for triple in triples]
        else:
            new = body(*args[first:count], *old)
        return [*tracing.run_unboxed(test._under(body._frame), *args[:first], *new), *new]

    (going,) = tracing.run_unboxed(test, *test_consts, *carry)
    types = [v.aval for v in body.inputs]
    types[len(consts) : len(consts)] = [values.type_of(going)]
    types[:0] = [v.aval for v in test.inputs[:first]]
    all_consts = [*test_consts, *consts]
    carry, step = _settle(op, body, all_consts, [going, *carry], types, iterate, test.jaxpr)
    check = tracing.record(
        test,
        forms.forms_of(carry, types[count:]),
        lambda _, going, *carry: [jnp.any(going)],
        "carried",
    )
    return _bind(op, check, (), step, all_consts, carry)[1:]
