"""Between the user's nested dictionaries and flat ones, keyed by path."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxform._common.trees import PyTree

from .sowing import SownStructure
from .survey import Crop, Path, show


def check_paths(crops: Mapping[Path, Crop]) -> None:
    for path in crops:
        for scope in (path[:i] for i in range(1, len(path))):
            if scope in crops:
                raise ValueError(
                    f"{show(scope)} is both a name, sown at {crops[scope].source}, and the scope "
                    f"of the value sown at {crops[path].source}. Rename one."
                )


def flatten(
    plants: PyTree, crops: Mapping[Path, Crop], scope: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Each plant's arrays, checked against what is sown. Those to append have one leading axis."""
    if not isinstance(plants, Mapping):
        what = f"The plants for the scope {show(scope)}" if scope else "The plants"
        raise TypeError(f"{what} must be a dictionary of names, not a {type(plants).__name__}.")
    for name, value in plants.items():
        path = (*scope, name)
        if path in crops:
            yield path, _conform(path, value, crops[path])
        elif any(crop_path[: len(path)] == path for crop_path in crops):
            yield from flatten(value, crops, path)
        else:
            sown = ", ".join(
                f"{show(crop_path)} at {crop.source}" for crop_path, crop in crops.items()
            )
            raise ValueError(
                f"There is a plant for {show((*scope, str(name)))}, but nothing that this harvest "
                f"takes is sown under that name. What it takes: {sown or 'nothing'}."
            )


def _conform(path: Path, value: Any, crop: Crop) -> list[Array]:
    leaves, structure = SownStructure.split(value)

    def fits(x: Array, type_: ShapedArray) -> bool:
        adapts = jax.typeof(x).weak_type and jnp.result_type(x, type_.dtype) == type_.dtype
        return x.shape == crop.stacked + type_.shape and (x.dtype == type_.dtype or adapts)

    arrays = [jnp.asarray(x) if isinstance(x, numbers.Number) else x for x in leaves]
    if structure.tree != crop.structure.tree or not all(map(fits, arrays, crop.types)):
        actual = structure.build([jax.typeof(x).str_short() for x in arrays])
        raise ValueError(
            f"The plant for {show(path)} is {actual}, but it must be {crop.describe()}."
        )
    rows = (crop.count,) if crop.stacked else ()
    pairs = zip(arrays, crop.types, strict=True)
    return [
        (x if x.dtype == t.dtype else x.astype(t.dtype)).reshape(rows + t.shape) for x, t in pairs
    ]


def nested(reaped: Mapping[Path, list[Any]], crops: Mapping[Path, Crop]) -> dict[str, Any]:
    top: dict[str, Any] = {}
    for path, crop in crops.items():
        if path in reaped:
            level = top
            for scope in path[:-1]:
                level = level.setdefault(scope, {})
            pairs = zip(reaped[path], crop.types, strict=True)
            level[path[-1]] = crop.structure.build(
                [x.reshape(crop.stacked + t.shape) for x, t in pairs]
            )
    return top
