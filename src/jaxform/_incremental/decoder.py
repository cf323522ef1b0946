"""`incremental`, and the `Decoder` and `Cache` that come of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform import UnsupportedError
from jaxform._common import promotion
from jaxform._common.trees import PyTree, spoilt_unless
from jaxform.axes import arguments
from jaxform.axes.arguments import Arguments, Mapped
from jaxform.graph import Value

from . import running, times
from .inlining import Timeline
from .pieces import NEW, DecoderCall, TimePiece
from .planning import TaskList
from .running import Runner
from .times import NotCausal


def incremental(fn: Callable[..., PyTree], in_axes: PyTree = 0, out_axes: PyTree = 0) -> Decoder:
    """Run a causal function of a whole sequence a few positions at a time, with a derived cache.

    The results of the calls, joined, are those of one call of `fn` on the whole sequence. Masked
    attention keeps its keys and values, a convolution or a shift its last inputs, and a `scan` or a
    cumulative sum its carry. Matmuls that do not depend on the sequence run once, in `init`.

    Args:
        fn: Any JAX function or callable module. It takes positional arguments.
        in_axes: Where each argument has the sequence, or None, as for `jax.vmap`.
        out_axes: The same for the results. One with None must not depend on the sequence.

    Raises:
        UnsupportedError: From `init`, with the line, if `fn` cannot be proved causal.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxform as jf
        >>> decoder = jf.incremental(lambda x: jnp.cumsum(x) / jnp.arange(1, len(x) + 1))
        >>> cache = decoder.init(jnp.zeros(100))
        >>> means, cache = decoder(cache, jnp.array([2.0, 4.0]))
        >>> means, cache = decoder(cache, jnp.array([9.0]))
        >>> means
        Array([5.], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"Expected a function, but got {fn!r}.")
    return Decoder(fn, _Axes(in_axes), _Axes(out_axes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What a `Decoder` keeps from one call to the next.

    Attributes:
        position: How many positions have been read.
        arrays: The keys, values and carries. The float ones may be cast to a narrower dtype.
        length: The most positions that it can read.
    """

    position: Array | np.ndarray
    arrays: tuple[Array, ...]
    length: int = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Axes:
    """`in_axes` or `out_axes`, which may hold dictionaries, as a static field."""

    prefix: PyTree

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self.prefix))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """What `incremental` returns. It is a pytree that holds the function."""

    _fn: Callable[..., PyTree]
    _in_axes: _Axes = dataclasses.field(metadata={"static": True})
    _out_axes: _Axes = dataclasses.field(metadata={"static": True})

    def init(self, *args: PyTree) -> Cache:
        """An empty cache, given the arguments of a call on the whole sequence.

        Only the shapes of those that have the sequence are read, so they may be
        `jax.ShapeDtypeStruct`s.
        """
        given = Arguments(args, self._in_axes.prefix)
        if not isinstance(given.length, int) or given.length < 2:
            raise ValueError(
                f"init takes the whole sequence, to learn how long the cache must be, but "
                f"{given.mapped[0].path} has the length {given.length}."
            )
        derived = _Derived(self, given, given.length)
        # A NumPy position is not traced, so a call in the same `jit` knows that nothing is cached.
        return Cache(np.zeros((), np.int32), derived.first_arrays(), given.length)

    def __call__(self, cache: Cache, *args: PyTree) -> tuple[PyTree, Cache]:
        """The results at the next positions, and the new cache.

        Args:
            cache: From `init`, or from the last call.
            *args: Those of the function, with only the next positions of the sequence.

        Raises:
            ValueError: If that goes past the cache's length. Under `jit` the float results are
                NaN instead, and the signed integers have their dtype's least value.
        """
        if not isinstance(cache, Cache):
            raise TypeError(
                f"A decoder takes a cache first, not a {type(cache).__name__}. Make one with init."
            )
        given = Arguments(args, self._in_axes.prefix)
        position = cache.position
        is_known = not isinstance(position, jax.core.Tracer)
        if jnp.ndim(position):
            raise ValueError("This cache was made under vmap, so call the decoder under vmap too.")
        if not 0 < given.length <= cache.length - (position if is_known else 0):
            raise ValueError(
                f"{given.mapped[0].path} has {given.length} position(s), but the cache has room "
                f"for {cache.length - (position if is_known else 0)} of its {cache.length}. Give "
                "init a longer sequence."
            )
        start = 0 if is_known and position == 0 else jnp.asarray(position)
        call = DecoderCall(start, given.length, cache.length, list(cache.arrays))
        results, end = _Derived(self, given, cache.length).step(call)
        return results, Cache(end, tuple(call.arrays), cache.length)


class _Derived:
    """A function's plan, with the arguments of one call."""

    def __init__(self, decoder: Decoder, given: Arguments, length: int) -> None:
        wholes = [each.resized(length) for each in given.mapped]
        self._program = program = given.stage(decoder._fn, [each.array for each in wholes])
        self._arguments = [
            *(each.array for each in given.mapped),
            *program.arguments[len(wholes) :],
        ]
        outputs = arguments.of_outputs(program, decoder._out_axes.prefix)
        arguments.check_outputs("incremental", outputs, len(program.outputs), length)
        try:
            with promotion.standard():
                self._timeline = Timeline(program.pruned(), [each.location for each in wholes])
            self._results = [*map(self._result, self._timeline.outputs, outputs)]
            self._masks = [*map(self._mask, self._timeline.attentions.bounds.masks)]
            self._plan = TaskList(self._timeline, self._results + self._masks, keeps_costly=True)
        except NotCausal as error:
            raise UnsupportedError(*error.args) from None
        self._runner = Runner(self._timeline.attentions.masks)

    def _result(self, value: Value, axis: Mapped | None) -> TimePiece:
        own = self._timeline.times(value)
        if [time.location for time in own] not in ([], [axis and axis.location]):
            where = f" from {value.producer.op.source}" if value.producer else ""
            dims = [value.type.ndim + time.location.dim for time in own]
            raise UnsupportedError(
                f"A result of shape {value.type.shape}{where} has the sequence in dimension(s) "
                f"{dims}, but out_axes gives {axis and axis.dim}. Each result must have it "
                "once, along a dimension of its own."
            )
        for time in own:
            times.check_not_behind(time)
        return TimePiece.of(value, [(axis and axis.location, NEW)])

    def _mask(self, value: Value) -> TimePiece:
        """The new part of a mask that must not be negative."""
        own = self._timeline.times(value)
        if len(own) > 1:
            raise NotCausal(
                self._timeline.attentions.bounds.masks[value],
                "joins a causal mask to one that may be negative, and so may look ahead. Use &.",
            )
        return TimePiece.of(value, ((time.location, NEW) for time in own))

    @promotion.standard()
    def first_arrays(self) -> tuple[Array, ...]:
        wanted = [TimePiece(store.value) for store in self._plan.stores if store.starts_as_value]
        plan = TaskList(self._timeline, wanted, keeps_costly=False)
        arrays = dict(zip(plan.given, self._arguments, strict=True))
        self._runner.run(plan.tasks, DecoderCall(0, 0, self._timeline.length, []), arrays)
        read = lambda value: running.get(arrays, TimePiece(value))
        return tuple(store.first(read) for store in self._plan.stores)

    @promotion.standard()
    def step(self, call: DecoderCall) -> tuple[PyTree, Array]:
        """The results, and the next position."""
        self._check(call.arrays)
        arrays = dict(zip(self._plan.given, map(jnp.asarray, self._arguments), strict=True))
        self._runner.run(self._plan.tasks, call, arrays)
        end = jnp.asarray(call.position + call.count, jnp.int32)
        for mask in self._masks:  # The proof does not hold, so every later call is spoilt too.
            end = jnp.where(jnp.any(running.get(arrays, mask) < 0), call.length + 1, end)
        results = [jnp.asarray(running.get(arrays, x)) for x in self._results]
        if not call.is_first or self._masks:
            results = [spoilt_unless(end <= call.length, x) for x in results]
        for node in self._timeline.opened[:1]:
            where = f"{node.op.name} at {node.op.source}"
            results = [*map(functools.partial(_underivable, where), results)]
        return self._program.unflatten(results), end

    def _check(self, arrays: Sequence[Array]) -> None:
        wanted, found = [x.shape for x in self._plan.stores], [x.shape for x in arrays]
        if wanted != found:
            raise ValueError(
                f"These arguments need a cache with arrays of the shapes {wanted}, but this one "
                f"has {found}. Call init with arguments that differ only in their length."
            )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _underivable(where: str, x: Array) -> Array:
    return x


@_underivable.defjvp
def _(where: str, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    raise UnsupportedError(
        f"{where} has a custom derivative that cannot run a few positions at a time. Differentiate "
        "the whole function, and not its decoder."
    )
