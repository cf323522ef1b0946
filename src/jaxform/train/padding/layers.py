"""The two transforms that go around the loss: one counts its live rows, and one packs them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform import Body, Op, Transform, markers, rule
from jaxform._common.trees import PyTree
from jaxform._unpad.groups import Analysis, Group, Reading
from jaxform._unpad.sizes import Size
from jaxform._unpad.transform import Unpad, analysed

Function = Callable[..., PyTree]


class Layers(NamedTuple):
    """What is known of a group of layers before any batch is read. It names the group too.

    Attributes:
        number: Its place among the groups of its function.
        runs: Among how many devices its `length` rows are split.
        work: The FLOPs of its forward pass.
        has_mask: Whether any of its rows can be dead.
        is_fixed: Whether the same rows are dead in every batch.
    """

    number: int
    source: str
    length: int
    runs: int
    work: int
    has_mask: bool
    is_fixed: bool

    @classmethod
    def of(cls, groups: Sequence[Group], runs: int) -> list[Layers]:
        return [
            cls(i, str(x.source), x.length, runs, x.work, x.is_live is not None, not x.arguments)
            for i, x in enumerate(groups)
        ]


# How many rows to compute for each group that is packed.
Sizes = tuple[tuple[Layers, int], ...]


@dataclasses.dataclass(frozen=True)
class Padding:
    """What a step does about padding.

    Attributes:
        found: If it is given, the step only counts, and each group is added to it.
        runs: Among how many devices the compiler splits the batch that the loss sees.
    """

    sizes: Sizes = ()
    found: dict[Layers, None] | None = None
    runs: int = 1

    def wrap(self, fn: Function, data: Function) -> Function:
        """`data` takes the function's arguments, and gives those that masks may come from."""
        if self.found is None and not self.sizes:
            return fn

        @functools.wraps(fn, updated=())  # `keep` needs the parameters' names.
        def wrapped(*args: PyTree, **options: PyTree) -> PyTree:
            reader = _BatchReader(frozenset(map(id, jax.tree.leaves(data(*args)))), self.runs)
            if self.found is None:
                return Pack(reader, dict(self.sizes))(fn)(*args, **options)
            return Count(reader, self.found.setdefault)(fn)(*args, **options)

        return wrapped


class _BatchReader(NamedTuple):
    """A batch is never differentiated, so the zeros of any of its floats count as a mask."""

    identities: frozenset[int]
    runs: int

    def __call__(self, args: Sequence[Array]) -> Reading:
        readable = frozenset(i for i, x in enumerate(args) if id(x) in self.identities)
        return Reading(readable, readable, self.runs)


class Pack(Unpad):
    reader: _BatchReader
    computed: Mapping[Layers, int]

    def reading(self, args: Sequence[Array]) -> Reading:
        return self.reader(args)

    def sizes(self, groups: Sequence[Group]) -> list[Size]:
        every = Layers.of(groups, self.reader.runs)
        return [Size(self.computed.get(x, x.length), x.length) for x in every]


class _Counted(jax.debug.DebugEffect):
    """It keeps JAX from dropping a count, which nothing reads."""


_COUNTED = _Counted()


def _batched(
    args: Sequence[Array], axes: Sequence[int | None], **params: object
) -> tuple[Sequence[Array], Sequence[int | None]]:
    return _count_p.bind(*args, **params), axes


_count_p = markers.marker("live_rows", _batched, lambda **_: {_COUNTED})


class Count(Transform):
    """Marks how many rows are live in each run of each group. The results are only zeros."""

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    reader: _BatchReader
    note: Callable[[Layers], None]

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        analysis: Analysis = analysed(body, args, self.reader(args))
        every = Layers.of(analysis.groups, self.reader.runs)
        for layers, group in zip(every, analysis.groups, strict=True):
            self.note(layers)
            if group.is_live is not None:
                _count_p.bind(group.is_live.sum(1, jnp.int32), count=1, layers=layers)
        return [lax.full_like(v.aval, 0) for v in body.outputs]


class Largest(Transform):
    """Its state has the largest count so far for each group, in any run of any microbatch."""

    @rule(_count_p)
    def count(self, op: Op, counts: Array) -> list[Array]:
        layers = op.params["layers"]
        op.state = op.state | {layers: jnp.maximum(op.state[layers], counts.max())}
        return [counts]

    def merge_shards(self, before: PyTree, after: PyTree, axes: tuple[str, ...]) -> PyTree:
        return lax.pmax(after, axes)
