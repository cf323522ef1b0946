"""What microbatches keep in pieces, what they compute whole, and what they refuse.

An operation *mixes* the examples if it reduces a piece over them, or needs it whole. Each such
operation in a chain costs a pass over the batch. So what comes of one is computed whole wherever
that is cheap, and the network runs as few times as it can. In a contrastive loss,

    z = network(params, x)      pieces, and activations
    similarity = z @ z.T        mixes the examples: z is gathered, and is small
    loss = f(similarity)        whole

the first pass gathers z, and the second takes the network's gradient. If a mixed value went on to
another layer, as after a batch norm, every such layer would cost a pass. That is refused.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxform import Op, UnsupportedError
from jaxform._analysis import primitives
from jaxform._analysis.matmuls import contracted_size, is_matmul
from jaxform.axes import Location, derivatives, policies
from jaxform.axes.locations import Alignment
from jaxform.axes.policies import Align, Mode, Step

# Once activations have been mixed, one with at most this many elements for each example is whole.
_SMALL = 2**14
# Each mixing in a chain costs a pass over the batch.
MOST_MIXINGS = 6


class Notes(NamedTuple):
    """What the policy knows of a value.

    Attributes:
        is_data: Whether it comes from the examples, or is drawn for each.
        is_weight: Whether it comes from the model's arrays.
        is_activation: Whether it comes from a matmul of examples and weights, and so is costly.
        mixings: The length of the longest chain of mixings that leads to it.
        mixed_in: The first of those that mixed activations, with its line. It is None if only data
            has been mixed, as when a mask's tokens are counted.
    """

    is_data: bool = False
    is_weight: bool = False
    is_activation: bool = False
    mixings: int = 0
    mixed_in: str | None = None

    @property
    def is_only_weight(self) -> bool:
        """Whether it comes from the model's arrays, and owes nothing to the examples."""
        return self.is_weight and not self.is_data and not self.mixed_in


Fact = policies.Fact[Notes]


class ExamplePolicy(policies.Policy[Notes]):
    """Keeps the network in pieces, and makes whole whatever is cheap once it has been mixed.

    Args:
        seeds: The locations of the examples in the program's inputs. A random draw whose first
            dimension is as long as one of those is taken to have a row for each example.
    """

    def __init__(self, seeds: Collection[Location]) -> None:
        super().__init__(Notes())
        self._seeds = {math.prod(seed[1:]): seed for seed in seeds}

    def of_constant(self, value: ArrayLike) -> Notes:
        """A matrix that the function closes over may be a teacher's weight."""
        return Notes(is_weight=jnp.ndim(value) > 1)

    def merge(self, op: Op, values: Sequence[Fact], gathered: Sequence[Fact]) -> Notes:
        every = [value.notes for value in values]
        merged = Notes(
            is_data=any(notes.is_data for notes in every),
            is_weight=any(notes.is_weight for notes in every),
            is_activation=any(notes.is_activation for notes in every),
            mixings=max((notes.mixings for notes in every), default=0),
            mixed_in=next((notes.mixed_in for notes in every if notes.mixed_in), None),
        )
        for value in gathered:
            merged = _after_mixing(op, merged, value.notes)
        return merged

    def is_costly(self, value: Fact) -> bool:
        return value.notes.is_activation

    def choose(self, op: Op, operands: Sequence[Fact], align: Align) -> Alignment | None:
        best = super().choose(op, operands, align)
        if (best and best[-1]) or not is_matmul(op):
            return best
        # The batch was rearranged before its first matmul. Any free dimension gives exact pieces.
        for side in (0, 1):
            notes, shape = operands[side].notes, op.in_types[side].shape
            if (
                notes.is_data
                and not notes.is_activation
                and operands[1 - side].notes.is_only_weight
            ):
                dims = (dim for dim, length in enumerate(shape) if length > 1)
                guesses = (align(side, Location.along(shape, dim)) for dim in dims)
                return next((guess for guess in guesses if guess and guess[-1]), best)
        return best

    def selects(self, op: Op, aligned: Sequence[Fact | None], notes: Notes) -> bool:
        if notes.is_data and _is_layer(op, notes):
            # A network starts in pieces, even on data that was whole.
            if not notes.mixed_in:
                return True
            if op.kind in primitives.CUSTOM_DERIVATIVES:
                return False
        pairs = zip(aligned, op.in_types, strict=True)
        return any(_is_worth_keeping(value, type_, notes) for value, type_ in pairs if value)

    def may_select_join(self, paths: Sequence[Fact]) -> bool:
        """The same choice as `_is_worth_keeping` makes for an operation."""
        is_costly = any(path.is_selected and path.notes.is_activation for path in paths)
        whole = (path.notes for path in paths if not path.is_selected)
        return not any(notes.mixed_in if is_costly else notes.mixings for notes in whole)

    def is_made_on_demand(self, value: Fact) -> bool:
        """What comes after the network is computed once, and not again for each microbatch."""
        return not value.notes.mixed_in

    def annotate(
        self, op: Op, step: Step, operands: Sequence[Fact], results: Sequence[Fact]
    ) -> Sequence[Fact]:
        _refuse_effects(op)
        if is_matmul(op):
            _refuse_late_layer(op, operands)
        if step.mode is Mode.WHOLE and not step.alignment:
            _refuse_whole_network(op, operands, results)
            if has_backward_rule(op, operands) and not any(x.notes.mixed_in for x in results):
                check_linear(op)
            return [self._if_drawn_for_each(op, result) for result in results]
        notes = results[0].notes
        if step.mode is not Mode.WHOLE and _is_layer(op, notes):
            notes = notes._replace(is_activation=True)
        if step.mode is Mode.REDUCED:
            notes = _after_mixing(op, notes, notes)
        if not any(result.location for result in results):
            notes = notes._replace(is_data=False)
        return [result._replace(notes=notes) for result in results]

    def _if_drawn_for_each(self, op: Op, result: Fact) -> Fact:
        """Noise with a row for each example is data too, as a generator's input is."""
        if op.primitive.name not in ("random_bits", "random_split") or op.in_types[0].shape:
            return result
        shape = op.out_types[0].shape
        seed = self._seeds.get(shape[0]) if shape else None
        if seed is None:
            return result
        notes = result.notes._replace(is_data=True)
        return result._replace(location=seed._replace(dim=-len(shape)), notes=notes)


