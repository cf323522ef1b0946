"""Running one equation again, as the user wrote it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array
from jax._src import config, core, source_info_util, util
from jax._src.interpreters import partial_eval as pe
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from . import jaxprs, version

Replay = Callable[[Any, Sequence[Any]], Sequence[Any]]


def bind(primitive: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Apply a primitive, given parameters in the form that equations hold them."""
    return primitive.bind(*args, **primitive.get_bind_params(dict(params)))


class Restored:
    """A context with the named scopes and settings of an equation, and its `source` line."""

    __slots__ = ("settings", "source")

    def __init__(self, eqn: JaxprEqn, *, source: bool = True) -> None:
        info = eqn.source_info
        stack = source_info_util.current_name_stack()
        if info.name_stack.stack:
            stack = stack + info.name_stack
        traceback = info.traceback if source else None
        self.source = source_info_util.user_context(traceback, name_stack=stack)
        self.settings = eqn.ctx.manager

    def __enter__(self) -> None:
        self.source.__enter__()
        self.settings.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.settings.__exit__(*exception)
        self.source.__exit__(*exception)


def _rebind(eqn: JaxprEqn, args: Sequence[Array]) -> Sequence[Any]:
    with Restored(eqn):
        results = bind(eqn.primitive, args, eqn.params)
    return list(results) if eqn.primitive.multiple_results else [results]


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, with no transformation in between."""
    return type(core.trace_ctx.trace) is pe.DynamicJaxprTrace


def is_transforming_for_staging() -> bool:
    """Whether operations are being recorded after a transformation, as under `jit(grad(f))`."""
    trace = getattr(core.trace_ctx.trace, "parent_trace", None)
    while trace is not None and type(trace) is not pe.DynamicJaxprTrace:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None and not is_staging()


def replayer(jaxpr: jaxprs.Jaxpr) -> Replay:
    """A function that runs the equations of `jaxpr`, unchanged, in the current trace.

    While a jaxpr is being recorded, an equation whose operand types are as they were is copied
    across. That skips type inference, which is most of the cost of tracing.
    """
    trace = core.trace_ctx.trace
    if (
        not is_staging()
        or not version.is_tested()
        or trace.requires_low
        or jaxprs.is_high(jaxpr)
        or config.eager_constant_folding.value
    ):
        return _rebind
    outer_stack = source_info_util.current_name_stack()
    tracer_type, literal_type, var_type = pe.DynamicJaxprTracer, core.Literal, core.Var
    add_eqn = trace.frame.add_eqn

    def copy(eqn: Any, args: Sequence[Any]) -> Sequence[Any]:
        if eqn.effects:
            return _rebind(eqn, args)
        info = eqn.source_info
        if outer_stack.stack:
            info = info.replace(name_stack=outer_stack + info.name_stack)
        tracers = list(args)
        for i, atom in enumerate(eqn.invars):
            x = tracers[i]
            if type(atom) is literal_type:
                tracers[i] = tracer_type(trace, atom.aval, atom, info)
            elif (
                type(x) is not tracer_type
                or x._trace is not trace
                or (x.aval is not atom.aval and x.aval != atom.aval)
            ):
                return _rebind(eqn, args)
        outvars = [var_type(v.aval) for v in eqn.outvars]
        new = pe.TracingEqn(tracers, outvars, eqn.primitive, eqn.params, eqn.effects, info, eqn.ctx)
        add_eqn(new)
        return [tracer_type(trace, v.aval, v, info, new) for v in outvars]

    return copy


def infer(
    primitive: Primitive, types: Sequence[ShapedArray], params: Mapping[str, object]
) -> tuple[list[Any], Any]:
    """The result types and effects of applying a primitive."""
    is_simple = all(value is None for value in params.values())
    infer = _infer_elementwise if is_simple else _infer
    results, effects = infer(primitive, *types, **params)
    return list(results) if primitive.multiple_results else [results], effects


def _infer(primitive: Primitive, /, *types: ShapedArray, **params: object) -> Any:
    return primitive.abstract_eval(*types, **params)


_infer_elementwise = util.cache(1024)(_infer)
