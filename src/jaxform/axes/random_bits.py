"""The very bits that `jax.random` draws for a whole array, computed for one block of it.

With `jax_threefry_partitionable`, an element's bits are a hash of the key and of its flat index,
which has 64 bits. JAX may have no 64-bit integers, so an index is a pair of 32-bit words.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxform import Op, stage
from jaxform._common.meshes import replicated, vary

_Words = tuple[Array, Array]
_WORD, _HALF_WORD = 2**32, 2**16


def follow_from_indices(op: Op) -> bool:
    """Whether a `random_bits` operation is one that `at` reproduces."""
    if str(op.in_types[0].dtype) != "key<fry>" or op.params["bit_width"] > 32:
        return False
    with jax.threefry_partitionable(True):
        probe = stage(jax.lax.neg, jax.ShapeDtypeStruct((), jnp.float32))
    return op.settings == probe.ops[0].settings


def piece(
    key: Array, whole: jax.core.ShapedArray, shape: Sequence[int], positions: Mapping[int, Array]
) -> Array:
    """The bits of a piece of a draw. `positions` has its indices along each cut dimension."""
    data = replicated(jax.random.key_data(key))
    words = [lax.broadcast_in_dim(data[..., i], shape, range(key.ndim)) for i in (0, 1)]
    ramp = []
    for dim in range(key.ndim, len(shape)):
        along = [length if each == dim else 1 for each, length in enumerate(shape)]
        indices = (
            positions[dim] if dim in positions else lax.broadcasted_iota(jnp.int32, along, dim)
        )
        ramp.append((indices.astype(jnp.uint32), math.prod(whole.shape[dim + 1 :])))
    if whole.size >= _WORD:
        return at(words, ramp, 0, whole.dtype)
    # The flat index fits in one word, which is much less work.
    flat = functools.reduce(jnp.add, (indices * np.uint32(stride) for indices, stride in ramp))
    return _hashed(words, (jnp.uint32(0), flat), whole.dtype)


def at(
    key: Sequence[Array], ramp: Sequence[tuple[Array, int]], offset: int, dtype: np.dtype
) -> Array:
    """The bits at the indices `offset + sum(position * stride)`.

    Args:
        key: The key's two words, each broadcast to the shape of the result.
        ramp: The positions along each axis, as they broadcast to that shape, and their stride.
        offset: The index of the first element.
        dtype: An unsigned integer type.
    """
    index: _Words = jnp.uint32(offset // _WORD), jnp.uint32(offset % _WORD)
    for positions, stride in ramp:
        index = _add(index, _multiply(positions.astype(jnp.uint32), stride))
    return _hashed(key, index, dtype)


def _hashed(key: Sequence[Array], index: _Words, dtype: np.dtype) -> Array:
    """The bits at an index that is given as its high and low words."""
    words = [*key, *(jnp.broadcast_to(word, key[0].shape) for word in index)]
    first, second = threefry2x32_p.bind(*(vary(word, *words) for word in words))
    return (first ^ second).astype(dtype)


def _add(a: _Words, b: _Words) -> _Words:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < b[1]).astype(jnp.uint32), low


def _multiply(x: Array, factor: int) -> _Words:
    """Long multiplication in digits of 16 bits, so that no product overflows a word."""
    digits = x % _HALF_WORD, x // _HALF_WORD
    low, high = (np.uint32(digit) for digit in (factor % _HALF_WORD, factor % _WORD // _HALF_WORD))
    total = x * np.uint32(factor // _WORD) + digits[1] * high, digits[0] * low
    for middle in (digits[0] * high, digits[1] * low):
        total = _add(total, (middle // _HALF_WORD, middle * _HALF_WORD))
    return total
