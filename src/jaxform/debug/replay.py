"""Running a program again, to learn where a non-finite result came from.

A clock ticks at each operation that could make one. The program runs with a tag on every element:
first with the time as payload, which gives the origin's time, then with the element's position
for that one time. A last run, with no tags, reads the operands there. No run keeps a history.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxform import Body, Box, Op, Program, Source, materialize, walk
from jaxform._analysis import primitives
from jaxform._common.trees import PyTree

from . import copies, observer, tags
from .observer import Observer, Register, is_float, sharded_like, whole

_OPERANDS = 4


class PlacedOp(NamedTuple):
    """An operation in its place, less the replay's own `jit`. `var` holds the result."""

    var: Any
    primitive: str
    source: Source
    scope: str
    inside: tuple[str, ...]
    inside_kinds: tuple[str, ...]
    in_types: tuple[Any, ...]
    is_sealed: bool
    is_opaque: bool
    shards: int


@dataclasses.dataclass(frozen=True)
class FoundOrigin:
    """The origin is the result of `site`, or else the input with the number `argument`."""

    output: int
    site: PlacedOp | None
    argument: int | None
    kind: int
    index: tuple[int, ...]
    iterations: tuple[int, ...]
    shard: int | None
    backward: bool
    value: Any
    operands: tuple[Any, ...]


class Tagged(Box):
    value: jax.Array
    tag: jax.Array
    type = property(lambda self: jax.typeof(self.value))

    def materialize(self) -> jax.Array:
        return self.value

    def join(self, other: Any) -> tuple[Any, Any]:
        return self, Tagged(other, _tag_of(other))


def _tag_of(x: Array) -> Any:
    if isinstance(x, Tagged):
        return x.tag
    return tags.of_constant(x) if is_float(jax.typeof(x)) else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _payload(shape: tuple[int, ...], shards: int, shard: Any, time: Any, target: Any) -> jax.Array:
    position = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) * shards + jnp.uint32(shard)
    timed = jnp.where(target < 0, jnp.minimum(time, tags.MAX_PAYLOAD), tags.MAX_PAYLOAD)
    return jnp.where(time == target, position, jnp.uint32(timed))


def _varying(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _shard(of: Any = None) -> tuple[Any, int]:
    """The number of this shard, or of the first with the same value `of`, and their count."""
    number: Any = 0
    count = 1
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        index, size = lax.axis_index(axis), lax.axis_size(axis)
        is_shared = of is not None and _varying(index) - _varying(of)
        number, count = number * size + (0 if is_shared else index), count * size
    return number, count


def _depth(place: Op | Body | PlacedOp) -> int:
    return place.inside_kinds.count("loop")


class _Clock(Observer):
    """Keeps the time and the iteration of each loop, in the same way for every run."""

    def note(
        self, op: Op, args: Sequence[Array], results: list[Array], floats: list[int]
    ) -> list[Array]:
        """`floats` lists the floating-point results. Each has its own tick, unless `op` moves."""
        raise NotImplementedError

    def observe(self, op: Op, *args: Any) -> Sequence[Array]:
        if op.primitive.name in primitives.CALLBACKS and not op.outputs:
            return []
        results = self.apply(op, *op.unbox(*args))
        floats = [i for i, type_ in enumerate(op.out_types) if is_float(type_)]
        if floats:
            results = self.note(op, args, results, floats)
            if not tags.is_move(op):
                op.state["time"] += len(floats)
        return results

    def enter(self, op: Op, *args: Array) -> Sequence[Array]:
        if op.kind == "loop":
            start = (op.bodies[0].trips, -1) if op.params.get("reverse") else (-1, 1)
            op.state["loops"] = op.state["loops"].at[_depth(op)].set(jnp.array(start, jnp.int32))
        return op(*args)

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        if body.kind != "loop":
            return super().evaluate(body, *args)
        before, depth = body.state["loops"], _depth(body) - 1
        body.state["loops"] = before.at[depth, 0].add(before[depth, 1])
        outputs = super().evaluate(body, *args)
        if body.role == "test":  # It belongs to the iteration that it precedes.
            body.state["loops"] = before
        return outputs

    def merge_shards(self, before: PyTree, after: PyTree, axes: tuple[Hashable, ...]) -> PyTree:
        seen = jax.tree.map(lambda x: lax.psum(x, axes), after["seen"])
        # Only the shard that was looked for has changed what was seen, which starts at zero.
        was_seen = before["seen"]["count"] > 0
        seen = jax.tree.map(lambda old, new: jnp.where(was_seen, old, new), before["seen"], seen)
        return {**before, "time": lax.pmax(after["time"], axes), "seen": seen}

    def record(self, op: Op, tick: int, **values: object) -> None:
        """Keep `values`, if this is the time and the shard that are looked for."""
        state, (shard, shards) = op.state, _shard()
        hit = (state["time"] + tick == state["target"]) & (shard == state["place"] % shards)
        for name, value in {"count": 1, **values}.items():
            state["seen"][name] = jnp.where(hit, value, state["seen"][name])


class _Follow(_Clock):
    sites: Register

    def note(self, op: Op, args: Sequence[Any], results: list[Any], floats: list[int]) -> list[Any]:
        is_move = tags.is_move(op)
        is_cast = op.primitive.name == "convert_element_type" and is_float(op.in_types[0])
        if (is_move or is_cast) and not any(isinstance(x, Tagged) for x in args):
            return results  # A constant is claimed by the first operation that uses it.
        parts = op.unbox(*args), [*map(_tag_of, args)], results
        inherited = tags.inherit(op, *([*map(whole, part)] for part in parts))
        for tick, i in enumerate(floats):
            tag = inherited[i]
            if not is_move:
                (shard, shards), state = _shard(results[i]), op.state
                payload_here = _payload(
                    results[i].shape, shards, shard, state["time"] + tick, state["target"]
                )
                tag = tags.of_result(whole(results[i]), whole(tag), payload_here, op.backward)
                if apart := _varying(tag) - _varying(results[i]):  # The shards' clocks differ.
                    tag = lax.pmin(tag, tuple(apart))
                name, sealed = op.primitive.name, observer.is_sealed(op)
                is_opaque = "call" in name and not sealed
                where = (
                    op.source,
                    op.scope,
                    op.inside[1:],
                    op.inside_kinds,
                    op.in_types,
                    sealed,
                    is_opaque,
                    shards,
                )
                self.record(op, tick, site=self.sites.number(PlacedOp(op.outputs[i], name, *where)))
            results[i] = Tagged(results[i], sharded_like(tag, results[i]))
        return results

    def unbox_result(self, box: Any) -> Any:
        return box


class _Read(_Clock):
    var: Any
    index: tuple[int, ...]

    def note(
        self, op: Op, args: Sequence[Array], results: list[Array], floats: list[int]
    ) -> list[Array]:
        for tick, i in enumerate(floats):
            if op.outputs[i] is self.var:
                values = [whole(results[i])[self.index]]
                values += [self._there(op, whole(x)) for x in args[:_OPERANDS]]
                values += [0] * (1 + _OPERANDS - len(values))
                stacked = jnp.stack([jnp.asarray(x, complex) for x in values])
                self.record(op, tick, values=stacked, loops=op.state["loops"][:, 0])
        return results

    def _there(self, op: Op, x: Array) -> Any:
        if not isinstance(jax.typeof(x), jax.core.ShapedArray) or not x.size:
            return 0
        if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool):
            return 0
        if op.primitive.name in primitives.ELEMENTWISE:
            return jnp.broadcast_to(x, op.out_types[0].shape)[self.index]
        return x.ravel()[jnp.argmax(jnp.abs(x))]


