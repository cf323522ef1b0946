"""The transform that plants and reaps.

Its state has a list of arrays for each name, under one of these:

- "plants": what takes the place of a sown value.
- "feeds": the rows that are still to be planted, for mode "append".
- "last": the latest value reaped.
- "rows": the values reaped so far, for mode "append".

Under "going" it has the lanes that are still running, in a `while` loop under `vmap`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from jaxform import Body, Op, Transform, UnsupportedError
from jaxform._common.trees import PyTree

from . import plants, selections, survey
from .selections import BranchSelection
from .sowing import sow_p
from .survey import Crop, Filter, Path, show

_UNCHANGED = Transform()
_PARTS = ("plants", "feeds", "last", "rows")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class FinalSurvey:
    """Carries the survey of the whole function out, in the final state."""

    crops: dict[Path, Crop]


def _zeros(crop: Crop, *rows: int) -> list[jax.Array]:
    def zeros(type_: ShapedArray) -> jax.Array:
        where = type_.sharding and type_.sharding.update(
            spec=jax.P(*[None] * len(rows), *type_.sharding.spec)
        )
        return jnp.zeros(rows + type_.shape, type_.dtype, out_sharding=where)

    return [*map(zeros, crop.types)]


def _where(chosen: jax.Array, new: Sequence[Any], old: Sequence[Any]) -> list[jax.Array]:
    """`chosen` is a scalar, or has the leading axes that `vmap` added."""
    widened = lambda x: (
        jnp.expand_dims(chosen, range(chosen.ndim, x.ndim)) if chosen.ndim else chosen
    )
    return [jnp.where(widened(x), x, y) for x, y in zip(new, old, strict=True)]


def _append(rows: Sequence[Any], more: Sequence[Any]) -> list[jax.Array]:
    return [jnp.concatenate([a, b]) if len(a) else b for a, b in zip(rows, more, strict=True)]


class _Lanes:
    """Gives a `BranchSelection`'s branches one state, and then each lane its own branch's."""

    def __init__(self, crops: dict[Path, Crop]) -> None:
        self._crops = crops
        self._states: list[Any] = []

    def start(self, op: Op, index: Array, number: Any) -> Any:
        self._index = index
        self._states.append(op.state)
        op.state = jax.tree.map(lambda x: x, self._states[0])
        return op(index, number)

    def end(self, op: Op, *args: Array) -> Any:
        for number, earlier in enumerate(self._states[1:]):
            for path in self._crops.keys() & op.state["last"].keys():
                pair = earlier["last"][path], op.state["last"][path]
                op.state["last"][path] = _where(self._index == number, *pair)
            for path in self._crops.keys() & op.state["rows"].keys():
                pair = earlier["rows"][path], op.state["rows"][path]
                op.state["rows"][path] = _where((self._index == number)[None], *pair)
        return op(*args)


class Harvest(Transform):
    """One harvest.

    Attributes:
        reaps: Whether it takes the sows that it does not plant, or leaves them in the program.
        gathered: In the body of a `shard_map`, the axes that each name is stacked along.
        planted: In a custom derivative, the names that its function has plants for.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    wanted: Filter
    reaps: bool
    gathered: tuple[tuple[Path, tuple[Any, ...]], ...] = ()
    planted: frozenset[Path] = frozenset()

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        if body.role == "function":
            return self._function(body, args)
        if self.gathered:
            return self._shard(body, args)
        if body.role in ("jvp", "fwd"):
            for path in self.planted:
                raise UnsupportedError(
                    f"{show(path)} is planted inside a function with a custom derivative. Its rule "
                    "knows nothing of the plant, so the function cannot be differentiated in its "
                    "arguments. Sow the value outside it, or stop the arguments' gradients."
                )
        outputs = self._run(body, args)
        if body.role == "test" and outputs[0].shape and body.state["going"] is not None:
            body.state["going"] = outputs[0]
        return outputs

    def merge_shards(self, before: PyTree, after: PyTree, axes: tuple[Hashable, ...]) -> PyTree:
        return after  # `_shard` has gathered it.

    def _function(self, body: Body, args: Sequence[Array]) -> list[Any]:
        """The state comes in as the user's plants, and goes out as what was reaped."""
        crops = survey.of_body(body, self.wanted).crops
        plants.check_paths(crops)
        planted = dict(plants.flatten(body.state, crops))
        state: dict[str, Any] = {"going": None, **{part: {} for part in _PARTS}}
        for path, crop in crops.items():
            if path in planted:
                state["feeds" if crop.stacked else "plants"][path] = planted[path]
            elif self.reaps:
                part, rows = ("rows", (0,)) if crop.stacked else ("last", ())
                state[part][path] = _zeros(crop, *rows)
        body.state = state
        outputs = self._run(body, args)
        body.state = FinalSurvey(crops), body.state["last"] | body.state["rows"]
        return outputs

    def _run(self, body: Body, args: Sequence[Array]) -> list[Any]:
        rules: dict[Op, Callable[..., Any]] = {}
        for op in body.ops:
            if op.primitive is sow_p:
                rules[op] = self._sow
            elif op.bodies or op.has_lazy_rules:
                rules[op] = functools.partial(self._construct, survey.of_op(op, self.wanted))
        return body.run(*args, rules=rules | self._selecting(selections.group(body.ops)))

    def _selecting(self, items: Sequence[Op | BranchSelection]) -> dict[Op, Callable[..., Any]]:
        rules: dict[Op, Callable[..., Any]] = {}
        for item in items:
            if isinstance(item, BranchSelection) and item.end:
                if crops := survey.of_items([item], self.wanted).crops:
                    lanes = _Lanes(crops)
                    rules |= dict.fromkeys(item.starts, lanes.start)
                    rules[item.end] = lanes.end
                rules |= self._selecting([x for branch in item.branches for x in branch])
        return rules

    def _sow(self, op: Op, *args: Array) -> Sequence[Any]:
        path, state = op.params["path"], op.state
        values, conditions = list(args[: len(op.outputs)]), list(args[len(op.outputs) :])
        conditions = conditions if op.params["mode"] == "cond_clobber" else []  # Or it is a key.
        if not self.wanted.takes(op):
            return values if self.wanted.drops(op) else self._leave(op, args)
        # A derivative rule may sow what its function does not. That is not harvested.
        if path in state["feeds"]:
            rows = state["feeds"][path]
            if not all(map(len, rows)):
                return values
            state["feeds"][path] = [x[1:] for x in rows]
            return [x[0] for x in rows]
        if path in state["plants"]:
            planted = state["plants"][path]
            if _types(planted) != _types(values):
                raise ValueError(f"{show(path)} is sown with several types, so no plant fits.")
            return _where(conditions[0], planted, values) if conditions else planted
        if path in state["rows"]:
            state["rows"][path] = _append(state["rows"][path], [x[None] for x in values])
        elif path in state["last"]:
            state["last"][path] = self._latest(op, values, conditions)
        return values if self.reaps else self._leave(op, args)

    def _leave(self, op: Op, args: Sequence[Array]) -> Sequence[Any]:
        """With no harvest further out, a sow that stays in the program costs nothing again."""
        return op.replace(kept=not self.wanted.is_outermost)(*args)

    def _latest(self, op: Op, values: list[Any], conditions: list[Any]) -> list[Any]:
        old, going, lanes = (
            op.state["last"][op.params["path"]],
            op.state["going"],
            op.params["lanes"],
        )
        if going is not None and lanes:
            if lanes != going.ndim:
                raise UnsupportedError(
                    f"{show(op.params['path'])} and the test of the while loop around it are "
                    "mapped by different vmaps. Put the harvest inside them."
                )
            conditions = [*conditions, going]
        if not conditions:
            return values
        old = old if _types(old) == _types(values) else [*map(jnp.zeros_like, values)]
        return _where(functools.reduce(jnp.logical_and, conditions), values, old)

    def _construct(self, surveyed: survey.Survey, op: Op, *args: Array) -> Any:
        planted = surveyed.crops.keys() & {*op.state["plants"], *op.state["feeds"]}
        inner = dataclasses.replace(self, planted=frozenset(planted if op.has_lazy_rules else ()))
        op = op.using(inner if surveyed.has_work else _UNCHANGED)
        for (
            path,
            crop,
        ) in surveyed.crops.items():  # A loop needs a value of the right type to carry.
            if path in op.state["last"] and _types(op.state["last"][path]) != _types(crop.types):
                op.state["last"][path] = _zeros(crop)
        if op.kind == "loop" and op.bodies[0].trips is not None:
            return self._scan(op, args)
        if op.kind == "shard" and surveyed.crops:
            crops = survey.of_body(op.bodies[0], self.wanted).crops
            stacked = ((path, survey.shard_axes(op, crop)) for path, crop in crops.items())
            gathered = tuple(pair for pair in stacked if pair[1])
            return op.using(dataclasses.replace(self, gathered=gathered))(*args)
        if op.kind == "loop" and surveyed.crops and (shape := op.bodies[0].outputs[0].aval.shape):
            outer, op.state["going"] = op.state["going"], jnp.ones(shape, bool)
            if outer is not None and op.state["last"].keys() & surveyed.crops.keys():
                raise UnsupportedError(
                    "A value is sown in nested while loops whose tests both differ between the "
                    "lanes of a vmap. Put the harvest inside the vmap."
                )
            results = op(*args)
            op.state["going"] = outer
            return results
        return op(*args)

    def _scan(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        """Rows do not pass through a scan's carry: each step is fed its own, and gives its own."""
        each, length = survey.of_body(op.bodies[0], self.wanted).crops, op.params["length"]
        feeds, rows = op.state["feeds"], op.state["rows"]
        fed, collected = (part.keys() & each.keys() for part in (feeds, rows))
        if not fed and not collected:
            return op(*args)
        counts = {path: each[path].count for path in fed}
        xs = {
            p: [x[: length * n].reshape(length, n, *x.shape[1:]) for x in feeds[p]]
            for p, n in counts.items()
        }

        def step(body: Body, x: Array, *inputs: Array) -> tuple[Any, Any]:
            body.state |= {"feeds": x, "rows": {path: _zeros(each[path], 0) for path in collected}}
            outputs, y = body(*inputs), body.state["rows"]
            body.state |= {"feeds": {}, "rows": {}}
            return outputs, y

        op.state |= {"feeds": {}, "rows": {}}
        results, ys = op.stepwise(step, xs, *args)
        op.state |= {
            "feeds": feeds | {p: [x[length * n :] for x in feeds[p]] for p, n in counts.items()},
            "rows": rows
            | {p: _append(rows[p], [lax.collapse(y, 0, 2) for y in ys[p]]) for p in ys},
        }
        return results

    def _shard(self, body: Body, args: Sequence[Array]) -> list[Any]:
        """Each shard works on its own row of a stacked value, and the rows are gathered after."""
        whole = jax.tree.map(lambda x: x, body.state)
        stacked = [(p, *pair) for p in _PARTS for pair in self.gathered if pair[0] in whole[p]]
        for part, path, axes in stacked:
            axis, index = int(part in ("feeds", "rows")), lax.axis_index(axes)
            mine = [
                lax.dynamic_index_in_dim(x, index, axis, keepdims=False) for x in whole[part][path]
            ]
            body.state[part][path] = mine
        outputs = dataclasses.replace(self, gathered=())._run(body, args)
        for part, path, axes in stacked:
            mine, before = body.state[part][path], whole[part][path]
            if part == "feeds":
                before = [x[len(x) - len(left) :] for x, left in zip(before, mine, strict=True)]
            elif part != "plants":
                before = [_gather(x, axes, int(part == "rows")) for x in mine]
            body.state[part][path] = before
        return outputs


def _gather(x: jax.Array, axes: tuple[Hashable, ...], axis: int) -> jax.Array:
    tracked = jax.typeof(lax.axis_index(axes)).manual_axis_type.varying
    if missing := tuple(tracked - jax.typeof(x).manual_axis_type.varying):
        x = lax.pcast(x, missing, to="varying")
    return lax.all_gather(x, axes, axis=axis, to="invarying" if tracked else "varying")


def _types(items: Sequence[Array]) -> list[Any]:
    return [(x.shape, x.dtype) for x in items]
