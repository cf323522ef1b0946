"""The solver, in both directions. Each analysis here collects the numbers of edges."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from jaxform._analysis import dataflow

X = jnp.ones(3)
NONE = frozenset()


class Sources(dataflow.Forward):
    """The inputs that a value is computed from."""

    def __init__(self):
        super().__init__()
        self.visited = []

    def of_constant(self, value):
        return NONE

    def transfer(self, op, operands):
        self.visited.append(op.primitive.name)
        return [NONE.union(*operands)] * len(op.outputs)

    def join(self, op, first, second):
        return first | second


class SourcesAndChoices(Sources):
    def decided_by(self, op, result, choice):
        return result | choice


class Readers(dataflow.Backward):
    """The outputs that a value goes into, and "test" if a loop's test reads it."""

    nothing = NONE

    def __init__(self, forward=None):
        super().__init__(forward)
        self.visited = []

    def transfer(self, body, index, results, facts):
        op = body.ops[index]
        if self.bodies(op):
            return ()
        self.visited.append((op.primitive.name, facts))
        return [NONE.union(*results)] * len(op.inputs)

    def join(self, first, second):
        return first | second

    def of_unwired(self, body):
        return frozenset([body.role])


def numbered(edges):
    return [frozenset([i]) for i in range(len(edges))]


def sources(fn, count, analysis=None):
    body = jf.stage(fn, *[X] * count)
    return list((analysis or Sources()).outputs(body, numbered(body.inputs)))


def readers(fn, count, analysis=None):
    body, analysis = jf.stage(fn, *[X] * count), analysis or Readers()
    table = analysis.solve(body, numbered(body.outputs), numbered(body.inputs))
    return list(analysis.read(table, body.inputs))


def shifting_scan(a, b, c, rows):
    """It takes three steps for a row to reach the first carry."""
    carry, firsts = lax.scan(lambda xs, row: ((xs[1], xs[2], X * row), xs[0]), (a, b, c), rows)
    return *carry, firsts


def shifting_while(a, b, c, limit):
    return lax.while_loop(lambda xs: (xs[1] < limit).all(), lambda xs: (*xs[1:], X), (a, b, c))


def branches(choice, a, b, unused):
    return lax.cond(choice[0] > 0, lambda a, b, _: (a, a), lambda a, b, _: (a, b), a, b, unused)


def shared(a, b):
    layer = jax.jit(lambda x: lax.sin(x))
    return layer(a), layer(b)


def nested(a, b, c):
    swap = lambda xs, _: (lax.cond(c[0] > 0, lambda: xs[::-1], lambda: xs), None)
    return jax.jit(lambda: lax.scan(swap, (a, b), length=2)[0])()


@pytest.mark.parametrize(
    ("fn", "count", "expected"),
    [
        (shifting_scan, 4, [{0, 1, 2, 3}, {1, 2, 3}, {2, 3}, {0, 1, 2, 3}]),
        (shifting_while, 4, [{0, 1, 2}, {1, 2}, {2}]),
        (branches, 4, [{1}, {1, 2}]),
        (shared, 2, [{0}, {1}]),
        (nested, 3, [{0, 1}, {0, 1}]),
    ],
)
def test_forward(fn, count, expected):
    assert sources(fn, count) == expected


@pytest.mark.parametrize(
    ("fn", "count", "expected"),
    [
        (shifting_scan, 4, [{0, 3}, {0, 1, 3}, {0, 1, 2, 3}, {0, 1, 2, 3}]),
        (shifting_while, 4, [{0}, {0, 1, "test"}, {0, 1, 2, "test"}, {"test"}]),
        (branches, 4, [set(), {0, 1}, {1}, set()]),
        (shared, 2, [{0}, {1}]),
        (nested, 3, [{0, 1}, {0, 1}, set()]),
    ],
)
def test_backward(fn, count, expected):
    assert readers(fn, count) == expected


def test_a_result_may_depend_on_what_chose_it():
    assert sources(branches, 4, SourcesAndChoices())[1] == {0, 1, 2}
    assert sources(shifting_while, 4, SourcesAndChoices())[2] == {1, 2, 3}


def test_a_shared_jit_is_solved_once_for_each_fact_and_demand():
    layer = jax.jit(lambda x: lax.sin(x))
    twice_each = lambda a, b: (layer(layer(a)), layer(layer(b)))
    forward, backward = Sources(), Readers()
    sources(twice_each, 2, forward)
    readers(twice_each, 2, backward)
    assert forward.visited == ["sin"] * 2
    assert backward.visited == [("sin", ())] * 2


def test_a_backward_analysis_sees_the_facts_of_every_step():
    step = lambda xs, _: ((xs[1], lax.sin(xs[0])), None)
    analysis = Readers(Sources())
    readers(lambda a, b: lax.scan(step, (a, b), length=2)[0], 2, analysis)
    assert set(analysis.visited) == {("sin", (frozenset([0, 1]),))}


def test_inside_gives_the_demands_of_every_step():
    (loop,) = (op for op in jf.stage(shifting_while, X, X, X, X).ops if op.kind == "loop")
    test, step = Readers().inside(loop, (frozenset([0]), NONE, NONE))
    assert test.outputs == ({"test"},)
    assert step.outputs == ({0}, {0, "test"}, {0, "test"})


def test_a_demand_passes_through_a_ref():
    def through_a_ref(a, b):
        ref = jax.new_ref(X)
        ref[...] = a
        return ref[...], b

    assert readers(through_a_ref, 2) == [{0}, {1}]
