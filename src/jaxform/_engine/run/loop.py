"""The loop that runs a body's equations through a transform."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.core.primitives import jit_p

from jaxform._compat import equations

from ..model.box import Box, Operand
from ..model.forms import Form
from ..model.frame import Frame
from ..model.program import Body, Op
from ..model.protocols import Handler, Wrapper
from . import lookup, reach
from .dispatch import conform, dispatch
from .sharing import RegionFunctions

Env = dict[Any, Any]


def _read(env: Env, atoms: Sequence[Any]) -> list[Any]:
    return [v.val if type(v) is Literal else env[v] for v in atoms]


def evaluate(body: Body, args: Sequence[Operand]) -> list[Operand]:
    """Run a body as its transform says."""
    transform = body._frame.transform
    if not transform._rules.evaluates:
        return run(body, args, {}, {}, False)
    method = type(transform).evaluate  # Unbound: see `depth`.
    who = f"{type(transform).__name__}.evaluate"
    return conform(method(transform, body, *args), [v.aval for v in body.outputs], who)


def run(
    body: Body,
    args: Sequence[Operand],
    rules: Mapping[Op, Handler],
    regions: Mapping[range, Wrapper],
    share: bool,
) -> list[Any]:
    parts = body._parts
    if len(args) != len(parts.inputs):
        raise TypeError(f"The body takes {len(parts.inputs)} argument(s), but got {len(args)}.")
    env = dict(zip((*parts.constvars, *parts.inputs), (*parts.consts, *args), strict=True))
    # Outside a trace the values are real, and should be freed as soon as they are dead.
    last_uses = body._last_uses if regions or not equations.is_staging() else None
    done, shared = 0, RegionFunctions()
    for span in sorted(regions, key=lambda span: span.start):
        if span.step != 1 or not done <= span.start < span.stop <= len(parts.eqns):
            raise ValueError(f"Regions must be disjoint, non-empty ranges of ops, unlike {span}.")
        _run_span(body, range(done, span.start), env, rules, last_uses)
        wrap = functools.partial(shared.apply, regions[span]) if share else regions[span]
        _run_region(body, span, wrap, env, rules, last_uses or {})
        done = span.stop
    _run_span(body, range(done, len(parts.eqns)), env, rules, last_uses)
    return _read(env, parts.outputs)


def _run_span(
    body: Body, span: range, env: Env, rules: Mapping[Op, Handler], last_uses: dict[Var, int] | None
) -> None:
    """Most equations are first-order and have no rule, so they never become an `Op`."""
    frame, eqns = body._frame, body._parts.eqns
    table = frame.transform._rules
    replay, repeats = equations.replayer(body.jaxpr), _Repeats(frame)
    has_boxes = any(isinstance(x, Box) for x in env.values())
    for index in span:
        eqn = eqns[index]
        args = [v.val if type(v) is Literal else env[v] for v in eqn.invars]
        boxed = has_boxes and any(isinstance(x, Box) for x in args)
        handler = rules.get(body.ops[index]) if rules else None
        if eqn.primitive is jit_p and not (boxed or handler) and (repeat := repeats.find(eqn)):
            results = replay(repeat, args)
        elif (construct := lookup.construct_for(eqn)) is None and not (
            boxed or handler or table.fallback or eqn.primitive in table.by_primitive
        ):
            results = replay(eqn, args)
        else:
            op = Op(eqn, frame, construct)
            if boxed or handler or reach.rule_for(op) is not None or reach.enters(op):
                with equations.Restored(eqn):
                    results = dispatch(op, args, handler)
                for x in results:
                    has_boxes = has_boxes or isinstance(x, Box)
                if op._bound is not None and not (boxed or handler):
                    repeats.note(op, args, results)
            else:
                results = replay(eqn, args)
        for i, v in enumerate(eqn.outvars):
            env[v] = results[i]
        if last_uses is not None:
            _release(env, eqn, index, last_uses)


class _Repeats:
    """The `jit` calls whose only change was to get another body: the next one is just copied."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._params: dict[Any, Any] = {}

    def _key(self, eqn: JaxprEqn) -> Any:
        scope = eqn.source_info.name_stack if self._frame.observed else None
        return scope, *eqn.params.values()

    def find(self, eqn: JaxprEqn) -> Any:
        if not self._params or not self._frame.observed.isdisjoint(("source", "key", "paths")):
            return None
        params = self._params.get(self._key(eqn))
        return None if params is None else eqn.replace(params=params)

    def note(self, op: Op, args: Sequence[Operand], results: Sequence[Operand]) -> None:
        operands, params, outputs = op._bound
        if (
            op.primitive is jit_p
            and not self._frame.state.exists
            and not params["jaxpr"].effects
            and [*map(id, (*operands, None, *outputs))] == [*map(id, (*args, None, *results))]
        ):
            self._params[self._key(op._eqn)] = params


def _release(env: Env, eqn: JaxprEqn, index: int, last_uses: dict[Var, int]) -> None:
    for v in (*eqn.invars, *eqn.outvars):
        if type(v) is not Literal and last_uses.get(v, index) == index:
            env.pop(v, None)


def _run_region(
    body: Body,
    span: range,
    wrap: Wrapper,
    env: Env,
    rules: Mapping[Op, Handler],
    last_uses: dict[Any, int],
) -> None:
    ops, state = body.ops[span.start : span.stop], body._frame.state
    read = dict.fromkeys(v for op in ops for v in op.inputs if type(v) is not Literal)
    inputs = [v for v in read if v in env]
    outputs = [v for op in ops for v in op.outputs if last_uses.get(v, -1) >= span.stop]
    state_leaves, state_form = state.flatten()
    leaves, tree = jax.tree.flatten((state_leaves, _read(env, inputs)))
    returned: list[tuple[Form, Any]] = []

    def region(*leaves: Array) -> list[Any]:
        state_leaves, args = tree.unflatten(leaves)
        state.load(state_form, state_leaves)
        inner = dict(zip(inputs, args, strict=True))
        _run_span(body, span, inner, rules, None)
        state_leaves, form = state.flatten()
        out_leaves, out_tree = jax.tree.flatten((state_leaves, _read(inner, outputs)))
        returned.append((form, out_tree))
        return out_leaves

    out_leaves = wrap(region)(*leaves)
    if not returned:  # Another function has taken its place, and gives arrays.
        types = [*state_form.types, *(v.aval for v in outputs)]
        out_leaves = conform(out_leaves, types, f"The function for the region {span}")
        returned.append((state_form, jax.tree.structure((state_leaves, [0] * len(outputs)))))
    form, out_tree = returned[-1]
    state_leaves, results = out_tree.unflatten(out_leaves)
    state.load(form, state_leaves)
    env.update(zip(outputs, results, strict=True))
    for v in inputs:
        if last_uses[v] < span.stop:
            del env[v]
