"""`custom_inverse`: a function with an inverse of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import walk
from jaxform._analysis import primitives
from jaxform._common import trees
from jaxform._common.trees import PyTree

from .api import inverse
from .cells import NonInvertibleError, as_arrays
from .marked import Rule, custom_inverse_p

Function = Callable[..., PyTree]


def _log_determinant(f_inv: Function, y: Array) -> Any:
    """From the whole Jacobian, unless the function is seen to be elementwise."""
    is_light = lambda op: (
        op.primitive.name in primitives.ELEMENTWISE or op.kind in primitives.RUN_ONCE
    )
    ops = list(walk(f_inv, y))
    is_reverse = any(op.kind == "custom_vjp" for op in ops)  # It has no other mode.
    if all(is_light(op) or not any(t.ndim for t in op.in_types) for op in ops):
        ones = jnp.ones_like(y)
        slope = jax.vjp(f_inv, y)[1](ones)[0] if is_reverse else jax.jvp(f_inv, (y,), (ones,))[1]
        return jnp.log(jnp.abs(slope))
    jacobian = (jax.jacrev if is_reverse else jax.jacfwd)(f_inv)(y)
    return jnp.linalg.slogdet(jacobian.reshape(y.size, y.size))[1]


class custom_inverse:
    """A decorator that lets a function be given its own inverse, as `jax.custom_jvp` does a rule.

    Until it is given one, the function is inverted as any other.
    """

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f)
        self._f = f
        self._make_rule: Callable[..., Function] | None = None

    def def_inverse_unary(
        self, f_inv: Function | None = None, f_ildj: Function | None = None
    ) -> Any:
        """Define the inverse of a function from one array to one array.

        Args:
            f_inv: The inverse. By default it is worked out.
            f_ildj: Gives `log |det J|` of the inverse at a result, in total or for each element.
                By default it comes from differentiating the inverse.
        """

        def make_rule(args: Sequence[Array], arguments: Function, results: Function) -> Function:
            if len(args) != 1 or not hasattr(args[0], "shape"):
                raise TypeError(
                    f"{self._name} takes more than one array, so use def_inverse_and_ildj."
                )

            def solve(
                kwargs: Any,
                inputs: Sequence[Array],
                outputs: Sequence[Array],
                shares: Any,
                ildj: bool,
            ) -> Any:
                (y,), (before,) = outputs, shares
                undo = functools.partial(f_inv or inverse(self._f, args[0]), **kwargs)
                if not ildj:
                    return [undo(y)], [None]
                log_det = f_ildj(y, **kwargs) if f_ildj else _log_determinant(undo, y)
                return [undo(y)], [
                    before + log_det
                    if jnp.shape(log_det) == y.shape
                    else before.sum() + jnp.sum(log_det)
                ]

            return solve

        self._make_rule = make_rule
        return f_inv

    def def_inverse_and_ildj(self, f_ildj: Function) -> Function:
        """Define the inverse of any function, as `(invals, outvals, out_ildjs) -> (invals, ildjs)`.

        `invals` is the tuple of arguments, with None for each array that is not known yet.
        `out_ildjs` is shaped like the results: the new `ildjs` must include it. The rule may raise
        `NonInvertibleError`, and is then called again when more is known.
        """

        def make_rule(args: Sequence[Array], arguments: Function, results: Function) -> Function:
            structure = jax.tree.structure(args)
            arrays = [i for i, x in enumerate(jax.tree.leaves(args)) if hasattr(x, "shape")]

            def solve(
                kwargs: Any,
                inputs: Sequence[Array],
                outputs: Sequence[Array],
                shares: Any,
                ildj: bool,
            ) -> Any:
                solved = f_ildj(arguments(inputs), results(outputs), results(shares), **kwargs)
                is_bare = lambda part: len(args) == 1 and not isinstance(part, tuple | list)
                flat = (structure.flatten_up_to((p,) if is_bare(p) else tuple(p)) for p in solved)
                return [[part[i] for i in arrays] for part in flat]

            return solve

        self._make_rule = make_rule
        return f_ildj

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "the function")

    def __call__(self, *args: Array, **kwargs: PyTree) -> Any:
        result = self._f(*args, **kwargs)
        if self._make_rule is None:
            return result
        args, result = as_arrays((args, result))
        (inputs, arguments), (outputs, results) = trees.partition(args), trees.partition(result)
        (known, keywords), count = trees.partition(kwargs), len(inputs)
        examples = arguments([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs])
        rule_fn = self._make_rule(examples, arguments, results)

        def solve(given: Any, *rest: Any) -> Any:
            if any(x is None for x in given[count:]):
                raise NonInvertibleError
            solved = rule_fn(keywords(given[count:]), given[:count], *rest)
            return [[*part, *[None] * (len(given) - count)] for part in solved]

        operands, rule = (*outputs, *inputs, *known), Rule(self._name, solve)
        return results(custom_inverse_p.bind(*operands, count=len(outputs), rule=rule))
