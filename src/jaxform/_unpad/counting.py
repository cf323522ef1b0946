"""`live_rows`: counting the rows of a batch that a function needs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxform import Body, Op, stage
from jaxform._common import promotion, trees
from jaxform._common.tables import place
from jaxform._common.trees import PyTree

from .groups import Analysis, Group, Reading
from .sizes import GroupReport, LiveRows, Size

# So many of the latest functions and shapes are remembered.
_REMEMBERED = 16
# Each has a counter, and the index among the call's leaves of each input of its program.
_COUNTERS: collections.OrderedDict[Hashable, tuple[_RowCounter, list[int]]] = (
    collections.OrderedDict()
)


def live_rows(fn: Callable[..., PyTree], *args: PyTree) -> LiveRows:
    """Count the rows of `fn(*args)` that a result can depend on, for `unpad`.

    A row is a token, an edge or whatever else a layer's matmul is applied to. Which are live
    follows from the function's own masks, such as `losses * mask`, `where`, or an attention mask.
    Each count is rounded up to a short ladder of sizes, so that similar batches share a program.
    Printing the result gives each size with its source line.

    Like `jax.jit`, it traces a function once for each set of shapes, so it is quick in a loop.

    Args:
        fn: Any JAX function or callable module, such as a loss.
        *args: Its arguments. Only what the masks depend on is computed, so the parameters may be
            `jax.ShapeDtypeStruct`s.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> loss = lambda w, x, mask: jnp.where(mask, jnp.tanh(x @ w).sum(1), 0).sum()
        >>> args = jnp.ones((4, 4)), jnp.ones((100, 4)), jnp.arange(100) < 30
        >>> jf.live_rows(loss, *args).sizes
        (Size(computed=32, length=100),)
    """
    leaves, structure = jax.tree.flatten((fn, args))
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        raise TypeError(
            "live_rows needs values to count, but an argument is traced. Call it outside jit and "
            "grad, or give a jax.ShapeDtypeStruct in place of an array that is no mask."
        )
    key = _key(structure, leaves)
    if key in _COUNTERS:
        _COUNTERS.move_to_end(key)
        counter, positions = _COUNTERS[key]
        return counter([leaves[i] for i in positions])
    program = stage(fn, *args)
    counter = _RowCounter(program, program.arguments)
    by_identity = {id(x): i for i, x in enumerate(leaves)}
    # If one array is given twice, it cannot be told which leaf each input is.
    is_plain = len({*map(id, program.arguments)} & by_identity.keys()) == len(program.arguments)
    if key is not None and is_plain:
        _COUNTERS[key] = counter, [by_identity[id(x)] for x in program.arguments]
        if len(_COUNTERS) > _REMEMBERED:
            _COUNTERS.popitem(last=False)
    return counter(program.arguments)


def _key(structure: Hashable, leaves: Sequence[object]) -> Hashable:
    """All that a trace depends on, or None if that cannot be hashed."""
    described = (
        (x.shape, x.dtype, trees.is_array(x)) if trees.is_array_or_type(x) else (type(x), x)  # type: ignore[attr-defined]
        for x in leaves
    )
    key = structure, *described
    try:
        hash(key)
    except TypeError:
        return None
    return key


class _RowCounter:
    """Counts the live rows of one program, for any batch of the same shapes."""

    def __init__(self, program: Body, arguments: Sequence[Array | jax.ShapeDtypeStruct]) -> None:
        types = [v.aval for v in program.inputs]
        if not all(isinstance(length, int) for type_ in types for length in type_.shape):
            raise ValueError("live_rows counts rows, so it needs numbers for symbolic shapes.")
        # An array on an Explicit mesh could be read only with a sharding for each new operation.
        self._readable = frozenset(
            i
            for i, x in enumerate(arguments)
            if trees.is_array(x) and not types[i].sharding.mesh.explicit_axes
        )
        # The program is staged again on types, so that it does not keep the arguments alive.
        body = stage(lambda *args: program(*args), *trees.structs(types)).pruned()
        self._counting = functools.cache(functools.partial(_Counting, body))

    def __call__(self, arguments: Sequence[Array]) -> LiveRows:
        reading = Reading(self._readable, self._readable)
        counting = self._counting(reading)
        counts = counting(arguments)
        # A float with no zeros hides nothing, and may well be a weight that is differentiated.
        pairs = zip(counting.relied_on, counts.have_zeros, strict=True)
        float_masks = frozenset().union(*(each for each, has_zeros in pairs if has_zeros))
        runs = max((_runs(arguments[i]) for i in counting.read), default=1)
        reading = Reading(self._readable, float_masks, runs)
        if runs > 1 or float_masks != frozenset().union(*counting.relied_on):
            counting = self._counting(reading)
            counts = counting(arguments)
        lengths = zip(counts.most_in_a_run, counting.lengths, strict=True)
        sizes = tuple(Size.of(int(most), runs, length) for most, length in lengths)
        totals = zip(counting.lines, counts.total, strict=True)
        lines = tuple(line._replace(live=int(total)) for line, total in totals)
        return LiveRows(sizes, reading, lines)


class _Counts(NamedTuple):
    """For each group, its live rows. For each float that might be a mask, whether it has zeros."""

    most_in_a_run: list[Array]
    total: list[Array]
    have_zeros: list[Array]


class _Counting:
    """The small program that counts, for one way of reading the arguments.

    Attributes:
        read: The indices of the arguments that it needs.
    """

    def __init__(self, body: Body, reading: Reading) -> None:
        @promotion.standard()
        def count(*args: Array) -> _Counts:
            analysis = Analysis(body, args, reading)
            self.lengths = [group.length for group in analysis.groups]
            self.lines = [*map(_line, analysis.groups)]
            self.relied_on = [reliance.arguments for reliance in analysis.reliances]
            each_run = [*map(_live_in_each_run, analysis.groups)]
            have_zeros = [reliance.has_zeros for reliance in analysis.reliances]
            return _Counts([x.max() for x in each_run], [x.sum() for x in each_run], have_zeros)

        types = trees.structs(v.aval for v in body.inputs)
        program = stage(count, *types)
        pruned = program.pruned()
        atoms = (*pruned.outputs, *(v for op in pruned.ops for v in op.inputs))
        read = {v for v in atoms if type(v) is not Literal}
        self.read = [i for i, v in enumerate(pruned.inputs) if v in read]

        @jax.jit
        def run(arrays: dict[int, Array]) -> _Counts:
            # XLA drops the zeros that stand for the other arguments.
            args = (arrays[i] if i in arrays else jnp.zeros_like(t) for i, t in enumerate(types))
            return program.unflatten(pruned(*args))

        self._run = run

    def __call__(self, arguments: Sequence[Array]) -> _Counts:
        return jax.device_get(self._run({i: arguments[i] for i in self.read}))


def _live_in_each_run(group: Group) -> Array:
    if group.is_live is None:
        return jnp.full(1, group.length)
    return group.is_live.sum(1)


def _runs(x: Array) -> int:
    """Among how many devices an array's first dimension is split."""
    if not isinstance(x, Array) or not x.ndim or not x.size:
        return 1
    return x.shape[0] // x.sharding.shard_shape(x.shape)[0]


def _line(group: Group) -> GroupReport:
    causes = (use.demand.cause for use in group.layers if use.demand.cause)
    return GroupReport(group.source, len(group.layers), 0, _describe(next(causes, None)))


def _describe(op: Op | None) -> str:
    if op is None:
        return ""
    in_layer = f", in the layer at {place(op.layer_source)}" if op.layer_source else ""
    return f"{op.name or op.primitive.name} at {place(op.source)}{in_layer}"
