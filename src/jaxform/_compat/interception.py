"""A JAX trace that hands every primitive to Python code as it is applied."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array
from jax._src import api, core, source_info_util
from jax._src.source_info_util import SourceInfo
from jax.core import ShapedArray
from jax.extend.core import Primitive

from . import constructs, derivatives, equations, jaxprs
from .values import PyTree
from .version import SINCE_0_11

current = core.set_current_trace


def _of_array(name: str) -> Callable[..., Any]:
    def method(self: "Holder", *args: Array, **kwargs: PyTree) -> Any:
        with core.set_current_trace(self._trace.parent_trace):
            return getattr(self.to_array(self.held), name)(*args, **kwargs)

    return method


class Holder(core.Tracer):
    """Passes through JAX as an array, and holds a value that is not one.

    It has no `to_concrete_value`, which JAX calls unasked. Only Python's own conversions, as in
    `if x`, turn the value into an array.
    """

    __slots__ = ("held", "to_array")

    def __init__(
        self, trace: Any, type_: ShapedArray, held: Any, to_array: Callable[[Any], Any]
    ) -> None:
        super().__init__(trace, type_)
        self.held, self.to_array = held, to_array

    def __repr__(self) -> str:
        return repr(self.held)

    __str__ = __repr__
    __array__, __bool__, __complex__ = map(_of_array, ("__array__", "__bool__", "__complex__"))
    __float__, __index__, __int__ = map(_of_array, ("__float__", "__index__", "__int__"))
    item, tolist = map(_of_array, ("item", "tolist"))

    def __format__(self, spec: str) -> str:
        return _of_array("__format__")(self, spec) if spec else repr(self)


class Intercepted:
    """An intercepted primitive, with the attributes of a jaxpr's equation.

    Its result types are inferred only if they are asked for. They are None for a primitive that
    cannot infer them.
    """

    def __init__(
        self,
        primitive: Primitive,
        types: Sequence[ShapedArray],
        params: Any,
        source_info: SourceInfo,
    ) -> None:
        self.primitive, self.params, self.source_info = primitive, params, source_info
        self.invars = [core.Var(type_) for type_ in types]

    def __getattr__(self, name: str) -> Any:
        if name == "ctx":
            return core.JaxprEqnContext()
        if name not in ("outvars", "effects"):
            raise AttributeError(name)
        types = [v.aval for v in self.invars]
        try:
            results, self.effects = equations.infer(self.primitive, types, self.params)
            self.outvars = [core.Var(type_) for type_ in results]
        except NotImplementedError:
            self.outvars, self.effects = None, core.no_effects  # type: ignore[assignment]
        return getattr(self, name)

    def replace(self, params: Mapping[str, object]) -> "Intercepted":
        return Intercepted(self.primitive, [v.aval for v in self.invars], params, self.source_info)


class Interceptor(core.Trace):
    """Calls `handle(primitive, args, params)`, in the trace that was current before it.

    The functions of a custom derivative or a `shard_map` arrive untraced, in
    `params["subfuns"]`.
    """

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.requires_low = False  # Or JAX would expand hijax primitives, and drop their rules.
        self.parent_trace = core.trace_ctx.trace
        self._handle = handle
        self._depth = len(source_info_util.current_name_stack())

    @property
    def is_outermost(self) -> bool:
        """Whether operations go on to run at once, with no transformation that needs rules."""
        return self.parent_trace is core.eval_trace

    def source_info(self) -> Any:
        """The current traceback, and the scopes that were entered under this trace."""
        info = source_info_util.current()
        return info.replace(name_stack=info.name_stack[self._depth :]) if self._depth else info

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, Holder) else self.parent_trace.stage_value(value)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    def process_primitive(self, primitive: Primitive, args: Sequence[Array], params: Any, /) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self._handle(primitive, args, params)

    def process_custom_jvp_call(
        self, primitive: Primitive, fun: Any, jvp: Any, args: Sequence[Array], /, **params: object
    ) -> Any:
        return self._process_custom(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self,
        primitive: Primitive,
        fun: Any,
        fwd: Any,
        bwd: Any,
        args: Sequence[Array],
        /,
        **params: object,
    ) -> Any:
        return self._process_custom(primitive, (fun, fwd, bwd), args, params)

    def _process_custom(
        self, primitive: Primitive, subfuns: Any, args: Sequence[Array], params: Any
    ) -> Any:
        results = self.process_primitive(primitive, args, {**params, "subfuns": subfuns})
        # JAX expects either the function or its rule to have run, and both may have.
        if derivatives.has_run(subfuns[1]):
            derivatives.forget_run(subfuns[0])
        return results

    def process_call(
        self, primitive: Primitive, fun: Any, args: Sequence[Array], params: Any, /
    ) -> Any:
        return self.process_primitive(primitive, args, {**params, "subfuns": (fun,)})

    def process_shard_map(
        self, primitive: Primitive, fun: Any, args: Sequence[Array], **params: object
    ) -> Any:
        returned = []

        def remember(*shards: Array) -> Any:
            outputs = fun(*shards)
            returned.append(outputs.unpack_aux()[0].map(lambda _: None))
            return outputs

        results = self.process_primitive(primitive, args, {**params, "subfuns": (remember,)})
        return returned[-1].update(results)


def to_equation(eqn: Intercepted) -> tuple[jaxprs.Jaxpr, list[Any]]:
    """Trace the functions of an intercepted primitive: a jaxpr that applies it, and constants."""
    types = [v.aval for v in eqn.invars]
    info = jaxprs.describe_function(eqn.primitive.name)
    with source_info_util.user_context(eqn.source_info.traceback):
        return jaxprs.trace(
            lambda *args: list(eqn.primitive.bind(*args, **eqn.params)), types, info
        )


def is_inlined(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """Whether this is a `jit` that tracing would leave no sign of, as for most of `jax.numpy`."""
    if primitive.name != "jit":
        return False
    early = api.Inline.JAX_EARLY if SINCE_0_11 else True
    settings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return (
        params["inline"] is early
        and all(sharding is constructs.UNSPECIFIED_SHARDING for sharding in settings)
        and all(layout is None for layout in layouts)
    )
