"""Making and reshaping jaxprs, in one vocabulary for every supported release.

JAX 0.10 has open and closed jaxprs. Later releases have one class, whose leading inputs may
have values attached. A *plain* jaxpr, here, is an open one in which every binder is an input.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jax import Array
from jax._src import api_util, config, core, linear_util, state, util
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import JaxprEqn, Literal, Var

from .version import SINCE_0_11

Function = TypeVar("Function", bound=Callable[..., object])
# In JAX 0.10 it may also be a `ClosedJaxpr`.
Jaxpr: TypeAlias = core.Jaxpr
JAXPR_TYPES: tuple[type, ...] = (core.Jaxpr,) if SINCE_0_11 else (core.Jaxpr, core.ClosedJaxpr)


class Parts(NamedTuple):
    """The contents of a jaxpr. `constvars` lists only binders whose value is in `consts`."""

    constvars: Sequence[Var]
    consts: Sequence[Array]
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    eqns: Sequence[JaxprEqn]


def _is_closed(jaxpr: Jaxpr) -> bool:
    return not SINCE_0_11 and isinstance(jaxpr, core.ClosedJaxpr)


def _open(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.jaxpr if _is_closed(jaxpr) else jaxpr


def parts(jaxpr: Jaxpr) -> Parts:
    inner = _open(jaxpr)
    if SINCE_0_11 or inner is not jaxpr:
        return Parts(inner.constvars, jaxpr.consts, inner.invars, inner.outvars, inner.eqns)
    return Parts((), (), [*inner.constvars, *inner.invars], inner.outvars, inner.eqns)


def debug_info(jaxpr: Jaxpr) -> Any:
    return _open(jaxpr).debug_info


def describe_function(name: str, arg_names: Sequence[str] | None = None) -> Any:
    """Debug info that makes JAX's own errors name the user's function and arguments."""
    return core.DebugInfo("jaxform", name, None if arg_names is None else tuple(arg_names), None)


def named_as(jaxpr: Jaxpr, fn: Function) -> Function:
    """Make JAX describe `fn` by the name and the file of the function that gave `jaxpr`."""
    info = debug_info(jaxpr)._replace(arg_names=None, result_paths=None)
    api_util.save_wrapped_fun_debug_info(fn, info)
    return fn


def trace(
    fn: Callable[..., Sequence[Any]], types: Sequence[Any], info: Any
) -> tuple[Jaxpr, list[Any]]:
    """Trace a flat function to a plain jaxpr, and the constants that are its leading inputs.

    Unlike `jax.make_jaxpr`, this always runs `fn`, and caches nothing.
    """
    if info.arg_names is not None and len(info.arg_names) != len(types):
        info = info._replace(arg_names=None)
    wrapped = linear_util.wrap_init(fn, debug_info=info._replace(result_paths=None))
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, types)
    if not SINCE_0_11 and consts:
        jaxpr = pe.convert_constvars_jaxpr(jaxpr)
    return jaxpr, list(consts)


def attach(plain: Jaxpr, consts: Sequence[Array]) -> Jaxpr:
    """Make `consts` the values of the leading inputs."""
    if SINCE_0_11:
        return plain.with_consts(consts)
    return core.ClosedJaxpr(with_constvars(plain, len(consts)), consts)


def with_constvars(plain: Jaxpr, count: int) -> Jaxpr:
    """The open jaxpr that JAX's own tracing gives for a function with `count` constants."""
    if SINCE_0_11:
        return plain
    info = plain.debug_info
    if info.arg_names is not None:
        info = info._replace(arg_names=info.arg_names[count:])
    binders = plain.invars
    return plain.replace(constvars=binders[:count], invars=binders[count:], debug_info=info)


def same_class(original: Jaxpr, plain: Jaxpr) -> Jaxpr:
    """`plain` as the class, open or closed, that the holder of `original` expects."""
    return pe.close_jaxpr(plain) if _is_closed(original) else plain


def same_binders(original: Jaxpr, plain: Jaxpr) -> Jaxpr:
    """A drop-in for `original`, from a plain jaxpr that takes its constants, then its inputs."""
    if SINCE_0_11 or _is_closed(original):
        return attach(plain, original.consts)
    return with_constvars(plain, len(original.constvars))


def embed(plain: Jaxpr, values: Sequence[Any]) -> Jaxpr:
    """Replace the leading inputs by literals."""
    if not values:
        return plain
    literals = {v: core.Literal(x, v.aval) for v, x in zip(plain.invars, values, strict=False)}

    def substitute(atoms: Sequence[Var | Literal]) -> list[Any]:
        return [v if isinstance(v, core.Literal) else literals.get(v, v) for v in atoms]

    return plain.replace(
        invars=plain.invars[len(values) :],
        outvars=substitute(plain.outvars),
        eqns=[eqn.replace(invars=substitute(eqn.invars)) for eqn in plain.eqns],
    )


def rewire(plain: Jaxpr, inputs: Sequence[Any], outputs: Sequence[int]) -> Jaxpr:
    """Choose and reorder inputs and outputs by index. A type in `inputs` adds an unused input.

    Equal arguments give the same object, so that JAX's compilation caches keep working.
    """
    inputs, outputs = tuple(inputs), tuple(outputs)
    if inputs == tuple(range(len(plain.invars))) and outputs == tuple(range(len(plain.outvars))):
        return plain
    return _rewire(plain, inputs, outputs)


