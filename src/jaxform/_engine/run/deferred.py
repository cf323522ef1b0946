"""Transforming the Python rules that JAX runs later, if at all: derivatives, batching and so on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxform._compat import jaxprs, values
from jaxform._compat.values import PyTree

from ..model import errors
from ..model.box import Operand
from ..model.cache import Store
from ..model.frame import Frame
from ..model.program import Op
from ..model.state import Missing, StateCell
from . import eager, sealing, splitting, staged, tracing

# Given the number of leaves in a rule's results, says which result of the operation each is.
ResultWiring = Callable[[int], Sequence[int | None]]
_DERIVATIVE_RULES = "jvp", "fwd", "bwd", "transpose"


class Deferred:
    """Enough of an operation's frame to transform its rules, when its trace may be long over.

    The ambient values marked in `passed` are given to each call. The others are kept, but a
    state is kept only if it is concrete.
    """

    def __init__(self, op: Op, passed: Sequence[bool] | None = None) -> None:
        frame = op._frame
        # A rule that has yet to run may read these, so bodies that hold it are not shared widely.
        frame.observed.update(("scope", "inside", "backward", "derivative_rule"))
        is_shared = frame.site.inside and "key" not in frame.observed
        self._key = None if is_shared else op._key
        has_paths = not frame.site.inside or "paths" in frame.observed
        self._paths = op._paths if has_paths else (None,) * len(op.inputs)
        ambient, self._form = frame.ambient()
        self._passed = passed or [False] * len(ambient)
        self._kept = tracing.select(ambient, [not is_passed for is_passed in self._passed])
        state = StateCell(None if frame.state.exists else frame.state.value)
        first = len(ambient) - self._form.size
        count = len(self._kept) - self._passed[first:].count(False)
        if not tracing.has_no_tracers(self._kept[count:]):
            state = StateCell(Missing.OUT_OF_REACH)
            self._kept[count:] = [None] * (len(self._kept) - count)
        claimed = op.name if op._claimed or op.name == frame.claimed else None
        self._frame = frame.but(
            transform=None,
            memo=None,
            state=state,
            site=frame.site.enter(op._eqn, None, op.kind),
            claimed=claimed,
            position=None,
        )
        self._eqn, self._construct = op._eqn.replace(params={}), op.primitive.name

    def _resume(self, passed: Sequence[Array]) -> Frame:
        passed_values, kept = iter(passed), iter(self._kept)
        ambient = [next(passed_values if is_passed else kept) for is_passed in self._passed]
        return self._frame.with_ambient(ambient, self._form).but(memo=Store(None), observed=set())

    def call(
        self,
        fn: Callable[..., PyTree],
        args: Sequence[Operand],
        role: str,
        *,
        passed: Sequence[Array] = (),
        operands: Sequence[int | None] | None = None,
        results: ResultWiring | None = None,
    ) -> Any:
        """Run `fn(*args)` under the transform. What it does to the state is discarded.

        `operands` says which operand of the operation each leaf of `args` is.
        """
        try:
            return self._run(self._resume(passed), fn, args, role, operands, results)
        except jax.errors.UnexpectedTracerError as error:
            errors.append(
                error,
                "A derivative rule runs after its function has been traced, so neither it nor a "
                "transform's rule may close over a traced value. Make the value an argument of "
                "the function, or a field of the transform.",
            )
            raise

    def sealed(self, fn: Callable[..., PyTree], role: str) -> Callable[..., PyTree]:
        """Transform a rule. Unless it belongs to a derivative, it may not change the state."""

        def transformed(*args: PyTree) -> Any:
            frame = self._resume(()).but(sealed=True)
            before = frame.state.flatten()
            returned = self._run(frame, fn, args, role, None, None)
            if role not in _DERIVATIVE_RULES:
                try:
                    sealing.refuse_changes(frame.state.changes(*before), self._construct)
                except errors.UnsupportedError as error:
                    errors.locate(error, lambda: f"In its {role} rule\n  at {frame.site.source}")
                    raise
            return returned

        transformed.__name__ = getattr(fn, "__name__", role)  # JAX's errors name the rule.
        return transformed

    def thunk(self, thunk: Callable[[], Any], role: str, *, lifted: bool) -> Callable[[], Any]:
        """Transform a function that traces a rule to `(jaxpr, consts)`.

        `lifted` says that the constants are leading inputs even in JAX 0.10.
        """

        @functools.cache
        def transformed() -> tuple[Any, list[Any]]:
            jaxpr, consts = thunk()
            types = [v.aval for v in jaxprs.parts(jaxpr).inputs]
            run = self.sealed(functools.partial(jaxprs.evaluate, jaxpr), role)
            with self._frame.site.restored():
                new, extra = jaxprs.trace(run, types, jaxprs.debug_info(jaxpr))
            consts = [*extra, *consts[len(jaxprs.parts(jaxpr).consts) :]]
            if lifted:
                return jaxprs.same_class(jaxpr, new), consts
            return jaxprs.with_constvars(new, len(consts)), consts

        return transformed

    def _run(
        self,
        frame: Frame,
        fn: Callable[..., PyTree],
        args: Sequence[Operand],
        role: str,
        operands: Sequence[int | None] | None,
        results: ResultWiring | None,
    ) -> Any:
        inputs, arguments = splitting.split(list(args))
        returned: list[splitting.Split] = []

        def flat(*inputs: Operand) -> list[Any]:
            outputs, rest = splitting.split(fn(*arguments.combine(inputs)))
            returned.append(rest)
            return outputs

        def wiring() -> tuple[Any, Any]:
            (rest,) = returned
            outputs = None if results is None else results(len(rest.static))
            return (
                None if operands is None else [operands[i] for i in arguments.positions],
                None if outputs is None else [outputs[i] for i in rest.positions],
            )

        if role in _DERIVATIVE_RULES:
            frame = frame.but(site=frame.site._replace(derivative_rule=role))
        if frame.eager:
            outputs = eager.intercept(frame, flat, inputs)
        else:
            types = [*map(values.type_of, inputs)]
            info = jaxprs.describe_function(f"{role} rule")
            prefix = self._key and f"{self._key}.{role}/"
            sources = (None if operands is None else operands[i] for i in arguments.positions)
            paths = tuple(None if i is None else self._paths[i] for i in sources)
            outputs = staged.stage(frame, flat, types, info, role, prefix, wiring, paths)(*inputs)
        return returned[0].combine(Op(self._eqn, frame, None).unbox(*outputs))


def defer(op: Op, fn: Callable[..., PyTree], role: str) -> Callable[..., PyTree]:
    return Deferred(op).sealed(fn, role)
