"""What a body sows, worked out before it runs."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import jax
from jax.core import ShapedArray

from jaxform import Body, Op, Source, UnsupportedError

from . import selections
from .selections import BranchSelection
from .sowing import SownStructure, sow_p

Path = tuple[str, ...]


def show(path: Path) -> str:
    return repr("/".join(path))


@dataclasses.dataclass(frozen=True)
class Filter:
    tag: Hashable
    allowlist: frozenset[str] | None
    blocklist: frozenset[str]
    exclusive: bool
    is_outermost: bool = False

    def takes(self, op: Op) -> bool:
        path = op.params["path"]
        is_allowed = self.allowlist is None or not self.allowlist.isdisjoint(path)
        return op.params["tag"] == self.tag and is_allowed and self.blocklist.isdisjoint(path)

    def drops(self, op: Op) -> bool:
        return not self.takes(op) and (self.exclusive or op.params["tag"] == self.tag)


@dataclasses.dataclass(frozen=True)
class Crop:
    """All that some code sows under one name.

    Attributes:
        types: Of one value, and the last one if they differ.
        shape: For "append", the axes that the values are stacked along.
        varying: The `shard_map` axes along which the value differs.
        is_flat: Whether it is sown in several places, so that `shape` has only one axis.
        lanes: How many of a value's leading axes `vmap` added.
    """

    mode: str
    structure: SownStructure
    types: tuple[jax.ShapeDtypeStruct, ...]
    source: Source
    shape: tuple[int, ...] = ()
    varying: frozenset[Any] = frozenset()
    is_flat: bool = False
    lanes: int = 0

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked(self) -> tuple[int, ...]:
        return (self.shape or (1,)) if self.mode == "append" else ()

    def describe(self) -> str:
        types = [
            jax.core.ShapedArray(self.stacked + t.shape, t.dtype).str_short() for t in self.types
        ]
        return f"{self.structure.build(types)} with mode {self.mode!r} at {self.source}"


@dataclasses.dataclass(frozen=True)
class Survey:
    crops: dict[Path, Crop] = dataclasses.field(default_factory=dict)
    # Whether there is a sow to take, to drop or to release.
    has_work: bool = False


def _explicit(type_: ShapedArray) -> Any:
    return type_.sharding if any(type_.sharding.spec) else None


def varying(types: Iterable[ShapedArray]) -> frozenset[Any]:
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def shard_axes(op: Op, crop: Crop) -> tuple[Any, ...]:
    """The axes of a `shard_map` along which the shards' values of a crop are stacked."""
    params = op.params
    axes = tuple(a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])
    return axes if not params["check_vma"] or crop.varying.intersection(axes) else ()


_KNOWN: weakref.WeakKeyDictionary[Any, dict[Filter, Survey]] = weakref.WeakKeyDictionary()


def of_body(body: Body, wanted: Filter) -> Survey:
    cached = _KNOWN.setdefault(body.jaxpr, {})
    if wanted not in cached:
        cached[wanted] = of_items(selections.group(body.ops), wanted)
    return cached[wanted]


def of_items(items: Iterable[Op | BranchSelection], wanted: Filter) -> Survey:
    parts = (of_op(x, wanted) if isinstance(x, Op) else _of_selection(x, wanted) for x in items)
    return _in_turn(parts)


def _of_selection(selection: BranchSelection, wanted: Filter) -> Survey:
    parts, first = [of_items(branch, wanted) for branch in selection.branches], selection.starts[0]
    for path, crop in (pair for part in parts for pair in part.crops.items()):
        if selection.end is None or crop.lanes != 1 or first.in_types[0].ndim != 1:
            raise UnsupportedError(
                f"{show(path)} is sown at {crop.source}, in a cond whose lanes take different "
                "branches. That needs a cond with a result, and a value that is mapped by just "
                "that one vmap. Put the harvest inside the vmap."
            )
    return _as_branches(first, parts)


