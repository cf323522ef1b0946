"""Calls, which are inlined, and loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxform import Body, Op

from .graph import Graph, Rule
from .shapes import flip, reshape

_COUNTER, _FLAG = jax.core.ShapedArray((), "int64"), jax.core.ShapedArray((), bool)


def _run(g: Graph, body: Body, operands: Sequence[str]) -> list[str]:
    return g._lower(body, [operands[i] for i in body.operands if i is not None])


def body_of_call(op: Op) -> Body | None:
    """The body that does all that an operation does, if there is one."""
    whole = tuple(range(len(op.outputs)))
    bodies = [body for body in op.bodies if body.results == whole and None not in body.operands]
    is_call = (
        len(bodies) == 1 and op.kind not in ("kernel", "shard") and op.primitive.name != "run_state"
    )
    return bodies[0] if is_call else None


def call(g: Graph, op: Op, *inputs: str) -> list[str]:
    return _run(g, body_of_call(op) or op.bodies[0], inputs)


def _carried(body: Body) -> list[int]:
    """The operands that a loop's carry starts as. Its results begin with that carry."""
    return [i for i in (body.operands[c] for c in body.carries if c is not None) if i is not None]


def _scan(g: Graph, op: Op, *inputs: str) -> list[str]:
    (body,), length, reverse = op.bodies, op.params["length"], op.params["reverse"]
    carried = _carried(body)
    sliced = [i for i, v in enumerate(body.inputs) if v.aval.ndim != op.in_types[i].ndim]
    last = reshape(g, g.shape([length - 1]), ())

    def step(g: Graph, counter: str, going: str, *carry: str) -> list[str]:
        row = g.node("Sub", last, counter) if reverse else counter
        now = {i: g.node("Gather", inputs[i], row) for i in sliced} | dict(
            zip(carried, carry, strict=True)
        )
        return [going, *_run(g, body, [now.get(i, x) for i, x in enumerate(inputs)])]

    types = [v.aval for v in body.outputs]
    graph = g._subgraph(step, [_COUNTER, _FLAG, *types[: len(carried)]], [_FLAG, *types])
    start = reshape(g, g.shape([length]), ()), g.constant(True, jnp.dtype(bool))
    results = g.node("Loop", *start, *(inputs[i] for i in carried), body=graph, outputs=len(types))
    stacked = zip(results[len(carried) :], op.out_types[len(carried) :], strict=True)
    ys = (flip(g, reshape(g, y, type_.shape), [0] * reverse) for y, type_ in stacked)
    return [*results[: len(carried)], *ys]


def _while(g: Graph, op: Op, *inputs: str) -> list[str]:
    """The test's answer is carried too: under `vmap` it says which lanes are still running."""
    test, body = op.bodies
    carried, answer = _carried(body), test.outputs[0].aval

    def with_carry(carry: Sequence[str]) -> list[str]:
        now = dict(zip(carried, carry, strict=True))
        return [now.get(i, x) for i, x in enumerate(inputs)]

    def tested(g: Graph, carry: Sequence[str]) -> list[str]:
        (lanes,) = _run(g, test, with_carry(carry))
        return [*g.inline(jnp.any, [answer], lanes), lanes, *carry]

    def keep_running(lanes: Any, new: Any, old: Any) -> Any:
        return lax.select(lax.broadcast_in_dim(lanes, new.shape, range(lanes.ndim)), new, old)

    def step(g: Graph, counter: str, going: str, lanes: str, *old: str) -> list[str]:
        new = _run(g, body, with_carry(old))
        if answer.shape:
            triples = zip(op.out_types, new, old, strict=True)
            new = [g.inline(keep_running, [answer, t, t], lanes, a, b)[0] for t, a, b in triples]
        return tested(g, new)

    types = [_FLAG, answer, *op.out_types]
    graph = g._subgraph(step, [_COUNTER, *types], types)
    start = tested(g, [inputs[i] for i in carried])
    return g.node("Loop", "", *start, body=graph, outputs=len(types) - 1)[1:]


def _cond(g: Graph, op: Op, *inputs: str) -> list[str]:
    if platforms := op.params.get("branches_platforms"):  # The portable one, or else the CPU's.
        for wanted in (None, "cpu"):
            for body, names in zip(op.bodies, platforms, strict=True):
                if wanted in (names or [None]):
                    return _run(g, body, inputs)
        raise NotImplementedError("it has no branch for the CPU")

    def choose(g: Graph, first: int) -> list[str]:
        if first == len(op.bodies) - 1 or not op.outputs:
            return _run(g, op.bodies[first], inputs)
        return g.node(
            "If",
            g.node("Equal", inputs[0], g.constant(first, op.in_types[0].dtype)),
            then_branch=g._subgraph(lambda g: _run(g, op.bodies[first], inputs), [], op.out_types),
            else_branch=g._subgraph(lambda g: choose(g, first + 1), [], op.out_types),
            outputs=len(op.outputs),
        )

    return choose(g, 0)


RULES: dict[str, Rule] = {
    lax.cond_p.name: _cond,
    "platform_index": lambda g, op: g.constant(0, op.out_types[0].dtype),
    lax.scan_p.name: _scan,
    lax.while_p.name: _while,
}
