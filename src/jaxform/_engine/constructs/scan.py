"""`lax.scan`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import mapped_aval

from jaxform._compat import constructs, jaxprs, values

from ..model import forms, slicing
from ..model.box import Box, Operand, is_leafwise
from ..model.construct import Builtin
from ..model.forms import Form
from ..model.program import Body, Op
from ..run import joins, tracing
from ..run.dispatch import conform
from ..run.tracing import Runner, select


class _SliceOfBox(Box):
    """One step's slice of a box that has its own `slice`. Only `index` varies with the step."""

    index: jax.Array
    whole: Any


def _rows(body: Body, args: Sequence[Operand]) -> list[Operand]:
    def resolve(x: Operand, type_: ShapedArray) -> Any:
        if not isinstance(x, _SliceOfBox):
            return x
        return conform([x.whole.slice(x.index)], [type_], f"{type(x.whole).__name__}.slice")[0]

    return [resolve(x, v.aval) for x, v in zip(args, body.inputs, strict=True)]


def _run_on_rows(body: Body, *args: Operand) -> list[Operand]:
    return body(*_rows(body, args))


def _sliceable(op: Op, x: Operand) -> tuple[Operand, Sequence[bool]]:
    """One of the `xs`, and which of its leaves are sliced for each step."""
    if isinstance(x, Box) and type(x).slice is not Box.slice:
        row = _SliceOfBox(jax.lax.iota(int, op.params["length"]), x)
        return row, [i == 0 for i in range(Form.of(row).size)]
    return (isinstance(x, Box) and slicing.by_rows(x)) or (op.unbox(x)[0], [True])


def _step_form(x: Operand, sliced: Sequence[bool], type_: ShapedArray, length: int) -> Form:
    """The form that the body sees."""
    if not isinstance(x, Box):
        return Form.plain(type_)
    form = Form.of(x)
    pairs = zip(form.types, sliced, strict=True)
    return Form(form.tree, tuple(mapped_aval(length, 0, t) if s else t for t, s in pairs))


def _stacked(op: Op, y: Operand, step: Form, type_: ShapedArray) -> Any:
    if not isinstance(y, Box):
        return y
    if (stacked := y.stack()) is not None:
        return conform([stacked], [type_], f"{type(y).__name__}.stack")[0]
    if is_leafwise(step.zeros()) or slicing.is_stack(y):
        return y
    return jax.vmap(lambda y: op.unbox(y)[0], axis_size=op.params["length"])(y)


class Scan(Builtin):
    kind = "loop"
    params = ("jaxpr", "length", *constructs.SCAN_LAYOUT_PARAMS)

    def bodies(self, op: Op) -> Sequence[Body]:
        num_consts, num_carry = constructs.scan_layout(op.params)
        parts = jaxprs.parts(op.params["jaxpr"])
        outputs = range(len(parts.outputs))
        body = Body(
            op,
            op.params["jaxpr"],
            operands=range(len(parts.inputs)),
            results=outputs,
            carries=[num_consts + i if i < num_carry else None for i in outputs],
            trips=op.params["length"],
        )
        return [body]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        return self._apply(op, args, _run_on_rows, [])

    def stepwise(
        self, op: Op, step: Callable[..., Any], xs: Any, args: Sequence[Any]
    ) -> tuple[list[Any], Any]:
        extra, xs_structure = jax.tree.flatten(xs)
        for x in extra:
            if jnp.shape(x)[:1] != (op.params["length"],):
                raise ValueError(
                    f"The scan has {op.params['length']} steps, but a leaf of xs is {jnp.shape(x)}."
                )
        collected: list[Any] = []

        def run(body: Body, *inputs: Operand) -> list[Any]:
            count = len(body.inputs)
            outputs, y = step(
                body, xs_structure.unflatten(inputs[count:]), *_rows(body, inputs[:count])
            )
            leaves, structure = jax.tree.flatten(y)
            collected.append(structure)
            return [*outputs, *leaves]

        results, count = self._apply(op, args, run, extra), len(op.outputs)
        return results[:count], collected[-1].unflatten(results[count:])

    def _apply(
        self, op: Op, args: Sequence[Operand], run: Runner, extra: list[Any]
    ) -> list[Operand]:
        """`run` also takes a row of each `extra` array, and may return more outputs to stack."""
        (body,), length = op.bodies, op.params["length"]
        start, count = constructs.scan_layout(op.params)
        stop = start + count
        types = [v.aval for v in body.inputs]
        types += [mapped_aval(length, 0, values.type_of(x)) for x in extra]
        rows = [_sliceable(op, x) for x in (*args[stop:], *extra)]
        consts, xs = args[:start], [x for x, _ in rows]
        const_forms = forms.forms_of(consts, types[:start])
        steps = [_step_form(*x, t, length) for x, t in zip(rows, types[stop:], strict=True)]

        def record(carry: tuple[Form, ...], targets: Any) -> tracing.Record:
            runner = joins.conforming(run, "carry", *targets) if targets else run
            inputs = (*const_forms, *carry, *steps)
            return tracing.record(body, inputs, runner, targets, remember=run is _run_on_rows)

        carry, traced = joins.settle(op, args[start:stop], types[start:stop], record)

        # Each input of the traced body is a constant (0), part of the carry (1) or sliced (2).
        ambient, _ = op._frame.ambient()
        carried = [False] * (len(ambient) - len(traced.writes)) + list(traced.writes)
        leaves = [*traced.consts, *ambient, *jax.tree.leaves([*consts, *carry, *xs])]
        kinds = [
            *[0] * len(traced.consts),
            *(
                1 if c else 0 if read else None
                for c, read in zip(carried, traced.reads, strict=True)
            ),
            *[0] * forms.size(const_forms),
            *[1] * len(jax.tree.leaves(carry)),
            *(2 * is_sliced for _, sliced in rows for is_sliced in sliced),
        ]
        groups = [select(range(len(kinds)), [k == kind for k in kinds]) for kind in range(3)]
        order = [i for group in groups for i in group]
        outputs = traced.outputs(traced.writes)
        fixed, kept, scanned = map(len, groups)
        flat = op.bind(
            *(leaves[i] for i in order),
            jaxpr=jaxprs.same_class(body.jaxpr, jaxprs.rewire(traced.jaxpr, order, outputs)),
            **constructs.scan_layout_params(fixed, kept, scanned, len(outputs) - kept),
        )
        results = traced.unpack(op._frame, traced.writes, flat)
        ys = zip(results[count:], traced.results[count:], op.out_types[count:], strict=False)
        return [*results[:count], *(_stacked(op, *y) for y in ys), *results[len(op.outputs) :]]
