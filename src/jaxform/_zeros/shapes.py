"""Running an operation only along the dimensions where some of its operands vary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jaxform.axes import Signature
from jaxform.axes.signatures import Label, Shape


def moved_dims(signature: Signature, source: int, target: int) -> dict[int, int]:
    """For each dimension of one array of an operation, the same dimension of another."""
    places = {label: dim for dim, label in enumerate(signature.labels(target))}
    labelled = enumerate(signature.labels(source))
    return {dim: places[label] for dim, label in labelled if label is not None and label in places}


def varying_labels(signature: Signature, arrays: Mapping[int, Array]) -> set[Label | None]:
    """The labels along which some operands, given by position, are longer than 1."""
    return {
        label
        for i, array in arrays.items()
        for label, length in zip(signature.labels(i), array.shape, strict=True)
        if length != 1
    }


def shrunk_shapes(signature: Signature, varying: set[Label | None]) -> list[Shape]:
    """The shapes of an operation's arrays, with a length of 1 for each label that does not vary."""
    whole, parts = set[Label](), set[Label]()
    for array in range(len(signature.shapes)):
        for dim, label in enumerate(signature.labels(array)):
            if label is None:  # A reshape may merge a constant axis with one that varies.
                parts.update(factor.label for factor in signature.factors(array, dim))
            else:
                whole.add(label)
    constant = whole - parts - varying - signature.reduced - signature.positional
    return signature.resized(dict.fromkeys(constant, 1))


def on_compact(signature: Signature, arrays: Sequence[Array]) -> list[Array]:
    """An operation's results, where every array has a length of 1 wherever it does not vary."""
    shapes = shrunk_shapes(signature, varying_labels(signature, dict(enumerate(arrays))))
    operands = [jnp.broadcast_to(x, shape) for x, shape in zip(arrays, shapes, strict=False)]
    return signature.on_pieces(operands, shapes[signature.operand_count :])
