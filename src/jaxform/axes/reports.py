"""`follow`: where an axis goes in a function, and which lines mix it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence

from jaxform import Op
from jaxform._common.tables import Printable, Table, place
from jaxform._common.trees import PyTree

from .arguments import Arguments
from .following import Digit, Following, Whereabouts


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Printable):
    """What `follow` found. Printing it gives the line of each operation that mixes the axis.

    Attributes:
        mixing: The innermost operations that combine different positions of the axis, or move
            them, or cannot be shown not to. They are in the order in which they run.
        out_axes: For each result, the dimension that holds the axis, or None. It is a tuple if
            there are several, as for attention's scores.
        length: The length of the axis.
    """

    mixing: tuple[Op, ...]
    out_axes: PyTree
    length: int

    def _sections(self) -> Sequence[str | Table]:
        results = f"The results have it at {self.out_axes!r}."
        if self.length == 1:
            return ["The axis has one position, so nothing can mix it. Follow one that has more."]
        if not self.mixing:
            return [f"Nothing mixes the {self.length} positions of the axis. {results}"]
        primitives: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
        for op in self.mixing:
            layer = op.layer_source
            in_layer = f"{place(layer)} ({layer.function})" if layer else ""
            primitives[place(op.source), in_layer, op.scope].append(op.name or op.primitive.name)
        rows = [(*where, ", ".join(dict.fromkeys(names))) for where, names in primitives.items()]
        table = Table(["Line", "in the layer", "scope", "operations"], rows)
        return [f"These lines mix the {self.length} positions of the axis.", table, results]


def follow(fn: Callable[..., PyTree], *args: PyTree, in_axes: PyTree = 0) -> Report:
    """Follow one axis through `fn(*args)`, and report each operation that mixes it.

    If nothing does, each position of the results depends only on that position of the arguments.
    So following the batch shows whether examples leak into one another. Nothing runs, arguments
    may be `jax.ShapeDtypeStruct`s, and no function is refused.

    Args:
        fn: Any JAX function or callable module.
        *args: Its arguments.
        in_axes: Where each argument has the axis, or None, as for `jax.vmap`.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxform import axes
        >>> centre = lambda w, x: (x - x.mean(0)) @ w
        >>> report = axes.follow(centre, jnp.ones((3, 5)), jnp.ones((8, 3)), in_axes=(None, 0))
        >>> [op.primitive.name for op in report.mixing], report.out_axes
        (['reduce_sum'], 0)
    """
    arguments = Arguments(args, in_axes)
    program = arguments.stage(fn, [each.array for each in arguments.mapped])
    body, analysis = program.pruned(), Following()
    inputs = [Whereabouts()] * len(body.inputs)
    for i, each in enumerate(arguments.mapped):
        inputs[i] = Whereabouts(frozenset([Digit(each.location.dim, each.location.run)]))
    outputs = analysis.outputs(body, inputs)
    # Pairing the positions, or shuffling them, is harmless only if that is undone before the end.
    is_scrambled = any(fact.is_scrambled for fact in outputs)
    mixing = []
    for op, operands, results in analysis.walk(body, inputs) if arguments.length != 1 else ():
        scrambles = (
            is_scrambled
            and not analysis.bodies(op, operands)
            and any(fact.is_scrambled for fact in results)
            and not any(fact.is_scrambled for fact in operands)
        )
        if scrambles or analysis.mixes(op, operands):
            mixing.append(op)
    ranks = (v.aval.ndim for v in body.outputs)
    out_axes = program.unflatten([*map(_dimensions, outputs, ranks)])
    return Report(tuple(mixing), out_axes, arguments.length)


def _dimensions(fact: Whereabouts, rank: int) -> int | tuple[int, ...] | None:
    dims = sorted({rank + digit.dim for digit in fact.digits if digit.dim is not None})
    if len(dims) > 1:
        return tuple(dims)
    return dims[0] if dims else None
