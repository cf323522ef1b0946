"""`custom_inverse`: a function with an inverse of the user's own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxform import Op, walk
from jaxform._common import markers, primitives, trees

from .cells import Cell, NonInvertibleError, is_whole

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """`solve(inputs, outputs, shares, ildj)` gives inputs and their shares, all as flat lists."""

    name: str
    solve: Function

    def __repr__(self) -> str:
        return self.name


def _batch(args: Sequence[Any], axes: Sequence[Any], *, count: int, rule: _Rule) -> tuple[Any, Any]:
    def solve(*arrays: Any) -> Any:
        return jax.vmap(lambda *lane: rule.solve(*lane, arrays[-1]))(*arrays[:-1])

    lanes = markers.lanes_first(args, axes)
    return custom_inverse_p.bind(*lanes, count=count, rule=_Rule(rule.name, solve)), [0] * count


# Its operands are a call's results, then its arguments. Other transforms see the call as it is.
custom_inverse_p = markers.marker("custom_inverse", _batch, lambda **_: set())


def rule(op: Op, operands: list[Any], results: list[Any], ildj: bool) -> Any:
    count = len(results)
    if not all(map(is_whole, results)) or all(map(is_whole, operands[count:])):
        return operands, operands[:count]
    inputs = [cell.value if is_whole(cell) else None for cell in operands[count:]]
    outputs, shares = [cell.value for cell in results], [cell.shares for cell in results]
    try:
        found = op.params["rule"].solve(inputs, outputs, shares, ildj)
    except NonInvertibleError:
        return None
    except jax.errors.UnexpectedTracerError as error:
        raise TypeError(
            f"The custom inverse of {op.params['rule']}, called at {op.source}, closes over a "
            "value that was computed in the function being inverted. Pass that value to the "
            "function as a keyword: its inverse then gets it too."
        ) from error
    learnt: list[Any] = [None] * count
    for value, share, type_ in zip(*found, op.in_types[count:], strict=True):
        if value is not None and jnp.shape(value) != type_.shape:
            raise TypeError(
                f"The custom inverse of {op.params['rule']}, called at {op.source}, gave an array "
                f"of shape {jnp.shape(value)} for an argument of shape {type_.shape}."
            )
        is_found = value is not None
        learnt.append(
            Cell(jnp.asarray(value, type_.dtype), None, _spread(share, type_)) if is_found else None
        )
    return learnt, results


def _spread(share: Any, type_: Any) -> Any:
    """Shares for each element, from those or from their total."""
    if share is None or jnp.shape(share) == type_.shape:
        return share
    return jnp.full(type_.shape, jnp.sum(share) / max(type_.size, 1))


def _log_determinant(f_inv: Function, y: Any) -> Any:
    """From the whole Jacobian, unless the function is seen to be elementwise."""
    light = primitives.ELEMENTWISE | primitives.CALLS | primitives.CUSTOM_DERIVATIVES
    ops = list(walk(f_inv, y))
    is_reverse = any(op.primitive.name == "custom_vjp_call" for op in ops)  # It has no other mode.
    if all(op.primitive.name in light or not any(t.ndim for t in op.in_types) for op in ops):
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

        def make_rule(args: Any, arguments: Function, results: Function) -> Function:
            if len(args) != 1 or not hasattr(args[0], "shape"):
                raise TypeError(
                    f"{self._name} takes more than one array, so use def_inverse_and_ildj."
                )

            def solve(kwargs: Any, inputs: Any, outputs: Any, shares: Any, ildj: bool) -> Any:
                (y,), (before,) = outputs, shares
                undo = functools.partial(f_inv or _automatic(self._f, args[0]), **kwargs)
                if not ildj:
                    return [undo(y)], [None]
                own = f_ildj(y, **kwargs) if f_ildj else _log_determinant(undo, y)
                return [undo(y)], [
                    before + own if jnp.shape(own) == y.shape else before.sum() + jnp.sum(own)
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

        def make_rule(args: Any, arguments: Function, results: Function) -> Function:
            structure = jax.tree.structure(args)
            arrays = [i for i, x in enumerate(jax.tree.leaves(args)) if hasattr(x, "shape")]

            def solve(kwargs: Any, inputs: Any, outputs: Any, shares: Any, ildj: bool) -> Any:
                found = f_ildj(arguments(inputs), results(outputs), results(shares), **kwargs)
                is_bare = lambda part: len(args) == 1 and not isinstance(part, tuple | list)
                flat = (structure.flatten_up_to((p,) if is_bare(p) else tuple(p)) for p in found)
                return [[part[i] for i in arrays] for part in flat]

            return solve

        self._make_rule = make_rule
        return f_ildj

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "the function")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._f(*args, **kwargs)
        if self._make_rule is None:
            return result
        args, result = as_arrays((args, result))
        (inputs, arguments), (outputs, results) = trees.partition(args), trees.partition(result)
        (known, keywords), count = trees.partition(kwargs), len(inputs)
        examples = arguments([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs])
        own = self._make_rule(examples, arguments, results)

        def solve(given: Any, *rest: Any) -> Any:
            if any(x is None for x in given[count:]):
                raise NonInvertibleError
            found = own(keywords(given[count:]), given[:count], *rest)
            return [[*part, *[None] * (len(given) - count)] for part in found]

        operands, rule = (*outputs, *inputs, *known), _Rule(self._name, solve)
        return results(custom_inverse_p.bind(*operands, count=len(outputs), rule=rule))


def as_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, tree)


def _automatic(f: Function, example: Any) -> Function:
    from .api import inverse  # It needs this module's rule.

    return inverse(f, example)
