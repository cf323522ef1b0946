"""Loops, branches and linear solves, inverted by solving their bodies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Body, Op, stage

from .cells import Cell, is_whole

# Gives what is known of a body's inputs and outputs, from what was known of them before.
Solve = Callable[[Body, Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]
# Whole arrays by position, each as its value and its shares of the log-determinant.
Known = dict[int, tuple[Any, Any]]

_MOST_UNROLLED = 64


def _known(cells: Sequence[Any], positions: Any, ildj: bool) -> Known:
    whole = (i for i in positions if is_whole(cells[i]))
    return {i: (jnp.asarray(cells[i].value), cells[i].shares if ildj else None) for i in whole}


def _cells(known: Known, count: int) -> list[Any]:
    return [Cell(known[i][0], None, known[i][1]) if i in known else None for i in range(count)]


def _only(known: Known, positions: Any) -> Known:
    return {i: known[i] for i in positions if i in known}


def scan(solve: Solve, op: Op, operands: list[Any], results: list[Cell | None], ildj: bool) -> Any:
    """One pass runs with the loop, from the known initial carries. One runs back from the final."""
    (body,), length = op.bodies, op.params["length"]
    start_of = {j: i for j, i in enumerate(body.carries) if i is not None}
    sliced = [i for i, v in enumerate(body.inputs) if op.in_types[i].shape != v.aval.shape]
    fixed = [i for i in range(len(operands)) if i not in sliced and i not in start_of.values()]
    stacked = [j for j in range(len(results)) if j not in start_of]
    xs, ys = _known(operands, sliced, ildj), _known(results, stacked, ildj)
    if not any(map(is_whole, results)):
        return None

    def step(inputs: Known, outputs: Known) -> tuple[Known, Known]:
        given = _cells(inputs, len(operands))
        before, after = solve(
            body,
            [operands[i] if i in fixed else c for i, c in enumerate(given)],
            _cells(outputs, len(results)),
        )
        return _known(before, (*sliced, *start_of.values()), ildj), _known(
            after, range(len(results)), ildj
        )

    def with_the_loop(carry: Known, row: Any) -> tuple[Known, Known]:
        inputs, outputs = step(carry | row[0], row[1])
        return {i: outputs[j] for j, i in start_of.items() if j in outputs}, inputs

    def against_it(carry: Known, row: Any) -> tuple[Known, Known]:
        inputs, _ = step(row[0], carry | row[1])
        return {j: inputs[i] for j, i in start_of.items() if i in inputs}, _only(inputs, sliced)

    def sweep(fn: Any, carry: Known, rows: Any, reverse: bool) -> tuple[Known, Known]:
        """Carry only what each step can work out again."""
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
        while len(kept := _only(carry, jax.eval_shape(fn, carry, row)[0])) < len(carry):
            carry = kept

        def narrowed(carry: Known, row: Array) -> tuple[Known, Known]:
            new, found = fn(carry, row)
            return _only(new, carry), found

        return lax.scan(narrowed, carry, rows, length, reverse)

    initial, final = _known(operands, start_of.values(), ildj), _known(results, start_of, ildj)
    _, each = sweep(with_the_loop, initial, (xs, ys), op.params["reverse"])
    learnt = _only(each, sliced)
    if final and not all(i in learnt or i in initial for i in (*sliced, *start_of.values())):
        first, more = sweep(against_it, final, (each, ys), not op.params["reverse"])
        learnt = more | learnt | {start_of[j]: pair for j, pair in first.items()}
    is_stuck = any(not is_whole(cell) and i not in learnt for i, cell in enumerate(operands))
    has_masks = any(operands[i] and operands[i].is_constant for i in sliced)
    if is_stuck and has_masks and all(map(is_whole, results)) and 0 < length <= _MOST_UNROLLED:
        return solve(_unrolled(op, sliced, start_of), operands, results)[0], results
    return _cells(learnt, len(operands)), results


def _unrolled(op: Op, sliced: Sequence[int], start_of: dict[int, int]) -> Body:
    """A scan with no loop, in which each step's row of a constant is a constant too."""

    def run(*operands: Any) -> list[Any]:
        now, rows, order = list(operands), [], -1 if op.params["reverse"] else 1
        for step in range(op.params["length"])[::order]:
            rows.append(op.bodies[0](*(x[step] if i in sliced else x for i, x in enumerate(now))))
            for j, i in start_of.items():
                now[i] = rows[-1][j]
        columns = enumerate(zip(*rows[::order], strict=True))
        return [now[start_of[j]] if j in start_of else jnp.stack(ys) for j, ys in columns]

    return stage(run, *(jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in op.in_types))


def cond(solve: Solve, op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    """If the branch that was taken is known, it is the one to invert."""
    if not is_whole(operands[0]) or not any(results):
        return None
    positions = range(len(operands))

    def undo(body: Body) -> Known:
        inputs = solve(body, operands[1:], results)[0]
        return _known([None, *inputs], (i for i in positions if not is_whole(operands[i])), ildj)

    branches = [functools.partial(undo, body) for body in op.bodies]
    common = set.intersection(*(set(jax.eval_shape(branch)) for branch in branches))
    narrowed = [lambda branch=branch: _only(branch(), common) for branch in branches]
    return _cells(lax.switch(operands[0].value, narrowed), len(operands)), results


def linear_solve(
    solve: Solve, op: Op, operands: list[Cell | None], results: list[Cell | None], ildj: bool
) -> Any:
    """Its solver is what runs, so that is what to undo."""
    (body,) = (body for body in op.bodies if body.role == "solve")
    inputs = solve(body, [operands[i] for i in body.operands], results)[0]  # type: ignore[index]
    learnt = dict(zip(body.operands, inputs, strict=True))
    return [None if is_whole(cell) else learnt.get(i) for i, cell in enumerate(operands)], results