def _after_mixing(op: Op, result: Notes, mixed: Notes) -> Notes:
    """The notes of a result that is made from all the examples of a selected value."""
    if mixed.mixings == MOST_MIXINGS:
        raise UnsupportedError(
            f"The examples are mixed again and again, in {_describe(op)} among others, and each "
            "time would take another pass over the batch."
        )
    mixed_in = result.mixed_in or (_describe(op) if mixed.is_activation else None)
    return result._replace(mixings=max(result.mixings, mixed.mixings + 1), mixed_in=mixed_in)


def _is_worth_keeping(value: Fact, type_: ShapedArray, result: Notes) -> bool:
    """Whether an operand that is in pieces is reason enough for the result to be."""
    if not value.is_selected or value.location is None:
        return False
    if not result.mixings:
        return True
    is_large = type_.size > _SMALL * value.location.length
    return value.notes.is_activation and (is_large or not result.mixed_in)


def _is_layer(op: Op, notes: Notes) -> bool:
    """A function with a custom derivative may close over its weights."""
    return (notes.is_weight or op.kind in primitives.CUSTOM_DERIVATIVES) and _multiplies(op, set())


def _multiplies(op: Op, seen: set[object]) -> bool:
    """Whether it is a matmul or holds one. `seen` has the bodies that were searched in vain."""
    bodies = [body for body in op.bodies if body.jaxpr not in seen]
    seen.update(body.jaxpr for body in bodies)
    return is_matmul(op) or any(_multiplies(inner, seen) for body in bodies for inner in body.ops)


def _refuse_effects(op: Op) -> None:
    """A callback that only prints or logs is run once, at the end."""
    reads_only_arrays = all(type(type_) is ShapedArray for type_ in op.in_types)
    if op.effects and not op.bodies and (op.outputs or not reads_only_arrays):
        raise UnsupportedError(
            f"{_describe(op)} has a side effect, which each microbatch would repeat."
        )


def _refuse_late_layer(matmul: Op, operands: Sequence[Fact]) -> None:
    """Refuse a matmul of weights with examples whose activations have been mixed already."""
    for side in (0, 1):
        notes, other = operands[side].notes, operands[1 - side].notes
        has_rows = matmul.in_types[side].size > contracted_size(matmul)
        if notes.mixed_in and notes.is_data and has_rows and other.is_only_weight:
            raise UnsupportedError(
                f"The examples are mixed in the middle of the network, in {notes.mixed_in}: what "
                f"comes of that goes on to {_describe(matmul)}."
            )


def _refuse_whole_network(op: Op, operands: Sequence[Fact], results: Sequence[Fact]) -> None:
    """A construct that cannot run on pieces may hold a head, but not the network itself."""
    if not op.bodies or any(x.is_selected and x.notes.is_activation for x in operands):
        return
    every = [operand.notes for operand in operands]
    has_examples = any(x.is_data and (x.mixed_in or not x.is_activation) for x in every)
    if has_examples and any(x.is_only_weight for x in every) and _multiplies(op, set()):
        cause = next((x.notes.mixed_in for x in results if x.notes.mixed_in), _describe(op))
        raise UnsupportedError(
            f"The examples may be mixed in {cause}, so the matmuls in {_describe(op)} would need "
            "them all at once."
        )


def has_backward_rule(op: Op, operands: Sequence[Fact]) -> bool:
    """Whether the gradient passes through a backward rule of the user's here."""
    has_rule = op.kind == "custom_vjp" or op.primitive.name == "call_hi_primitive"
    return has_rule and any(operand.is_differentiated for operand in operands)


def check_linear(op: Op) -> None:
    """Refuse a backward rule that cannot be given its cotangent in several parts."""
    if not derivatives.has_linear_rule(op):
        raise UnsupportedError(
            f"The backward rule of {_describe(op)} is not linear, so it needs the whole batch's "
            "gradient at once."
        )


def _describe(op: Op) -> str:
    in_layer = f", in the layer at {op.layer_source}" if op.layer_source else ""
    return f"{op.name or op.primitive.name} at {op.source}{in_layer}"
