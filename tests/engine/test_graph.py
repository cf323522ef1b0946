"""The layer beneath patterns."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from jaxform.graph import Graph, Replacement
from tests.helpers import assert_close, normal, primitives

X = normal(0, 4)
inner = jax.jit(lambda x: (lax.exp(lax.sin(x)), lax.tan(x)))


def fn(x):
    first = inner(x)[0]
    return first * 2, lax.cos(x)


def names(nodes):
    return [node.op.primitive.name for node in nodes]


def test_producers_and_readers_are_seen_through_calls():
    graph = Graph(jf.stage(fn, X))
    assert names(graph.nodes) == ["sin", "exp", "mul", "cos"]
    assert names(graph.inputs[0].readers) == ["sin", "cos"]
    first, two = graph.outputs[0].producer.inputs
    assert (first.producer.calls, two.constant, first.is_output) == (tuple(graph.calls), 2, False)
    closed = Graph(jf.stage(fn, X), through=lambda op: False)
    assert names(closed.nodes) == ["jit", "mul", "cos"]


def replacing(choose):
    class Replace(jf.Transform):
        def evaluate(self, body, *args):
            graph = Graph(body)
            nodes = dict(zip(names(graph.nodes), graph.nodes, strict=True))
            return graph.run(*args, replace=choose(nodes) if body.role == "function" else ())

    return Replace()(fn)


def test_an_operand_may_come_later_and_what_is_unread_is_dropped():
    new = replacing(lambda n: [Replacement(n["sin"].outputs, n["cos"].outputs, lax.neg)])
    assert_close(new(X), (2 * jnp.exp(-jnp.cos(X)), jnp.cos(X)))
    assert primitives(new, X) == ["cos", "neg", "exp", "mul"]


def test_an_operand_may_be_inside_a_call():
    new = replacing(lambda n: [Replacement(n["cos"].outputs, n["sin"].outputs, lax.neg)])
    assert_close(new(X)[1], -jnp.sin(X))


def test_cycles_and_double_replacements_are_refused():
    with pytest.raises(ValueError, match="until its own results are"):
        replacing(lambda n: [Replacement(n["sin"].outputs, n["mul"].outputs, lax.neg)])(X)
    with pytest.raises(ValueError, match="Two replacements"):
        replacing(lambda n: [Replacement(n["sin"].outputs, [], lambda: X)] * 2)(X)


def test_shared_calls_are_not_written_out_without_end():
    layer = jax.jit(jnp.sin)
    for _ in range(30):
        layer = jax.jit(lambda x, layer=layer: layer(layer(x)))
    assert names(Graph(jf.stage(layer, X)).nodes) == ["jit"]
