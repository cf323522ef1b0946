"""A JAX trace that hands every primitive to Python code as it is applied."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import api, core, source_info_util

from . import constructs, equations, jaxprs
from .version import SINCE_0_11

current = core.set_current_trace


class Holder(core.Tracer):
    """Passes through JAX as an array, and holds a value that is not one."""

    __slots__ = ("held",)

    def __init__(self, trace: Any, type_: Any, held: Any) -> None:
        super().__init__(trace, type_)
        self.held = held

    def __repr__(self) -> str:
        return repr(self.held)


class Equation:
    """An intercepted primitive, with the attributes of a jaxpr's equation.

    Its result types are inferred only if they are asked for. They are None for a primitive that
    cannot infer them.
    """

    def __init__(self, primitive: Any, types: Sequence[Any], params: Any, source_info: Any) -> None:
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

    def replace(self, params: Mapping[str, Any]) -> "Equation":
        return Equation(self.primitive, [v.aval for v in self.invars], params, self.source_info)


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

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self._handle(primitive, args, params)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._process_custom(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._process_custom(primitive, (fun, fwd, bwd), args, params)

    def _process_custom(self, primitive: Any, subfuns: Any, args: Any, params: Any) -> Any:
        results = self.process_primitive(primitive, args, {**params, "subfuns": subfuns})
        # JAX expects either the function or its rule to have run, and both may have.
        fun, rule = ([store for store in f.stores if store is not None] for f in subfuns[:2])
        if rule and all(rule):
            for store in fun:
                store.reset()
        return results

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self.process_primitive(primitive, args, {**params, "subfuns": (fun,)})

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        returned = []

        def remember(*shards: Any) -> Any:
            outputs = fun(*shards)
            returned.append(outputs.unpack_aux()[0].map(lambda _: None))
            return outputs

        results = self.process_primitive(primitive, args, {**params, "subfuns": (remember,)})
        return returned[-1].update(results)


def to_equation(eqn: Equation) -> tuple[jaxprs.Jaxpr, list[Any]]:
    """Trace the functions of an intercepted primitive: a jaxpr that applies it, and constants."""
    types = [v.aval for v in eqn.invars]
    info = jaxprs.describe_function(eqn.primitive.name)
    with source_info_util.user_context(eqn.source_info.traceback):
        return jaxprs.trace(
            lambda *args: list(eqn.primitive.bind(*args, **eqn.params)), types, info
        )


def is_inlined(primitive: Any, params: Mapping[str, Any]) -> bool:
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
