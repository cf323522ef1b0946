"""Turning a `scan` over experts into a `vmap`, so that the gates and the experts meet in one graph.

That is the same function if no step depends on another. So each carry must be a counter, or a total
that the steps only add to.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Transform
from jaxform._analysis import dataflow
from jaxform._analysis.matmuls import is_matmul, matmul_flops
from jaxform._common.trees import has_inexact_dtype
from jaxform.graph import Graph, Node, Replacement, Value

from .finding import FoundMixture


def as_vmap(scan: Node) -> Replacement | None:
    """None unless its steps are independent, and hold a matmul."""
    op = scan.op
    if op.primitive.name != "scan" or op.effects or not isinstance(op.params["length"], int):
        return None
    if not all(isinstance(t, jax.core.ShapedArray) for t in (*op.in_types, *op.out_types)):
        return None
    body = op.bodies[0].using(Transform())
    graph, carries = Graph(body), dataflow.carries(body)
    if op.params["length"] < 2 or not any(is_matmul(node.op) for node in graph.nodes):
        return None
    increments = {
        c.operand: _increment(graph.inputs[c.operand], graph.outputs[c.output]) for c in carries
    }
    counters = {i: x.constant for i, x in increments.items() if x and _is_step_size(x)}
    totals = [c for c in carries if c.operand not in counters]
    if op.params["reverse"] or not all(increments.values()):
        return None
    if not all(_is_only_added_to(graph.inputs[c.operand], graph.outputs[c.output]) for c in totals):
        return None

    def mapped(*args: Array) -> list[Array]:
        operands, length = list(args), op.params["length"]
        for i, step in counters.items():
            operands[i] = args[i] + step * lax.iota(args[i].dtype, length)
        axes = [
            0 if x.ndim > v.type.ndim else None for x, v in zip(operands, graph.inputs, strict=True)
        ]

        def step_of(*xs: Array) -> Sequence[Array]:
            # Each step gives what it would have added.
            skipped = [
                Replacement(
                    [graph.outputs[c.output]],
                    [x],
                    functools.partial(_like, graph.outputs[c.output]),
                )
                for c in totals
                if (x := increments[c.operand])
            ]
            return graph.run(*xs, replace=skipped)

        results = list(jax.vmap(step_of, axes, axis_size=length)(*operands))
        for c in carries:
            stacked = results[c.output]
            is_counter = c.operand in counters
            results[c.output] = (
                stacked[-1] if is_counter else args[c.operand] + stacked.sum(0, stacked.dtype)
            )
        return results

    return Replacement(scan.outputs, scan.inputs, mapped, scan)


def is_among(scan: Node, mixtures: Sequence[FoundMixture]) -> bool:
    """Whether the largest matmul of a scan's body has become part of a mixture, one step each."""
    matmuls = (node.op for node in Graph(scan.op.bodies[0]).nodes if is_matmul(node.op))
    source = max(matmuls, key=matmul_flops).source
    of_its_length = (each for each in mixtures if each.expert_count == scan.op.params["length"])
    nodes = (node for each in of_its_length for node in each.nodes)
    return any(is_matmul(node.op) and node.op.source == source for node in nodes)


def _like(like: Value, x: Array) -> Array:
    return jnp.broadcast_to(x, like.type.shape).astype(like.type.dtype)


def _increment(carry: Value, following: Value) -> Value | None:
    """What a step adds to a carry."""
    node = following.producer
    if node is None or node.op.primitive.name != "add" or node.inputs.count(carry) != 1:
        return None
    return next(value for value in node.inputs if value is not carry)


def _is_step_size(x: Value) -> bool:
    is_number = x.constant is not None and not isinstance(x.constant, jax.core.Tracer)
    return is_number and not x.type.shape and not has_inexact_dtype(x.type)


def _is_only_added_to(carry: Value, following: Value) -> bool:
    return len(carry.readers) == 1 and not carry.is_output and not following.readers