@util.weakref_lru_cache
def _rewire(plain: Jaxpr, inputs: tuple[Array, ...], outputs: tuple[int, ...]) -> Jaxpr:
    binders = plain.invars
    return plain.replace(
        invars=[binders[i] if isinstance(i, int) else core.Var(i) for i in inputs],
        outvars=[plain.outvars[i] for i in outputs],
    )


def section(jaxpr: Jaxpr, span: range, outputs: Sequence[Var]) -> Jaxpr:
    """A plain jaxpr of some consecutive equations. Its inputs are the variables that they read."""
    eqns = parts(jaxpr).eqns[span.start : span.stop]
    made = {v for eqn in eqns for v in eqn.outvars}
    read = (v for eqn in eqns for v in eqn.invars if type(v) is not Literal and v not in made)
    inputs, effects = list(dict.fromkeys(read)), {e for eqn in eqns for e in eqn.effects}
    return core.Jaxpr((), inputs, outputs, eqns, effects, describe_function("part"), is_high(jaxpr))


def prune(plain: Jaxpr, wanted: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """Keep the `wanted` outputs and what they need. Also says which inputs are left."""
    return pe.dce_jaxpr(plain, wanted)


def _nested(plain: Jaxpr) -> set[Jaxpr]:
    """The jaxprs inside this one, at any depth."""
    nested, pending = set[Jaxpr](), [plain]
    while pending:
        new = set(core.subjaxprs(pending.pop())) - nested
        nested |= new
        pending += new
    return nested


# Pruning reaches into most bodies. To prune those again at each level would take quadratic time,
# and JAX 0.11 wraps a scan's parameters once more on every pass, until they overflow the stack.
_PRUNED: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def effects(eqn: JaxprEqn) -> frozenset[object]:
    """Includes the writes to Refs that a hijax primitive, such as the new scan, leaves out."""
    refs = [v for v in eqn.invars if isinstance(v.aval, state.AbstractRef)]
    if eqn.effects or not refs or not _may_hide_effects(eqn):
        return frozenset(eqn.effects)
    return frozenset(map(state.WriteEffect, refs))


def _may_hide_effects(eqn: JaxprEqn) -> bool:
    bodies = core.jaxprs_in_params(eqn.params)
    return eqn.primitive.name == "call_hi_primitive" or any(body.is_high for body in bodies)


def _hides_effects(plain: Jaxpr) -> bool:
    """Whether JAX's own pruning could drop a write."""
    if not plain.is_high:
        return False
    every = (eqn for each in (plain, *_nested(plain)) for eqn in each.eqns)
    return any(effects(eqn) and not eqn.effects for eqn in every)


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr of the same class, with the same binders."""
    inner = _open(jaxpr)
    if inner in _PRUNED or _hides_effects(inner):
        return jaxpr
    pruned, _ = pe.dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)
    _PRUNED.update(_nested(pruned) - _nested(inner))
    return core.ClosedJaxpr(pruned, jaxpr.consts) if inner is not jaxpr else pruned


def evaluate(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Run a jaxpr as it is."""
    return list(core.eval_jaxpr(_open(jaxpr), parts(jaxpr).consts, *args))


def is_high(jaxpr: Jaxpr) -> bool:
    """Whether hijax primitives or types occur in it."""
    return _open(jaxpr).is_high


def has_side_effects(code: Jaxpr | JaxprEqn) -> bool:
    """Whether running it twice can be told from running it once."""
    harmless = (core.NamedAxisEffect, core.InternalMutableArrayEffect)
    found = effects(code) if isinstance(code, JaxprEqn) else code.effects
    return any(not isinstance(effect, harmless) for effect in found)


def trace_context() -> Any:
    """The settings on which the outcome of tracing depends."""
    return config.trace_context()


def same_code(a: Jaxpr, b: Jaxpr) -> bool:
    """Whether two jaxprs hold the same equations. Lazy rules count as a difference."""
    left, right = parts(a), parts(b)
    binders = [[*each.constvars, *each.inputs] for each in (left, right)]
    if len(binders[0]) != len(binders[1]) or len(left.eqns) != len(right.eqns):
        return False
    renamed = dict(zip(*binders, strict=True))

    def same_atoms(xs: Sequence[Array], ys: Sequence[Array]) -> bool:
        return len(xs) == len(ys) and all(map(same_atom, xs, ys))

    def same_atom(x: Any, y: Any) -> bool:
        if type(x) is not core.Literal or type(y) is not core.Literal:
            return type(x) is type(y) and renamed[x] is y
        return x.val is y.val or (not x.aval.shape and repr(x.val) == repr(y.val))

    def same_parameter(x: Any, y: Any) -> bool:
        return x is y or (same_code(x, y) if isinstance(x, JAXPR_TYPES) else x == y)

    for x, y in zip(left.eqns, right.eqns, strict=True):
        if x.primitive is not y.primitive or not same_atoms(x.invars, y.invars):
            return False
        if not all(same_parameter(value, y.params.get(name)) for name, value in x.params.items()):
            return False
        renamed.update(zip(x.outvars, y.outvars, strict=True))
    return same_atoms(left.outputs, right.outputs)
