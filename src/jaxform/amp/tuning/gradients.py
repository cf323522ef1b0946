"""What `tune` compares: a function's results and, if it is a loss, its gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Program, UnsupportedError
from jaxform._common.functions import Flat, of_some
from jaxform._common.trees import is_array, is_inexact, is_key, widened


class Measured(NamedTuple):
    """What one run gives. `gradients` has a list of arrays for each argument of the function."""

    results: list[Array]
    gradients: list[list[Array]]


def results(program: Program, outputs: Sequence[Array]) -> list[Array]:
    """The arrays among a program's results. One that is named "loss" comes first."""
    losses, others = [], []
    for path, x in jax.tree.leaves_with_path(program.unflatten(outputs)):
        if not is_array(x) or is_key(x) or not x.size:
            continue
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if name.lower() == "loss":
            losses.append(x)
        else:
            others.append(x)
    return losses + others


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Which gradients to compare.

    Attributes:
        indices: For each argument that has a gradient, the program's inputs that are its leaves.
    """

    indices: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, program: Program, groups: Sequence[int]) -> Gradients:
        """There are some if the first result is a float scalar, which JAX can differentiate.

        `groups` numbers the argument that each of the program's inputs belongs to.
        """

        def fn(*xs: Array) -> list[Array]:
            return results(program, program(*xs))

        def are_differentiable(*indices: tuple[int, ...]) -> bool:
            try:
                jax.eval_shape(lambda *xs: cls(indices).measure(fn, 1.0, xs), *program.arguments)
            except (ValueError, TypeError, NotImplementedError, UnsupportedError):
                return False
            return True

        types = jax.eval_shape(fn, *program.arguments)
        is_loss = types and types[0].shape == () and jnp.issubdtype(types[0].dtype, jnp.floating)
        if not is_loss:
            return cls(())

        by_argument: dict[int, list[int]] = {}
        for i, (group, x) in enumerate(zip(groups, program.arguments, strict=True)):
            if is_inexact(x):
                by_argument.setdefault(group, []).append(i)
        arguments = tuple(map(tuple, by_argument.values()))
        if are_differentiable(*arguments):
            return cls(arguments)
        return cls(tuple(filter(are_differentiable, arguments)))

    def measure(self, fn: Flat, scale: Array | float, xs: Sequence[Array]) -> Measured:
        """`fn` gives the results. The first is multiplied by `scale` for the backward pass."""
        if not self.indices:
            return Measured(list(fn(*xs)), [])
        varied = [i for group in self.indices for i in group]

        def scaled_loss(arguments: list[list[Array]]) -> tuple[Array, list[Array]]:
            outputs = list(of_some(fn, xs, varied)(*jax.tree.leaves(arguments)))
            return widened(outputs[0]) * scale, outputs

        arguments = [[xs[i] for i in group] for group in self.indices]
        grads, outputs = jax.grad(scaled_loss, has_aux=True)(arguments)
        return Measured(outputs, jax.tree.map(lambda x: widened(x) / scale, grads))
