"""Carrying state, and the tracers in a transform's fields, through a custom derivative.

A custom rule says how the results depend on the operands, and nothing else. So the new state
always comes from the function itself, also when JAX runs the rule in its place, and derivatives
that involve ambient values are those of the function. Differentiating then changes no value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxform._compat import jaxprs, values

from ..frontend.transform import Transform
from ..model.errors import UnsupportedError
from ..model.forms import Form
from ..model.program import Op
from ..model.rules import any_primitive, rule
from ..run import tracing
from ..run.tracing import select


class _Silent(Transform):
    """Drops prints and other callbacks that return nothing."""

    @rule(any_primitive)
    def drop(self, op: Op, *args: Array) -> Any:
        is_message = op.effects and not op.out_types and all(map(values.is_array_type, op.in_types))
        return [] if is_message else op(*args)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(values.type_of(x).dtype, jnp.inexact)


class Primal:
    """The transformed function of a custom derivative. It keeps no tracers of ambient values.

    Attributes:
        passed: Which ambient values become leading operands.
    """

    def __init__(self, op: Op) -> None:
        (body,) = op.bodies
        inputs = tuple(Form.plain(v.aval) for v in body.inputs)
        self._record = record = tracing.record(body, inputs, tracing.run_unboxed, "unboxed")
        # The rules may read more than the function does, unless no extra operand can reach here.
        self.passed = [read or not op._frame.sealed for read in record.reads]
        first = record.first_argument
        self._jaxpr = jaxprs.rewire(
            record.jaxpr,
            [
                *range(len(record.consts)),
                *record.ambient_inputs(self.passed),
                *range(first, first + len(inputs)),
            ],
            record.outputs(record.writes),
        )
        self._written, self._name, self._site = sum(record.writes), op.name, body._frame.site

    def run(self, *args: Array) -> list[Any]:
        """The leaves of the state that the function writes, then its results."""
        return jaxprs.evaluate(self._jaxpr, *self._record.consts, *args)

    def new_state(self, *args: Array) -> list[Array]:
        return self._again(range(self._written))(*args) if self._written else []

    def _again(self, outputs: Sequence[int]) -> Callable[..., list[Array]]:
        """Some of the outputs of `run`, for use beside a rule that has had the side effects."""
        jaxpr, consts = self._jaxpr, list(self._record.consts)
        if jaxprs.has_side_effects(jaxpr):
            types = [v.aval for v in jaxprs.parts(jaxpr).inputs[len(consts) :]]
            with self._site.restored():
                jaxpr, consts = jaxprs.trace(_Silent()(self.run), types, jaxprs.debug_info(jaxpr))
        jaxpr, used = jaxprs.prune(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])
        if jaxprs.has_side_effects(jaxpr):
            raise UnsupportedError(
                f"Differentiating {self._name}, at {self._site.source}, under this transform would "
                "repeat its side effects, because its custom derivative does not account for the "
                "transform's state or fields. Move the effects out of the function."
            )
        return lambda *args: jaxprs.evaluate(jaxpr, *select([*consts, *args], used))

    def apply(self, op: Op, args: Sequence[Any], bind: Callable[..., list[Any]]) -> list[Any]:
        """Call `bind` on the ambient values and `args`, and update the state."""
        record, ambient = self._record, op._frame.ambient()[0]
        passed = select(ambient, self.passed)
        outputs = bind(*(jax.lax.stop_gradient(x) if _is_inexact(x) else x for x in passed), *args)
        if any(map(_is_inexact, [*select(ambient, record.reads), *outputs[: self._written]])):
            attach = jax.custom_jvp(lambda outputs, inputs: outputs)
            attach.defjvp(functools.partial(self._jvp, len(passed)), symbolic_zeros=True)
            outputs = attach(outputs, [*passed, *args])
        return record.unpack(op._frame, record.writes, outputs)

    def _jvp(self, count: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
        """Add the derivatives that the custom rule knows nothing of."""
        (outputs, inputs), (totals, d_inputs) = primals, tangents
        totals = list(totals)
        perturbed = [
            i for i, t in enumerate(d_inputs) if not isinstance(t, SymbolicZero) and _is_inexact(t)
        ]
        inexact = [i for i, x in enumerate(outputs) if _is_inexact(x)]
        for wanted, varied in (
            ([i for i in inexact if i < self._written], perturbed),
            ([i for i in inexact if i >= self._written], [i for i in perturbed if i < count]),
        ):
            if not wanted or not varied:
                continue
            again = self._again(wanted)

            def of_varied(changed: dict[int, Any], again: Any = again) -> list[Array]:
                return again(*(changed.get(i, x) for i, x in enumerate(inputs)))

            point, direction = ({i: xs[i] for i in varied} for xs in (inputs, d_inputs))
            for i, extra in zip(wanted, jax.jvp(of_varied, (point,), (direction,))[1], strict=True):
                totals[i] = extra if isinstance(totals[i], SymbolicZero) else totals[i] + extra
        return outputs, totals
