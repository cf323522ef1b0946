"""The arrays that a program holds, taken out of it and stored as bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var

from jaxform import Body, Op, Transform, UnsupportedError
from jaxform._analysis import primitives
from jaxform._common import trees

# A constant with more elements than this is stored beside the program, and not in it.
_SMALL = 1024


def _bodies(op: Op) -> Sequence[Body]:
    return op.bodies if op.kind in primitives.OPEN - {"shard"} else ()


def find(body: Body) -> dict[int, Any]:
    """The constants to store, by their ids."""
    atoms = [v for op in body.ops for v in op.inputs if type(v) is Literal]
    values = [*body.constants.values(), *(v.val for v in atoms)]
    if any(isinstance(x, jax.core.Tracer | jax.Ref) for x in values):
        raise UnsupportedError(
            "A function that closes over a Ref or a traced value cannot be saved."
        )
    is_spread = lambda x: isinstance(x, jax.Array) and len(x.devices()) > 1
    by_id = {id(x): x for x in values if np.size(x) > _SMALL or is_spread(x)}
    for op in body.ops:
        for inner in _bodies(op):
            by_id |= find(inner)
    return by_id


class Substitute(Transform):
    """Puts other values in the place of constants, given by the ids of those."""

    values: dict[int, Any]

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        values = {**body.constants, **dict(zip(body.inputs, args, strict=True))}

        def read(atoms: Sequence[Var | Literal]) -> list[Array]:
            arrays = (v.val if type(v) is Literal else values[v] for v in atoms)
            return [self.values.get(id(x), x) for x in arrays]

        for op in body.ops:
            chosen = op.using(self if _bodies(op) else Transform())
            values.update(zip(op.outputs, chosen.run(*read(op.inputs)), strict=True))
        return read(body.outputs)


def store(x: Array) -> tuple[dict[str, Any], Any]:
    impl = str(jax.random.key_impl(x)) if trees.is_key(x) else None
    data = np.asarray(jax.random.key_data(x) if impl else x, None if impl else jax.typeof(x).dtype)
    entry = {"shape": data.shape, "dtype": data.dtype.name, "key": impl}
    return entry, np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


def restore(entry: dict[str, Any], data: bytes) -> Any:
    dtype, shape = jnp.dtype(entry["dtype"]), entry["shape"]
    is_shape = all(type(size) is int for size in shape) and not dtype.hasobject
    if not is_shape or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not an array of shape {shape}")
    array = np.frombuffer(data, dtype).reshape(shape)
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        weight = jax.device_put(array)
        return jax.random.wrap_key_data(weight, impl=entry["key"]) if entry["key"] else weight
