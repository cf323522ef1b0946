"""`restrict`: a function on a selection of one axis."""

from __future__ import annotations

from collections.abc import Callable

from jax import Array

from jaxform import UnsupportedError
from jaxform._common.functions import wrapping
from jaxform._common.trees import PyTree, has_inexact_dtype

from . import arguments, programs
from .arguments import Arguments
from .pieces import OnMixing
from .policies import Fact, Policy
from .scheduling import Exchange
from .selections import Selection


def restrict(
    fn: Callable[..., PyTree],
    selection: Selection,
    length: int,
    *,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    on_mixing: OnMixing | None = None,
) -> Callable[..., PyTree]:
    """A function from the pieces of `fn`'s arguments to the pieces of its results.

    `fn` is traced on the whole axis, and its own equations are then run on the selection. So a
    piece of a result is exactly what the whole call has there, also where `fn` uses the axis's
    length, a table of positions, a random draw or a custom derivative.

    Args:
        fn: Any JAX function or callable module. It takes positional arguments.
        selection: The positions to compute, as a `Block` or as `Indices`.
        length: The length of the whole axis.
        in_axes: Where each argument has the axis, or None, as for `jax.vmap`.
        out_axes: The same for the results. One with None is computed whole.
        on_mixing: Called as `on_mixing(exchange, part)` wherever `fn` needs more of the axis than
            the selection. It gives the total that the `Exchange` describes.

    Raises:
        UnsupportedError: When it is called, if `fn` mixes the axis and there is no `on_mixing`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxform import axes
        >>> weigh = lambda x: x * jnp.arange(len(x))
        >>> block = axes.Block(start=4, size=2)
        >>> axes.restrict(weigh, block, 8)(block.take(jnp.ones(8)))
        Array([4., 5.], dtype=float32)
    """
    if not isinstance(selection, Selection):
        raise TypeError(f"restrict takes a Block or Indices as its selection, not {selection!r}.")

    def on_selection(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        given = Arguments(args, in_axes)
        if given.length != selection.count(length):
            raise ValueError(
                f"The selection has {selection.count(length)} positions, but "
                f"{given.mapped[0].path} has {given.length}. Pass its piece, from selection.take."
            )
        wholes = [each.resized(length) for each in given.mapped]
        program = given.stage(fn, [each.array for each in wholes])
        outputs = arguments.of_outputs(program, out_axes)
        arguments.check_outputs("restrict", outputs, len(program.outputs), length)

        inputs = [Fact(None, is_differentiated=has_inexact_dtype(v.aval)) for v in program.inputs]
        for i, each in enumerate(wholes):
            inputs[i] = inputs[i]._replace(location=each.location, is_selected=True)
        locations = tuple(each and each.location for each in outputs)
        plan = programs.planner(Policy(None), selection)
        restricted = programs.Restricted(program.pruned(), inputs, locations, selection, plan)
        arrays = [*(each.array for each in given.mapped), *program.arguments[len(wholes) :]]
        return program.unflatten(restricted(selection, arrays, on_mixing or _refuse))

    return wrapping(fn, on_selection)


def _refuse(exchange: Exchange, part: Array) -> Array:
    op = exchange.op
    if op is None:
        cause = "out_axes does not say where a result has the axis"
    else:
        cause = f"{op.name or op.primitive.name} at {op.source} mixes the axis"
    raise UnsupportedError(
        f"{cause}, so the selection is not enough to compute it. Pass on_mixing to supply the "
        "rest. jaxform.axes.follow lists every such line."
    )
