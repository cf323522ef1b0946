"""A jaxpr in its place in a program."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxform._compat import jaxprs

from . import interpreter, lookup, sealing, tracing
from .dispatch import Handler, conform
from .frame import Frame
from .op import Op
from .site import Context

Wiring = Sequence[int | None]


class Body:
    """A whole function, or one piece of code that a higher-order operation holds.

    A transform that needs more than one operation at a time receives bodies in
    `Transform.evaluate`. A `Construct` creates them.

    Args:
        op: The operation that holds the code.
        jaxpr: The code.
        role: What the code is to the operation, such as "body", "test" or "branch".
        operands: For each input, the index of the operand that supplies it, or None.
        results: For each output, the index of the result that it becomes, or None.
        carries: For each output, the input that it becomes in the next iteration, or None.
        context: Makes the context manager in which the code must be traced.
    """

    def __init__(
        self,
        op: Op,
        jaxpr: Any,
        role: str = "body",
        *,
        operands: Wiring | None = None,
        results: Wiring | None = None,
        carries: Wiring | None = None,
        context: Context | None = None,
    ) -> None:
        frame = op._frame
        frame = frame.but(site=frame.site.enter(op._eqn, context), claimed=_claim(op, jaxpr))
        self._setup(frame, jaxpr, role, operands, results, carries)
        self._holder, self._context = op._but(), context

    def _setup(self, frame: Frame, jaxpr: Any, role: str, *wiring: Wiring | None) -> None:
        self._frame, self.jaxpr, self.role = frame, jaxpr, role
        self._parts = jaxprs.parts(jaxpr)
        self._ops: list[Op] | None = None
        sizes = len(self.inputs), len(self.outputs), len(self.outputs)
        self.operands, self.results, self.carries = (
            (None,) * size if given is None else tuple(given)
            for given, size in zip(wiring, sizes, strict=True)
        )
        if tuple(map(len, (self.operands, self.results, self.carries))) != sizes:
            raise ValueError(
                f"The jaxpr has {sizes[0]} input(s) and {sizes[1]} output(s), so operands, "
                "results and carries need an entry for each."
            )

    @classmethod
    def _of_function(
        cls, frame: Frame, jaxpr: Any, role: str, operands: Wiring | None, results: Wiring | None
    ) -> Body:
        """The body of a Python function that has just been traced."""
        body = cls.__new__(cls)
        body._setup(frame, jaxpr, role, operands, results, None)
        return body

    def _under(self, frame: Frame, consts: Sequence[Any] | None = None) -> Body:
        """This body with the transform and state of `frame`."""
        body = copy.copy(self)
        body._frame = frame.but(site=self._frame.site, claimed=self._frame.claimed)
        body._ops = None
        if consts is not None:
            body._parts = self._parts._replace(consts=consts)
        return body

    @property
    def inputs(self) -> Sequence[Any]:
        """The jaxpr variables that hold its arguments."""
        return self._parts.inputs

    @property
    def outputs(self) -> Sequence[Any]:
        """The jaxpr variables and literals that it returns."""
        return self._parts.outputs

    @property
    def constants(self) -> Mapping[Any, Any]:
        """The value of each jaxpr variable that holds an array which the code closes over."""
        return dict(zip(self._parts.constvars, self._parts.consts, strict=True))

    @property
    def paths(self) -> tuple[str, ...]:
        """A name for each input, such as `params['w']`, or "" where it has none."""
        names = jaxprs.debug_info(self.jaxpr).arg_names
        return names if names and len(names) == len(self.inputs) else ("",) * len(self.inputs)

    @property
    def ops(self) -> Sequence[Op]:
        """Its operations in order, without those nested inside them."""
        if self._ops is None:
            frame = self._frame
            self._ops = [Op(eqn, frame, lookup.construct_for(eqn)) for eqn in self._parts.eqns]
        return self._ops

    @property
    def inside(self) -> tuple[str, ...]:
        """The names of the constructs around it. The last one holds it."""
        self._frame.observed.add("inside")
        return self._frame.site.inside

    @property
    def state(self) -> Any:
        """For `Transform.evaluate`: the same as `op.state`."""
        return self._frame.state.get()

    @state.setter
    def state(self, state: Any) -> None:
        self._frame.state.set(state)

    def __call__(self, *args: Any) -> list[Any]:
        """Run the transformed code in the current trace. Arguments and results may be boxes."""
        return self._transform(args)

    def _transform(self, args: Sequence[Any]) -> list[Any]:
        transform = self._frame.transform
        if not transform._rules.evaluates:
            return interpreter.run(self, args, {}, {})
        types = [v.aval for v in self.outputs]
        who = f"{type(transform).__name__}.evaluate"
        evaluate = type(transform).evaluate  # Unbound: see `depth`.
        return conform(evaluate(transform, self, *args), types, who)

    def run(
        self,
        *args: Any,
        rules: Mapping[Op, Handler] | None = None,
        regions: Mapping[range, Callable[..., Any]] | None = None,
    ) -> list[Any]:
        """For `Transform.evaluate`: run the operations in order, each through its rule.

        Args:
            *args: One array or box for each input.
            rules: Rules for single members of `ops`, called as `rule(op, *operands)`. They
                take the place of the transform's own.
            regions: Disjoint ranges of `ops`, each with a transformation such as
                `jax.checkpoint`. It is applied to the range, as a function of arrays.
        """
        return interpreter.run(self, args, rules or {}, regions or {})

    def pruned(self) -> Body:
        """This body without its dead code, at any depth. Inputs and outputs stay as they are."""
        body = self._under(self._frame)
        body.jaxpr = jaxprs.without_dead_code(self.jaxpr)
        body._parts = jaxprs.parts(body.jaxpr)._replace(consts=self._parts.consts)
        return body

    def trace(self, *args: Any) -> tracing.Traced:
        """For a `Construct` that has room for more operands and results: transform the code.

        State and boxes pass through, as extra inputs and outputs of the new jaxpr.
        """
        return tracing.trace(self, args)

    def rewrite(self) -> Any:
        """For a `Construct` that has no such room: a transformed jaxpr of the same type.

        Raises:
            UnsupportedError: If a rule inside changes the state, or uses a traced value.
        """
        return sealing.rewrite(self)

    def __repr__(self) -> str:
        return f"Body({self.role}, {len(self._parts.eqns)} operations)"


def _claim(op: Op, jaxpr: Any) -> str | None:
    """The name under which a body merely wraps the call that a rule has already taken.

    `jax.nn.relu`, for one, is a custom derivative around a `jit`, and both have its name.
    """
    if op._claimed or op._frame.claimed:
        name = op.name
        if (op._claimed or name == op._frame.claimed) and len(jaxprs.parts(jaxpr).eqns) == 1:
            return name
    return None
