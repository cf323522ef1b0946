"""One operation, as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from jax.extend.core import Primitive

from jaxform._compat import equations, sources, values

from . import deferred, dispatch, reach
from .box import Box, materialize
from .cache import Blueprint
from .construct import Construct
from .frame import Frame
from .site import UNKNOWN, Source, innermost, is_users

if TYPE_CHECKING:
    from .body import Body
    from .transform import Transform


class Op:
    """One operation of a program. Calling it does what would have happened without a rule."""

    __slots__ = (
        *("_eqn", "_frame", "_construct", "_bodies"),
        *("_claimed", "_unwraps", "_replaced", "_bound"),
    )

    def __init__(self, eqn: Any, frame: Frame, construct: Construct | None) -> None:
        self._eqn, self._frame, self._construct = eqn, frame, construct
        self._bodies: tuple[Body, ...] | None = None
        self._claimed = False  # A rule has taken this call.
        self._unwraps = False  # That rule matched by name.
        self._replaced = False  # `replace` made it.
        self._bound: Any = None  # The operands, parameters and results of the latest `bind`.

    def _but(self, eqn: Any = None, frame: Frame | None = None) -> Op:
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
    def in_types(self) -> tuple[Any, ...]:
        """The type of each operand, with `shape` and `dtype`."""
        return tuple(v.aval for v in self._eqn.invars)

    @property
    def out_types(self) -> tuple[Any, ...]:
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
        return frozenset(self._eqn.effects)

    @property
    def settings(self) -> Hashable:
        """Stands for the JAX settings that it runs under. It can only be compared and hashed."""
        return self._eqn.ctx

    @property
    def name(self) -> str | None:
        """The function's name, for a jitted or custom-derivative call."""
        return None if self._construct is None else self._construct.name(self)

    @property
    def source(self) -> Source:
        """The `file`, `line` and `function` in the user's code."""
        traceback = self._eqn.source_info.traceback
        if traceback is not self._frame.site.stale and is_users(own := innermost(traceback)):
            return own
        self._frame.observed.add("source")
        around = self._frame.site.enter(self._eqn).source
        within = (op.source for body in self.bodies for op in body.ops[:1])
        return next(within, around) if around is UNKNOWN else around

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
    def backward(self) -> bool:
        """Whether it belongs to the transposed part of a gradient that the function takes."""
        self._frame.observed.add("backward")
        return sources.is_backward(self._eqn.source_info, self._frame.site.backward)

    @property
    def state(self) -> Any:
        """The pytree given to `Transform.with_state`, as it stands when this operation runs."""
        return self._frame.state.get()

    @state.setter
    def state(self, state: Any) -> None:
        self._frame.state.set(state)

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The code that it holds, apart from lazy rules. Empty for a first-order primitive."""
        if self._bodies is None:
            self._bodies = () if self._construct is None else tuple(self._construct.bodies(self))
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
        self._check_operands(args)
        if any(isinstance(x, Box) for x in args) or reach.enters(self):
            apply = type(self._construct).apply  # Unbound: see `depth`.
            results = list(apply(self._construct, self, *args))
        else:
            results = self.bind(*args)
        unwrap = not self.primitive.multiple_results or (self._unwraps and len(results) == 1)
        return results[0] if unwrap else results

    def run(self, *args: Any) -> list[Any]:
        """For a loop of your own over `Body.ops`: apply its rule if it has one, or else itself.

        What it computes has its source line, scopes and settings. The results are always a list.
        """
        with equations.Restored(self._eqn):
            return dispatch.dispatch(self, args)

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
        self._check_operands(args)
        return self._construct.stepwise(self, step, xs, args)  # type: ignore[union-attr]

    def replace(self, **params: Any) -> Op:
        """This operation with some parameters changed."""
        if unknown := sorted(params.keys() - self._eqn.params.keys()):
            raise TypeError(
                f"{self.primitive.name} has no parameter {unknown[0]!r}. "
                f"It has {sorted(self._eqn.params)}."
            )
        return self._but(eqn=self._eqn.replace(params={**self._eqn.params, **params}))

    def using(self, transform: Transform) -> Op:
        """This operation with another transform for its bodies, and the same state.

        With a plain `Transform()`, which has no rules, the bodies are left as they are.
        """
        return self._but(frame=self._frame.but(transform=transform, blueprint=Blueprint(transform)))

    def unbox(self, *args: Any) -> list[Any]:
        """Turn the boxes among `args` into arrays, through `Transform.unbox_operand`."""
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

    def defer(self, fn: Callable[..., Any], role: str) -> Callable[..., Any]:
        """For a `Construct`: the transformed version of a Python rule that JAX will run later.

        Its arguments and results are pytrees of arrays and static values. It cannot change the
        state.
        """
        return deferred.Deferred(self).sealed(fn, role)

    def _check_operands(self, args: Sequence[Any]) -> None:
        got = [x.type if isinstance(x, Box) else values.type_of(x) for x in args]
        if len(got) != len(self.inputs) or not all(
            map(values.same_shape_and_dtype, got, self.in_types)
        ):
            raise TypeError(
                f"The body of {self.primitive.name} takes ({values.format_types(self.in_types)}), "
                f"but op was called with ({values.format_types([*map(values.type_of, got)])})."
            )

    def _describe(self) -> str:
        site = self._frame.site
        name = f" {self.name!r}" if self.name else ""
        lines = [
            f"While applying {type(self._frame.transform).__name__} to "
            f"{self.primitive.name}{name}({values.format_types(self.in_types)})",
            f"  at {self.source}",
        ]
        if site.inside:
            lines.append(f"  inside {' > '.join(site.inside)}")
        if self.scope:
            lines.append(f"  in scope {self.scope}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        ins, outs = map(values.format_types, (self.in_types, self.out_types))
        return f"Op({self.primitive.name}: {ins} -> {outs})"
