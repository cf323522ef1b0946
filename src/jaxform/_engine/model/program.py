"""`Op` and `Body`: one operation, and a jaxpr in its place in a program. Each holds the other."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, TypeVar

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxform._compat import equations, fingerprints, jaxprs, sources, values
from jaxform._compat.values import PyTree

from .box import Box, Operand, materialize
from .cache import Blueprint
from .errors import UnsupportedError
from .frame import Frame
from .position import Paths, Position, input_behind
from .protocols import Handler, Kind, Opener, Rules, TracedCode, Wrapper
from .site import UNKNOWN, Context, Source, innermost, innermost_layer, is_users
from .state import StateCell, as_arrays

Function = TypeVar("Function", bound=Callable[..., object])
Wiring = Sequence[int | None]


class Op:
    """One operation of a program. Calling it does what would have happened without a rule."""

    __slots__ = (
        *("_eqn", "_frame", "_construct", "_bodies"),
        *("_claimed", "_unwraps", "_replaced", "_bound"),
    )

    def __init__(self, eqn: JaxprEqn, frame: Frame, construct: Opener[Op, Body] | None) -> None:
        self._eqn, self._frame, self._construct = eqn, frame, construct
        self._bodies: tuple[Body, ...] | None = None
        self._claimed = False  # A rule has taken this call.
        self._unwraps = False  # That rule matched by name.
        self._replaced = False  # `replace` made it.
        self._bound: Any = None  # The operands, parameters and results of the latest `bind`.

    def _but(self, eqn: JaxprEqn | None = None, frame: Frame | None = None) -> Op:
        op = Op(eqn or self._eqn, frame or self._frame, self._construct)
        op._claimed, op._unwraps = self._claimed, self._unwraps
        op._replaced = self._replaced or eqn is not None
        return op

    @property
    def primitive(self) -> Primitive:
        return self._eqn.primitive

    @property
    def params(self) -> Mapping[str, Any]:
        """The primitive's parameters, as JAX prints them in a jaxpr."""
        return MappingProxyType(self._eqn.params)

    @property
    def in_types(self) -> tuple[ShapedArray, ...]:
        """The type of each operand, with `shape` and `dtype`."""
        return tuple(v.aval for v in self._eqn.invars)

    @property
    def out_types(self) -> tuple[ShapedArray, ...]:
        """The type of each result."""
        if self._replaced and self._construct is None:
            return tuple(equations.infer(self.primitive, self.in_types, self.params)[0])
        return tuple(v.aval for v in self._eqn.outvars)

    @property
    def inputs(self) -> Sequence[Any]:
        """The jaxpr variables and literals that it reads, for following dataflow in a `Body`."""
        return self._eqn.invars

    @property
    def outputs(self) -> Sequence[Any]:
        """The jaxpr variables that it defines."""
        return self._eqn.outvars

    @property
    def effects(self) -> frozenset[Any]:
        """Its JAX effects, and those of its bodies: callbacks, Refs and collectives."""
        return jaxprs.effects(self._eqn)

    @property
    def has_side_effects(self) -> bool:
        """Whether running it twice can be told from running it once. A collective has none."""
        return jaxprs.has_side_effects(self._eqn)

    @property
    def settings(self) -> Hashable:
        """Stands for the JAX settings that it runs under. It can only be compared and hashed."""
        return self._eqn.ctx

    @property
    def kind(self) -> Kind | None:
        """The `Body.kind` of its bodies, or None for a first-order primitive."""
        return None if self._construct is None else self._construct.kind

    @property
    def name(self) -> str | None:
        """The function's name, for a jitted or custom-derivative call."""
        return None if self._construct is None else self._construct.name(self)

    @property
    def source(self) -> Source:
        """The `file`, `line` and `function` in the user's code."""
        traceback = self._eqn.source_info.traceback
        if traceback is not self._frame.site.stale and is_users(
            innermost_source := innermost(traceback)
        ):
            return innermost_source
        self._frame.observed.add("source")
        around = self._frame.site.enter(self._eqn).source
        within = (op.source for body in self.bodies for op in body.ops[:1])
        return next(within, around) if around is UNKNOWN else around

    @property
    def layer_source(self) -> Source | None:
        """If `source` calls a library's layer, such as one of Keras, the line in that layer."""
        self._frame.observed.add("source")
        site = self._frame.site.enter(self._eqn)
        for traceback in reversed(site.tracebacks):
            layer = innermost_layer(traceback)
            if layer or is_users(innermost(traceback)):
                return None if layer == self.source else layer
        return None

    @property
    def scope(self) -> str:
        """The `jax.named_scope`s around it and around the enclosing calls, joined by "/"."""
        self._frame.observed.add("scope")
        return "/".join(self._frame.site.scope + sources.scopes(self._eqn.source_info))

    @property
    def local_scope(self) -> str:
        """The part of `scope` that was entered in its own body.

        A body whose rules read only this is transformed once, whatever scopes it is called in.
        """
        return "/".join(sources.scopes(self._eqn.source_info))

    @property
    def inside(self) -> tuple[str, ...]:
        """The names of the enclosing higher-order primitives, outermost first."""
        self._frame.observed.add("inside")
        return self._frame.site.inside

    @property
    def inside_kinds(self) -> tuple[Kind, ...]:
        """The kind of each."""
        self._frame.observed.add("inside")
        return self._frame.site.kinds

    @property
    def backward(self) -> bool:
        """Whether it belongs to the transposed part of a gradient that the function takes."""
        self._frame.observed.add("backward")
        return sources.is_backward(self._eqn.source_info, self._frame.site.backward)

    @property
    def derivative_rule(self) -> str | None:
        """The derivative rule that it is in: "jvp", "fwd", "bwd" or "transpose". Else None."""
        self._frame.observed.add("derivative_rule")
        return self._frame.site.derivative_rule

    @property
    def key(self) -> str:
        """A name for it alone, such as `"scan#0/dot_general#2"`, the same in each walk and rule.

        It counts the operations of one primitive in each enclosing body. So layers that share a
        line or a jitted function have different keys, and the steps of a loop share theirs.

        Raises:
            UnsupportedError: In the eager front end. Also in a derivative rule inside another
                construct, unless the transform has read a key in the function itself.
        """
        self._frame.observed.add("key")
        if (key := self._key) is None:
            raise UnsupportedError(
                "This operation has no key: it is in the eager front end, or in a derivative rule "
                "that several calls may share. Stage the transform, or test op.derivative_rule."
            )
        return key

    @property
    def _key(self) -> str | None:
        return self._frame.position.key_of(self._eqn) if self._frame.position else None

    @property
    def paths(self) -> Paths:
        """For each operand, the path of the argument that supplies it, such as `params['w']`.

        An argument is followed into constructs and the `jvp` and `fwd` rules of custom derivatives,
        and through casts, transposes, reshapes and slices. Any other operand has None, as do all in
        a `bwd` rule or in the eager front end.
        """
        self._frame.observed.add("paths")
        return self._paths

    @property
    def _paths(self) -> Paths:
        position = self._frame.position
        return position.paths_of(self.inputs) if position else (None,) * len(self.inputs)

    @property
    def state(self) -> PyTree:
        """The pytree given to `Transform.with_state`, as it stands when this operation runs."""
        return self._frame.state.get()

    @state.setter
    def state(self, state: PyTree) -> None:
        self._frame.state.set(state)

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The code that it holds, apart from lazy rules. Empty for a first-order primitive."""
        if self._bodies is None:
            self._bodies = () if self._construct is None else tuple(self._construct.bodies(self))
            for i, body in enumerate(self._bodies if len(self._bodies) > 1 else ()):
                body._label[0] = f".{i}"
        return self._bodies

    @property
    def has_lazy_rules(self) -> bool:
        """Whether it holds derivative or batching rules that JAX has yet to trace."""
        return self._construct is not None and self._construct.lazy

    def __call__(self, *args: Any) -> Any:
        """Apply the primitive. The bodies of a higher-order one are transformed.

        The result is what `primitive.bind` gives: a list if the primitive has multiple
        results. In a `named` rule, a call with one result gives that result.
        """
        if self._construct is None:
            return equations.bind(self.primitive, self.unbox(*args), self._eqn.params)
        self._frame.interpreter.check_operands(self, args)
        if any(isinstance(x, Box) for x in args) or self._frame.interpreter.enters(self):
            apply = type(self._construct).apply  # Unbound: see `depth`.
            results = list(apply(self._construct, self, *args))
        else:
            results = self.bind(*args)
        unwrap = not self.primitive.multiple_results or (self._unwraps and len(results) == 1)
        return results[0] if unwrap else results

    def run(self, *args: Operand) -> list[Any]:
        """For a loop of your own over `Body.ops`: apply its rule if it has one, or else itself.

        What it computes has its source line, scopes and settings. The results are always a list.
        """
        with equations.Restored(self._eqn):
            return self._frame.interpreter.dispatch(self, args)

    def at_source(self) -> AbstractContextManager[Any]:
        """What is computed in this `with` block has its source line, in reports and errors."""
        return sources.attributed_to(self._eqn.source_info)

    def stepwise(self, step: Callable[..., Any], xs: Any, *args: Any) -> tuple[list[Any], Any]:
        """Apply a `scan`, with more inputs sliced for each step and more outputs collected.

        Args:
            step: Called in place of the body, as `step(body, x, *inputs) -> (outputs, y)`. It
                should call `body(*inputs)`, and may use `body.state` before and after.
            xs: A pytree of arrays with a row for each step. `x` is that row.
            *args: The operands.

        Returns:
            The results, and the pytree `y` with its leaves stacked.
        """
        if not hasattr(self._construct, "stepwise"):
            raise TypeError(f"Only a scan has steps, and this is {self.primitive.name}.")
        self._frame.interpreter.check_operands(self, args)
        return self._construct.stepwise(self, step, xs, args)  # type: ignore[union-attr]

    def replace(self, **params: object) -> Op:
        """This operation with some parameters changed."""
        if unknown := sorted(params.keys() - self._eqn.params.keys()):
            raise TypeError(
                f"{self.primitive.name} has no parameter {unknown[0]!r}. "
                f"It has {sorted(self._eqn.params)}."
            )
        return self._but(eqn=self._eqn.replace(params={**self._eqn.params, **params}))

    def using(self, transform: Rules[Op, Body]) -> Op:
        """This operation with another transform for its bodies, and the same state.

        With a plain `Transform()`, which has no rules, the bodies are left as they are.
        """
        return self._but(frame=self._frame.but(transform=transform, blueprint=Blueprint(transform)))

    def unbox(self, *args: Operand) -> list[Array]:
        """Turn the boxes among `args` into arrays, through `Transform.unbox_operand`."""
        transform, construct = self._frame.transform, self._construct
        if construct is not None and transform._guards_boxes and not construct.is_first_order(self):
            for box in (x for x in args if isinstance(x, Box)):
                raise UnsupportedError(_cannot_take(self, box))
        return self._materialized(*args)

    def _materialized(self, *args: Operand) -> list[Array]:
        unbox = self._frame.transform.unbox_operand
        return [materialize(unbox(self, x)) if isinstance(x, Box) else x for x in args]

    def bind(self, *args: Any, **params: Any) -> list[Any]:
        """For a `Construct`: apply the bare primitive, with some parameters changed.

        Nothing is transformed or unboxed, and the results are always a list.
        """
        params = {**self._eqn.params, **params}
        results = equations.bind(self.primitive, args, params)
        results = list(results) if self.primitive.multiple_results else [results]
        self._bound = args, params, results
        return results

    def defer(self, fn: Callable[..., PyTree], role: str) -> Callable[..., PyTree]:
        """For a `Construct`: the transformed version of a Python rule that JAX will run later.

        Its arguments and results are pytrees of arrays and static values. It cannot change the
        state.
        """
        return self._frame.interpreter.defer(self, fn, role)

    def __repr__(self) -> str:
        ins, outs = map(values.format_types, (self.in_types, self.out_types))
        return f"Op({self.primitive.name}: {ins} -> {outs})"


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
        trips: How often the operation runs the code, or None if that is known only at run time.

    Attributes:
        kind: What holds it: "call", "checkpoint", "loop", "branch", "shard", "custom_jvp",
            "custom_vjp", "kernel", "solver" or "other". A traced Python function is a "function".
        jaxpr, role, operands, results, carries, trips: As they were given.
    """

    def __init__(
        self,
        op: Op,
        jaxpr: Jaxpr,
        role: str = "body",
        *,
        operands: Wiring | None = None,
        results: Wiring | None = None,
        carries: Wiring | None = None,
        context: Context | None = None,
        trips: int | None = 1,
    ) -> None:
        frame = op._frame
        frame = frame.but(
            site=frame.site.enter(op._eqn, context, op.kind), claimed=_claim(op, jaxpr)
        )
        self._setup(frame, jaxpr, role, operands, results, carries)
        self._holder, self.trips, self._label = op._but(), trips, [""]
        prefix = functools.partial(_prefix, self._holder, self._label)
        paths = functools.partial(_input_paths, self._holder, operands or [None] * len(self.inputs))
        self._frame = frame.but(position=Position(jaxpr, prefix, paths))
        self.kind: Kind = op.kind or "other"

    def _setup(self, frame: Frame, jaxpr: Jaxpr, role: str, *wiring: Wiring | None) -> None:
        self._frame, self.jaxpr, self.role = frame, jaxpr, role
        self._parts = jaxprs.parts(jaxpr)
        self._ops: list[Op] | None = None
        sizes = len(self.inputs), len(self.outputs), len(self.outputs)
        self.operands, self.results, self.carries = (
            (None,) * size if wired is None else tuple(wired)
            for wired, size in zip(wiring, sizes, strict=True)
        )
        if tuple(map(len, (self.operands, self.results, self.carries))) != sizes:
            raise ValueError(
                f"The jaxpr has {sizes[0]} input(s) and {sizes[1]} output(s), so operands, "
                "results and carries need an entry for each."
            )

    @classmethod
    def _of_function(
        cls, frame: Frame, jaxpr: Jaxpr, role: str, operands: Wiring | None, results: Wiring | None
    ) -> Body:
        """The body of a Python function that has just been traced."""
        body = cls.__new__(cls)
        body._setup(frame, jaxpr, role, operands, results, None)
        body.kind, body.trips = "function", 1
        return body

    def _under(self, frame: Frame, consts: Sequence[Array] | None = None) -> Body:
        """This body with the transform and state of `frame`."""
        body = copy.copy(self)
        current = self._frame
        body._frame = frame.but(
            site=current.site, claimed=current.claimed, position=current.position
        )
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
            self._ops = [
                Op(eqn, frame, frame.interpreter.construct_for(eqn)) for eqn in self._parts.eqns
            ]
        return self._ops

    @property
    def inside(self) -> tuple[str, ...]:
        """The names of the constructs around it. The last one holds it."""
        self._frame.observed.add("inside")
        return self._frame.site.inside

    @property
    def inside_kinds(self) -> tuple[Kind, ...]:
        """The kind of each."""
        self._frame.observed.add("inside")
        return self._frame.site.kinds

    @property
    def state(self) -> PyTree:
        """For `Transform.evaluate`: the same as `op.state`."""
        return self._frame.state.get()

    @state.setter
    def state(self, state: PyTree) -> None:
        self._frame.state.set(state)

    def __call__(self, *args: Operand) -> list[Any]:
        """Run the transformed code in the current trace. Arguments and results may be boxes."""
        return self._frame.interpreter.evaluate(self, args)

    def run(
        self,
        *args: Operand,
        rules: Mapping[Op, Handler] | None = None,
        regions: Mapping[range, Wrapper] | None = None,
        share: bool = False,
    ) -> list[Any]:
        """For `Transform.evaluate`: run the operations in order, each through its rule.

        Args:
            *args: One array or box for each input.
            rules: Rules for single members of `ops`, called as `rule(op, *operands)`. They
                take the place of the transform's own.
            regions: Disjoint ranges of `ops`, each with a transformation such as
                `jax.checkpoint`. It is applied to the range, as a function of arrays.
            share: Trace each region first, and give the same function to the transformation for
                regions that come out the same, so that JAX differentiates them only once. Scopes
                that hold a whole region go around its transformation. If a region differs from an
                earlier one only in a scope such as "rotary_7", that loses its number, except
                around a matmul.
        """
        return self._frame.interpreter.run(self, args, rules or {}, regions or {}, share)

    def using(self, transform: Rules[Op, Body], state: PyTree = ()) -> Body:
        """This body under another transform, with a `state` of its own that calls then update."""
        return self._under(
            Frame.start(self._frame.interpreter, transform, StateCell(as_arrays(state)))
        )

    def namesake(self, fn: Function) -> Function:
        """`fn`, which `jax.jit` or a custom derivative then records under this function's name."""
        return jaxprs.named_as(self.jaxpr, fn)

    def part(self, span: range) -> Body:
        """A range of `ops` as a body of its own, with the same variables.

        Its inputs are all that the range reads from outside, constants included. Its outputs are
        what it computes for later operations, or for the outputs of this body.
        """
        if span.step != 1 or not 0 <= span.start <= span.stop <= len(self._parts.eqns):
            raise ValueError(f"{span} is not a range of the body's {len(self._parts.eqns)} ops.")
        made = (v for eqn in self._parts.eqns[span.start : span.stop] for v in eqn.outvars)
        outputs = [v for v in made if self._last_uses.get(v, -1) >= span.stop]
        jaxpr = jaxprs.section(self.jaxpr, span, outputs)
        return Body._of_function(self._frame, jaxpr, self.role, None, None)

    @functools.cached_property
    def _last_uses(self) -> dict[Var, int]:
        """The index of the last operation that reads each variable. Outputs are read after all."""
        readers = [*(eqn.invars for eqn in self._parts.eqns), self.outputs]
        return {v: i for i, atoms in enumerate(readers) for v in atoms if type(v) is not Literal}

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two bodies only if one can stand for the other. Keep the body while in use."""
        return fingerprints.of(self.jaxpr)

    def pruned(self) -> Body:
        """This body without its dead code, at any depth. Inputs and outputs stay as they are."""
        body = self._under(self._frame)
        vars(body).pop("_last_uses", None)
        body.jaxpr = jaxprs.without_dead_code(self.jaxpr)
        if position := body._frame.position:
            body._frame = body._frame.but(position=position.of(body.jaxpr))
        body._parts = jaxprs.parts(body.jaxpr)._replace(consts=self._parts.consts)
        return body

    def trace(self, *args: Any) -> TracedCode:
        """For a `Construct` that can take extra operands and results: transform the code.

        State and boxes pass through, as extra inputs and outputs of the new jaxpr.
        """
        return self._frame.interpreter.trace(self, args)

    def rewrite(self) -> Jaxpr:
        """For a `Construct` that cannot: a transformed jaxpr of the same type.

        Raises:
            UnsupportedError: If a rule inside changes the state, or uses a traced value.
        """
        return self._frame.interpreter.rewrite(self)

    def __repr__(self) -> str:
        return f"Body({self.role}, {len(self._parts.eqns)} operations)"


def _prefix(holder: Op, label: Sequence[str]) -> str | None:
    return holder._key and f"{holder._key}{label[0]}/"


def _input_paths(holder: Op, operands: Wiring) -> Paths:
    """A loop's carry keeps its path only if no step changes it."""
    step = holder.bodies[-1] if holder.kind == "loop" else None
    changing = set()
    if step is not None:
        pairs = zip(step.outputs, step.carries, strict=True)
        changing = {
            step.operands[i] for v, i in pairs if i is not None and input_behind(step.jaxpr, v) != i
        }
    paths = holder._paths
    return tuple(None if i is None or i in changing else paths[i] for i in operands)


def _cannot_take(op: Op, box: Box) -> str:
    name, kind = op.primitive.name, type(box).__name__
    hooks = {"branch": f"Define {kind}.join", "loop": f"Define {kind}.join, slice or stack"}
    return (
        f"{name} cannot take this {kind} as it is, and {type(op._frame.transform).__name__} has a "
        "rule for any_primitive, so its boxes are not materialised unless it asks. "
        f"{hooks.get(str(op.kind), f'Write a rule for {name}')}, or override unbox_operand to "
        "return jaxform.materialize(box)."
    )


def _claim(op: Op, jaxpr: Jaxpr) -> str | None:
    """The name under which a body merely wraps the call that a rule has already taken.

    `jax.nn.relu`, for one, is a custom derivative around a `jit`, and both have its name.
    """
    if op._claimed or op._frame.claimed:
        name = op.name
        if (op._claimed or name == op._frame.claimed) and len(jaxprs.parts(jaxpr).eqns) == 1:
            return name
    return None
