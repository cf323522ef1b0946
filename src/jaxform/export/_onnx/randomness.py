"""Threefry random numbers. In a graph, a key is one int64 that holds its two words."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxform import Op

from .graph import Graph, Rule
from .tools import in_jax

_WORD = 2**32
_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def wrap(g: Graph, op: Op | None, data: str) -> str:
    high, low = (g.cast(g.node("Gather", data, g.constant(i), axis=-1), "uint64") for i in (0, 1))
    moved = g.node("BitShift", high, g.constant(32, "uint64"), direction="LEFT")
    return g.cast(g.node("BitwiseOr", moved, low), "int64")


def unwrap(g: Graph, op: Op | None, keys: str) -> str:
    column = g.node("Unsqueeze", g.cast(keys, "uint64"), g.constant([-1]))
    words = g.node("BitShift", column, g.constant([32, 0], "uint64"), direction="RIGHT")
    return g.cast(words, "uint32")


def _hash(g: Graph, op: Op, *inputs: str) -> list[str]:
    """Threefry-2x32 with 20 rounds, in int64, for which every runtime has arithmetic."""

    def low(op_type: str, a: str, b: str) -> str:
        return g.node("BitwiseAnd", g.node(op_type, a, b), g.constant(_WORD - 1))

    *keys, x, y = (g.cast(each, "int64") for each in inputs)
    keys.append(g.node("BitwiseXor", g.node("BitwiseXor", *keys), g.constant(_PARITY)))
    x, y = low("Add", x, keys[0]), low("Add", y, keys[1])
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            x = low("Add", x, y)
            parts = low("Mul", y, g.constant(2**bits)), g.node("Div", y, g.constant(_WORD >> bits))
            y = g.node("BitwiseXor", x, g.node("BitwiseOr", *parts))
        x = low("Add", x, keys[block % 3])
        y = low("Add", y, g.node("Add", keys[(block + 1) % 3], g.constant(block)))
    return [g.cast(x, "uint32"), g.cast(y, "uint32")]


def _for_each(fn: Callable[..., Array], rank: int, *arrays: Array) -> Array:
    return functools.reduce(lambda f, _: jax.vmap(f), range(rank), fn)(*arrays)


def _keys(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _bits(op: Op, keys: Array) -> Array:
    draw = lambda data: threefry.random_bits(data, op.params["bit_width"], op.params["shape"])
    return _for_each(draw, keys.ndim, jax.random.key_data(keys))


def _split(op: Op, keys: Array) -> Array:
    split = lambda data: threefry.split(data, op.params["shape"])
    return _keys(_for_each(split, keys.ndim, jax.random.key_data(keys)))


def _fold_in(op: Op, keys: Array, messages: Array) -> Array:
    shape = op.out_types[0].shape
    data = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return _keys(_for_each(threefry.fold_in, len(shape), data, jnp.broadcast_to(messages, shape)))


def _counters(op: Op) -> list[Array]:
    (type_, _) = op.out_types
    if isinstance(type_.size, int) and type_.size > _WORD:
        raise NotImplementedError("it draws more than 2**32 numbers at once")
    return [jnp.zeros(type_.shape, "uint32"), lax.iota("uint32", type_.size).reshape(type_.shape)]


RULES: dict[str, Rule] = {
    "iota_2x32_shape": in_jax(_counters),
    "random_bits": in_jax(_bits),
    "random_clone": lambda g, op, keys: keys,
    "random_fold_in": in_jax(_fold_in),
    "random_seed": in_jax(lambda op, seeds: _keys(_for_each(threefry.seed, seeds.ndim, seeds))),
    "random_split": in_jax(_split),
    "random_unwrap": unwrap,
    "random_wrap": wrap,
    "threefry2x32": _hash,
}
