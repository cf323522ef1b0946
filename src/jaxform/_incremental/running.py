"""Doing the tasks of a plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxform._common.functions import in_scopes
from jaxform._common.meshes import sharded_as
from jaxform.graph import Node

from . import prefixes
from .attention import KeyReductions, ProvenValue
from .bounds import Place, Placed
from .pieces import DecoderCall, Keys, Span, Task, TimePiece, along
from .planning import is_constant

Arrays = dict[TimePiece, Array]


@dataclasses.dataclass(frozen=True)
class Runner:
    """`masks` are those of `KeyReductionss`."""

    masks: Mapping[Placed, ProvenValue]

    def run(self, tasks: Sequence[Task], call: DecoderCall, arrays: Arrays) -> None:
        """Add the tasks' outputs to `arrays`."""
        for attention in dict.fromkeys(filter(None, (task.attention for task in tasks))):
            tasks = self._on_a_prefix(tasks, attention, call)
        self._in_order(tasks, call, arrays)

    def _in_order(self, tasks: Sequence[Task], call: DecoderCall, arrays: Arrays) -> None:
        for task in tasks:
            with _in_place_of(task.node):
                results = task.run(call, *(get(arrays, x) for x in task.inputs))
                for piece, x in zip(task.outputs, results, strict=True):
                    is_own_shape = piece.store is None
                    arrays[piece] = self._finished(piece, call, x) if is_own_shape else x

    def _finished(self, piece: TimePiece, call: DecoderCall, x: Array) -> Array:
        """A piece with its value's sharding, and if it is a mask, with the empty slots hidden."""
        x = sharded_as(x, piece.value.type)
        queries = [Place(at, cut.offset) for at, cut in piece.cuts if isinstance(cut, Span)]
        keys = [(at, cut) for at, cut in piece.cuts if isinstance(cut, Keys)]
        if not queries or not keys:
            return x
        ((at, cut),) = keys
        mask = self.masks.get(Placed(piece.value, queries[0], Place(at, cut.before + cut.offset)))
        if mask is None:
            return x
        slots = call.slots(cut.attention.window)
        if slots.is_filled is None or (slots.are_later and not mask.spreads_nan):
            return x
        is_filled = jnp.pad(slots.is_filled, (cut.before, cut.after), constant_values=True)
        return jnp.where(along(is_filled, at, x.ndim), x, _number(mask.fill, x.dtype))

    def _on_a_prefix(
        self, tasks: Sequence[Task], attention: KeyReductions, call: DecoderCall
    ) -> Sequence[Task]:
        """The tasks, with those of one attention made into one that skips the empty slots."""
        members = prefixes.members(tasks, attention)
        ladder = prefixes.Ladder.of(members, attention, call)
        if ladder is None:
            return tasks
        made = {x for task in members for x in task.outputs}
        others = [task for task in tasks if not any(task is x for x in members)]
        inputs = [*dict.fromkeys(x for task in members for x in task.inputs if x not in made)]
        # Any piece at the queries alone may be a result of the function.
        outputs = [x for task in members for x in task.outputs if x.attention is None]

        def branch(prefix: int, *operands: Array) -> list[Array]:
            arrays = dict(zip(inputs, operands, strict=True))
            self._in_order(members, dataclasses.replace(call, prefix=prefix), arrays)
            return [arrays[x] for x in outputs]

        def run(call: DecoderCall, *operands: Array) -> list[Array]:
            return ladder.switch(
                call, [functools.partial(branch, n) for n in ladder.sizes], operands
            )

        place = next(i for i, task in enumerate(tasks) if task is members[-1]) + 1 - len(members)
        return [*others[:place], Task(inputs, outputs, run), *others[place:]]


def get(arrays: Arrays, piece: TimePiece) -> Array:
    return piece.value.constant if is_constant(piece) else arrays[piece]  # type: ignore[return-value]


@contextlib.contextmanager
def _in_place_of(node: Node | None) -> Iterator[None]:
    """The line and the scopes of a node, which errors, reports and `keep` go by."""
    if node is None:
        yield
        return
    with node.op.at_source(), in_scopes([*node.calls, node]):
        yield


def _number(fill: float, dtype: jax.typing.DTypeLike) -> Array:
    """A fill stays finite if it was, so that a query which sees no key gives no NaN."""
    if jnp.issubdtype(dtype, jnp.floating) and fill > -jnp.inf:
        fill = max(fill, float(jnp.finfo(dtype).min))
    return jnp.asarray(fill, dtype)
