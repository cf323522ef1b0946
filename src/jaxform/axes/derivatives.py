"""Keeping a custom derivative when its function runs on pieces of its operands.

The user's rule was written for the whole arrays' shapes, and may have them built in. So it is
traced at those shapes, which gives a program like any other, and that program is run on pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from jaxform import Body, Op, stage
from jaxform._analysis.linearity import Degree, degrees
from jaxform._common.functions import of_some
from jaxform._common.trees import PyTree, inexact_positions, structs


class RuleProgram(NamedTuple):
    """The function of a call with a custom derivative, or its rule.

    Attributes:
        inputs: For each input of `body`, the array of the call whose shape it has. Arrays are
            numbered as in a `Signature`.
        outputs: The same for each output.
        is_backward: Whether the outputs are the cotangents of operands.
    """

    body: Body
    inputs: Sequence[int]
    outputs: Sequence[int]
    is_backward: bool = False


def function_of(op: Op) -> RuleProgram:
    count = len(op.inputs)
    return RuleProgram(op.bodies[0], range(count), range(count, count + len(op.outputs)))


def rule_of(op: Op, varied: Sequence[int]) -> RuleProgram:
    """The rule, for when the operands at the indices `varied` are differentiated.

    That of a `custom_jvp` takes the operands and those tangents, and gives the results and the
    tangents of the floats. Any other takes the operands and the cotangents of the float results,
    and gives those cotangents. It raises whatever the user's rule does.
    """
    _, operands, results, _ = function_of(op)
    types, floats = structs([*op.in_types, *op.out_types]), inexact_positions(op.out_types)

    def jvp(args: list[Array], tangents: list[Array]) -> list[Array]:
        point = [args[i] for i in varied]
        outputs, changes = jax.jvp(of_some(op.bind, args, varied), point, tangents)
        return [*outputs, *(changes[i] for i in floats)]

    def vjp(args: list[Array], cotangents: list[Array]) -> Sequence[Array]:
        def float_results(*some: Array) -> list[Array]:
            outputs = of_some(op.bind, args, varied)(*some)
            return [outputs[i] for i in floats]

        _, backward = jax.vjp(float_results, *(args[i] for i in varied))
        return backward(cotangents)

    arguments, float_results = types[: len(operands)], [results[i] for i in floats]
    if op.kind == "custom_jvp":
        body = stage(jvp, arguments, [types[i] for i in varied])
        return RuleProgram(body.pruned(), [*operands, *varied], [*results, *float_results])
    body = stage(vjp, arguments, [types[i] for i in float_results])
    return RuleProgram(body.pruned(), [*operands, *float_results], varied, is_backward=True)


def differentiable_operands(op: Op) -> tuple[int, ...]:
    """JAX passes the arrays that the function closes over first, and its rule cannot vary those."""
    closed_over = op.params.get("num_consts", 0)
    return tuple(i for i in inexact_positions(op.in_types) if i >= closed_over)


def nonlinear_arrays(op: Op, rule: RuleProgram) -> frozenset[int]:
    """The arrays of a call whose derivative is not proved to be linear, as a true one is.

    A rule that clips its cotangent, or adds a penalty to it, gives another answer if it gets that
    cotangent in shares, or twice, or not at all where it is zero.
    """
    count = len(op.inputs)
    inputs = [Degree.CONSTANT] * count + [Degree.LINEAR] * (len(rule.inputs) - count)
    outputs = list(zip(rule.outputs, degrees(rule.body, inputs), strict=True))
    derivatives = outputs if rule.is_backward else outputs[len(op.outputs) :]
    return frozenset(array for array, degree in derivatives if not degree.is_linear)


def has_linear_rule(op: Op) -> bool:
    try:
        rule = rule_of(op, differentiable_operands(op))
    except Exception:  # The user's rule may raise. It does so again if a gradient needs it.
        return True
    return not nonlinear_arrays(op, rule)


class OnPieces(Protocol):
    """Runs a call's function, if `varied` is None, or else `rule_of(op, varied)`."""

    def __call__(
        self, varied: tuple[int, ...] | None, selection: PyTree, pieces: Sequence[Array], /
    ) -> list[Array]: ...


# The selection and the operands. The keys of the dict are the indices of the differentiated ones,
# which makes them static.
_Residuals = tuple[PyTree, list[Array], dict[int, None]]


def with_custom_derivative(op: Op, run: OnPieces) -> Callable[..., list[Array]]:
    """The call as a function `(selection, *pieces)`, whose derivative is its rule on pieces.

    `selection` is passed on to `run`. It is an operand so that no rule closes over a tracer.
    """
    floats = inexact_positions(op.out_types)
    function = op.bodies[0].namesake(lambda selection, *pieces: run(None, selection, pieces))

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], PyTree]:
        selection, *pieces = primals
        varied = {i: t for i, t in enumerate(tangents[1:]) if not isinstance(t, SymbolicZero)}
        outputs = run(tuple(varied), selection, [*pieces, *varied.values()])
        results = outputs[: len(op.outputs)]
        changes: list[Array | SymbolicZero] = [*map(_zero_tangent, results)]
        for i, change in zip(floats, outputs[len(results) :], strict=True):
            changes[i] = change
        return results, changes

    def forward(*operands: CustomVJPPrimal) -> tuple[list[Array], _Residuals]:
        selection, *pieces = custom_vjp_primal_tree_values(operands)
        varied = {i: None for i, x in enumerate(operands[1:]) if x.perturbed}
        return with_vjp(selection, *pieces), (selection, pieces, varied)

    def backward(residuals: _Residuals, cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        selection, pieces, varied = residuals
        arrays = [_instantiated(cotangents[i]) for i in floats]
        grads = run(tuple(varied), selection, [*pieces, *arrays])
        by_operand = dict(zip(varied, grads, strict=True))
        return None, *(by_operand.get(i) for i in range(len(pieces)))

    if op.kind == "custom_jvp":
        with_jvp = jax.custom_jvp(function)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp
    with_vjp = jax.custom_vjp(function)
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp


def _zero_tangent(x: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


def _instantiated(x: Array | SymbolicZero) -> Array:
    return jnp.zeros_like(x) if isinstance(x, SymbolicZero) else x