def locate(program: Program, wanted: Sequence[int]) -> FoundOrigin | None:
    """The origin of a non-finite value in the `wanted` outputs, or None if there is none now."""
    run, sites, inputs = observer.as_function(program), Register(), program.arguments
    depth = 1 + max(map(_depth, walk(run, *inputs)), default=0)

    def state(target: Any, place: Any, **seen: object) -> dict[str, Any]:
        clock = {"time": jnp.int32(len(inputs)), "loops": jnp.zeros((depth, 2), jnp.int32)}
        return {**clock, "target": target, "place": place, "seen": {"count": jnp.int32(0), **seen}}

    @jax.jit
    def follow(target: Any, place: Any, inputs: Sequence[Any]) -> tuple[Any, Any]:
        def tagged(time: int, x: Array) -> Any:
            if not is_float(jax.typeof(x)):
                return x
            tag = tags.of_argument(whole(x), _payload(x.shape, 1, 0, time, target))
            return Tagged(x, sharded_like(tag, x))

        start = state(target, place, site=jnp.int32(0))
        outputs, end = _Follow(sites).with_state(run)(
            start, *map(tagged, range(len(inputs)), inputs)
        )
        boxes = {i: x for i in wanted if isinstance(x := outputs[i], Tagged)}
        each = {i: jnp.min(x.tag, initial=tags.FINITE) for i, x in boxes.items()}
        return each, end["seen"]["site"]

    def least(target: int, place: int) -> tuple[int, int, int]:
        """The least tag, the output that has it, and the site that was seen."""
        each, site = follow(np.int32(target), np.int32(place), copies.independent(inputs))
        tag, output = min(((int(tag), i) for i, tag in each.items()), default=(2**32 - 1, 0))
        return tag, output, int(site)

    _, time, _ = tags.decode(least(-1, 0)[0])
    if time >= tags.MAX_PAYLOAD:
        return None
    tag, output, number = least(time, 0)
    kind, place, backward = tags.decode(tag)
    if place >= tags.MAX_PAYLOAD:
        return None
    if time < len(inputs):
        index = _unravel(place, np.shape(inputs[time]))
        value = np.asarray(materialize(inputs[time]))[index].item()
        return FoundOrigin(output, None, time, kind, index, (), None, False, value, ())
    if any(site.shards > 1 for site in sites.keys()):  # noqa: SIM118
        number = least(time, place)[2]
    site = sites.keys()[number]
    index = _unravel(place // site.shards, site.var.aval.shape)
    blank = {"values": jnp.zeros(1 + _OPERANDS, complex), "loops": jnp.zeros(depth, jnp.int32)}
    read = jax.jit(lambda *args: _Read(site.var, index).with_state(run)(*args)[1]["seen"])
    start = state(jnp.int32(time), jnp.int32(place), **blank)
    seen = jax.device_get(read(start, *copies.independent(inputs)))
    value, *operands = map(_as_python, seen["values"], (site.var.aval, *site.in_types))
    iterations = seen["loops"][: _depth(site)]
    shard = place % site.shards if "shard" in site.inside_kinds else None
    where = index, tuple(iterations.tolist()), shard
    return FoundOrigin(output, site, None, kind, *where, backward, value, tuple(operands))


def _unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))


def _as_python(value: Any, type_: ShapedArray) -> Any:
    dtype = getattr(type_, "dtype", None)
    for kind, convert in ((jnp.floating, float), (jnp.integer, int), (jnp.bool_, bool)):
        if dtype is not None and jnp.issubdtype(dtype, kind):
            return convert(value.real)
    return complex(value) if is_float(type_) else None
