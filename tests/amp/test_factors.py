"""Rearranging the factors of a low-rank array gives the factors of the rearranged array."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from jaxform.amp.adapters.factors import Factors
from tests.helpers import assert_close, normal

# The array has shape (4, 6, 10) and rank 2.
FACTORS = Factors(normal(0, 4, 6, 1, 2), normal(1, 1, 1, 10, 2), None, None)
ARRAY = (FACTORS.left * FACTORS.right).sum(-1)
STARTS = jnp.int32(1), jnp.int32(0), jnp.int32(5)


def moved(fn):
    """The factors of each result of a function of one operation."""
    (op,) = jf.stage(fn, ARRAY, *STARTS).ops
    indices = STARTS[: len(op.inputs) - 1]
    return [FACTORS.moved(op, indices, i) for i in range(len(op.outputs))]


FOLLOWED = {
    "transpose": lambda x, *_: [x.transpose(2, 0, 1)],
    "merge": lambda x, *_: [x.reshape(24, 10)],
    "heads": lambda x, *_: [x.reshape(2, 12, 5, 2)],
    "regroup": lambda x, *_: [x.reshape(6, 4, 10)],
    "permuting reshape": lambda x, *_: [lax.reshape(x, (10, 24), (2, 0, 1))],
    "new axis": lambda x, *_: [lax.expand_dims(x, [1])],
    "slice": lambda x, *_: [lax.slice(x, (1, 0, 3), (4, 6, 8))],
    "stride": lambda x, *_: [lax.slice(x, (0, 1, 1), (4, 6, 10), (1, 2, 3))],
    "split": lambda x, *_: lax.split(x, (3, 1, 6), 2),
    "window": lambda x, *i: [lax.dynamic_slice(x, i, (2, 6, 4), allow_negative_indices=False)],
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_factors_follow(name):
    fn = FOLLOWED[name]
    products = [(each.left * each.right).sum(-1) for each in moved(fn)]
    assert_close(products, list(fn(ARRAY, *STARTS)))


@pytest.mark.parametrize("shape", [(4, 60), (4, 10, 6), (4, 3, 20)])
def test_a_reshape_that_joins_the_two_sides_is_not_followed(shape):
    assert moved(lambda x, *_: x.reshape(shape)) == [None]


def test_a_broadcast_is_not_followed():
    assert moved(lambda x, *_: lax.broadcast(x, (3,))) == [None]
