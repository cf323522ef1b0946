import collections
import random

import jax
import numpy as np
import pytest

from jaxform.debug import check_axes

Pair = collections.namedtuple("Pair", "a b")


def test_every_mismatch_is_listed_and_nothing_else():
    batch = {"x": np.ones((8, 3)), "y": np.ones(8), "t": np.ones((2, 8)), "rate": 0.1}
    batch |= {"name": "text", "shared": np.ones(5), "extra": np.ones(8)}
    axes = {"x": 0, "y": 0, "t": 0, "rate": 0, "name": 0, "shared": None, "typo": 0}
    with pytest.raises(ValueError, match="5 problems") as caught:
        check_axes((None, axes), 1.0, batch)
    message = str(caught.value)
    assert "args[1]['extra'] (shape (8,)) is missing" in message
    assert "in_axes[1]['typo'] has no match" in message
    assert "args[1]['rate'] is a scalar" in message
    assert "args[1]['name'] is a str, not an array" in message
    assert "args[1]['t'] has shape (2, 8)" in message
    assert "Map its axis 1" in message
    assert "shared" not in message


def tree(rng, depth):
    if not depth or rng.random() < 0.4:
        shapes = [(3,), (3, 3), (3, 2), (3,), (2, 3), ()]
        return rng.choice([*(np.ones(shape) for shape in shapes * 3), 1.0, "text", None])
    a, b = tree(rng, depth - 1), tree(rng, depth - 1)
    return rng.choice([(a, b), [a, b], {"a": a, "b": b}, Pair(a, b), {"a": a}])


def axes_for(rng, value):
    if rng.random() < 0.04:
        return rng.choice([(0,), [0, 0], {"a": 0, "c": 0}, True, 0.0, np.int64(0), Pair(0, None)])
    if isinstance(value, dict) and rng.random() < 0.8:
        return {key: axes_for(rng, item) for key, item in value.items()}
    if isinstance(value, tuple | list) and rng.random() < 0.8:
        items = [axes_for(rng, item) for item in value]
        return Pair(*items) if isinstance(value, Pair) else type(value)(items)
    return rng.choice([0, 0, 0, None, None, 1, -1])


def test_it_accepts_exactly_what_vmap_does_and_can_always_say_why():
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(1000):
        args = tuple(tree(rng, 2) for _ in range(rng.randint(1, 2)))
        in_axes = axes_for(rng, args)
        try:
            jax.vmap(lambda *_: 0.0, in_axes)(*args)
        except (TypeError, ValueError, IndexError) as error:
            with pytest.raises(ValueError, match="in_axes does not fit") as caught:
                check_axes(in_axes, *args)
            assert str(error) not in str(caught.value)
            outcomes["refused"] += 1
        else:
            check_axes(in_axes, *args)
            outcomes["accepted"] += 1
    assert min(outcomes.values()) > 100


def test_a_class_is_no_array():
    with pytest.raises(ValueError, match=r"args\[0\]\['dtype'\] is a type"):
        check_axes(0, {"x": np.ones(3), "dtype": np.float32})