def of_op(op: Op, wanted: Filter) -> Survey:
    if op.primitive is sow_p:
        if not wanted.takes(op):
            return Survey({}, wanted.drops(op) or wanted.is_outermost)
        params = op.params
        types = tuple(
            jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=_explicit(t)) for t in op.out_types
        )
        where = {"varying": varying(op.in_types), "lanes": params["lanes"]}
        crop = Crop(params["mode"], params["structure"], types, op.source, **where)
        return Survey({params["path"]: crop}, True)
    parts = [of_body(body, wanted) for body in op.bodies]
    surveyed = _as_branches(op, parts) if op.kind == "branch" else _in_turn(parts)
    crops = {path: _leaving(op, path, crop) for path, crop in surveyed.crops.items()}
    return Survey(crops, surveyed.has_work)


def _leaving(op: Op, path: Path, crop: Crop) -> Crop:
    """A crop of a construct's bodies, as it looks from outside."""
    name, length = op.primitive.name, op.bodies[0].trips
    if op.kind == "loop" and crop.mode == "strict":
        modes = "'append' or 'clobber'" if length is not None else "'clobber'"
        raise ValueError(
            f"{show(path)} is sown at {crop.source} with mode 'strict', but inside the {name} loop "
            f"at {op.source}, which would repeat it. Use mode {modes}."
        )
    if length is None and crop.mode == "append":
        raise ValueError(
            f"{show(path)} is sown at {crop.source} with mode 'append', but the length of the "
            f"while loop at {op.source} is not known. Use mode 'clobber', or a scan."
        )
    if op.kind == "loop" and length is not None and crop.mode == "append":
        shape = (length * crop.count,) if crop.is_flat else (length, *crop.shape)
        return dataclasses.replace(crop, shape=shape)
    if op.kind == "branch" or length is None:  # Shards on different paths sow different things.
        choosers = op.in_types[:1] if length else [op.bodies[0].outputs[0].aval]
        return dataclasses.replace(crop, varying=crop.varying | varying(choosers))
    if op.kind == "shard" and (axes := shard_axes(op, crop)):
        shards = math.prod(op.params["mesh"].shape[axis] for axis in axes)
        types = tuple(jax.ShapeDtypeStruct((shards, *t.shape), t.dtype) for t in crop.types)
        return dataclasses.replace(
            crop, types=types, varying=crop.varying.difference(axes), lanes=0
        )
    return crop


def _in_turn(parts: Iterable[Survey]) -> Survey:
    crops: dict[Path, Crop] = {}
    has_work = False
    for part in parts:
        has_work |= part.has_work
        for path, crop in part.crops.items():
            crops[path] = _after(path, crops[path], crop) if path in crops else crop
    return Survey(crops, has_work)


def _after(path: Path, first: Crop, second: Crop) -> Crop:
    modes = {first.mode, second.mode}
    if "strict" in modes:
        raise ValueError(
            f"{show(path)} is sown twice, at {first.source} and at {second.source}, which mode "
            "'strict' forbids. Use mode 'clobber' or 'append', another name, or nest."
        )
    is_alike = (first.structure, first.types) == (second.structure, second.types)
    if not (is_alike or second.mode == "clobber") or ("append" in modes and len(modes) > 1):
        raise ValueError(f"{show(path)} is sown as {first.describe()}, and as {second.describe()}.")
    shape = (first.count + second.count,) if "append" in modes else ()
    return dataclasses.replace(
        second, shape=shape, varying=first.varying | second.varying, is_flat=True
    )


def _as_branches(op: Op, parts: list[Survey]) -> Survey:
    def essence(crop: Crop | None) -> Any:
        return crop and (crop.mode, crop.structure, crop.types, crop.stacked)

    crops = {}
    for path in dict.fromkeys(path for part in parts for path in part.crops):
        each = [part.crops.get(path) for part in parts]
        sown = [crop for crop in each if crop is not None]
        if len(set(map(essence, each))) > 1:
            listed = "; ".join(
                f"branch {i}: {c.describe() if c else 'nothing'}" for i, c in enumerate(each)
            )
            raise ValueError(
                f"Every branch of the cond at {op.source} must sow {show(path)} alike, but they "
                f"sow: {listed}. To sow on a condition, use sow_cond."
            )
        crops[path] = dataclasses.replace(
            sown[0], varying=frozenset().union(*(c.varying for c in sown))
        )
    return Survey(crops, any(part.has_work for part in parts))
