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
    """`gradients` has those of each argument's arrays."""

    results: list[Array]
    gradients: list[list[Array]]


def results(program: Program, outputs: Sequence[Array]) -> list[Array]:
    """The arrays among a program's results. One that is named "loss" comes first."""
    pairs = jax.tree.leaves_with_path(program.unflatten(outputs))
    is_other = lambda pair: jax.tree_util.keystr(pair[0][-1:], simple=True).lower() != "loss"
    return [x for _, x in sorted(pairs, key=is_other) if is_array(x) and not is_key(x) and x.size]


@dataclasses.dataclass(frozen=True)
class Gradients:
    """For each argument that has a gradient, the indices of its inputs."""

    indices: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, program: Program, groups: Sequence[int]) -> Gradients:
        """There are some if the first result is a float scalar, which JAX can differentiate."""
        by_argument: dict[int, list[int]] = {}
        for i, (group, x) in enumerate(zip(groups, program.arguments, strict=True)):
            if is_inexact(x):
                by_argument.setdefault(group, []).append(i)
        fn = lambda *xs: results(program, program(*xs))
        first = jax.eval_shape(fn, *program.arguments)[:1]
        if not (first and first[0].shape == () and jnp.issubdtype(first[0].dtype, jnp.floating)):
            return cls(())

        def has_gradient(*indices: tuple[int, ...]) -> bool:
            try:
                jax.eval_shape(lambda *xs: cls(indices).measure(fn, 1.0, xs), *program.arguments)
            except (ValueError, TypeError, NotImplementedError, UnsupportedError):
                return False
            return True

        each = tuple(map(tuple, by_argument.values()))
        return cls(each if has_gradient(*each) else tuple(filter(has_gradient, each)))

    def measure(self, fn: Flat, scale: Array | float, xs: Sequence[Array]) -> Measured:
        """`fn` gives the results. The first is multiplied by `scale` for the backward pass."""
        if not self.indices:
            return Measured(list(fn(*xs)), [])

        def scaled(groups: list[list[Array]]) -> tuple[Array, list[Array]]:
            varied = [i for group in self.indices for i in group]
            outputs = list(of_some(fn, xs, varied)(*jax.tree.leaves(groups)))
            return widened(outputs[0]) * scale, outputs

        grads, outputs = jax.grad(scaled, has_aux=True)([[xs[i] for i in x] for x in self.indices])
        return Measured(outputs, jax.tree.map(lambda x: widened(x) / scale, grads))
