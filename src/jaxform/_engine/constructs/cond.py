"""`lax.cond` and `lax.switch`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxform._compat import jaxprs, values

from ..model import forms
from ..model.box import Operand
from ..model.construct import Builtin
from ..model.forms import Form
from ..model.program import Body, Op
from ..model.state import unify_states
from ..run import joins, tracing
from ..run.tracing import Record, select

_IN_BRANCHES = "after one branch and {} after another"


def _agreeing(op: Op, inputs: tuple[Form, ...]) -> list[Record]:
    """Trace every branch, so that all give the state and each result the same form."""
    records = [tracing.record(body, inputs) for body in op.bodies]
    state = functools.reduce(
        functools.partial(unify_states, where=_IN_BRANCHES), (r.state for r in records)
    )
    targets = tuple(
        joins.join_forms(op, branch_forms, type_)
        for type_, *branch_forms in zip(op.out_types, *(r.results for r in records), strict=True)
    )
    conform = joins.conforming(None, "result", state, targets)
    return [
        record
        if record.state == state and all(map(joins.fits, record.results, targets))
        else tracing.record(body, inputs, conform, (state, targets))
        for body, record in zip(op.bodies, records, strict=True)
    ]


class Cond(Builtin):
    kind = "branch"
    params = ("branches",)

    def bodies(self, op: Op) -> Sequence[Body]:
        operands, results = range(1, len(op.inputs)), range(len(op.outputs))
        return [
            Body(op, branch, "branch", operands=operands, results=results)
            for branch in op.params["branches"]
        ]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        (index,), leaves = op._materialized(args[0]), jax.tree.leaves(list(args[1:]))
        records = _agreeing(op, forms.forms_of(args[1:], [v.aval for v in op.bodies[0].inputs]))
        ambient, before = op._frame.ambient()
        writes = [any(flags) for flags in zip(*(r.writes for r in records), strict=True)]
        reads = [any(flags) for flags in zip(*(r.reads for r in records), strict=True)]
        if before.tree == records[0].state.tree:  # Other branches pass on what one writes.
            first = len(reads) - len(writes)
            reads[first:] = [r or w for r, w in zip(reads[first:], writes, strict=True)]

        def branch(position: int, record: Record) -> Any:
            """Every branch takes the constants of all."""
            inputs = [
                i if other == position else values.type_of(const)
                for other, r in enumerate(records)
                for i, const in enumerate(r.consts)
            ]
            inputs += record.ambient_inputs(reads)
            inputs += range(record.first_argument, record.first_argument + len(leaves))
            jaxpr = jaxprs.rewire(record.jaxpr, inputs, record.outputs(writes))
            return jaxprs.same_class(op.params["branches"][position], jaxpr)

        flat = op.bind(
            index,
            *(const for record in records for const in record.consts),
            *select(ambient, reads),
            *leaves,
            branches=tuple(branch(*pair) for pair in enumerate(records)),
        )
        return records[0].unpack(op._frame, writes, flat)
