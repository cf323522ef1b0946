"""Equal layers are searched once, and a layer that differs in any way is searched again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxform as jf
from jaxform._fuse.regions import finding
from tests.fuse.checks import assert_same_function
from tests.helpers import normal

T = 70
X, W, TABLE = normal(0, T, 8), normal(1, 8, 8) / 3, normal(2, T, T)
I = np.arange(T)  # noqa: E741


def layer(x, w, modify=lambda s: s, mask=lambda i, j: j <= i, precision=None):
    i = jnp.arange(T)
    scores = modify(jnp.matmul(x @ w, jnp.sin(x).T, precision=precision))
    return x + jax.nn.softmax(jnp.where(mask(i[:, None], i), scores, -1e9)) @ jnp.cos(x)


@pytest.fixture
def searches(monkeypatch):
    seeds, find = [], finding.find
    monkeypatch.setattr(finding, "find", lambda *args: seeds.append(args[1]) or find(*args))
    return seeds


def test_equal_layers_are_searched_once(searches):
    def fn(x, *weights):
        for w in weights:
            x = layer(x, w)
        return x + 1

    args = X, W, W.T, -W, 2 * W
    jax.eval_shape(jf.fuse(fn), *args)
    assert len(searches) == 1
    assert_same_function(fn, args, 1e-4)


def constant(array):
    return {"mask": lambda i, j: array}


PAIRS = {
    "a literal": ({"modify": lambda s: s / 2}, {"modify": lambda s: s / 3}),
    "a primitive": ({"modify": jnp.sin}, {"modify": jnp.cos}),
    "a parameter": ({"modify": lambda s: s**2}, {"modify": lambda s: s**3}),
    "the order": ({"modify": lambda s: jnp.sin(s) - s}, {"modify": lambda s: s - jnp.sin(s)}),
    "the wiring": (
        {"modify": lambda s: (y := jnp.sin(s)) * s + y},
        {"modify": lambda s: (y := jnp.sin(s)) * y + s},
    ),
    "a window": ({"mask": lambda i, j: abs(i - j) < 9}, {"mask": lambda i, j: abs(i - j) < 30}),
    "the side": ({"mask": lambda i, j: j <= i}, {"mask": lambda i, j: i <= j}),
    "a constant": (constant(np.tri(T, dtype=bool)), constant(np.tri(T, dtype=bool).T)),
    "indices": (
        {"modify": lambda s: s + TABLE[I[:, None], I]},
        {"modify": lambda s: s + TABLE[I[::-1, None], I]},
    ),
    "a rule": ({"modify": jax.nn.relu}, {"modify": jax.nn.softplus}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_difference_is_kept(name):
    first, second = PAIRS[name]
    assert_same_function(lambda x, w: layer(layer(x, w, **first), w, **second) + 1, (X, W), 1e-4)


def test_keep_reaches_only_the_layer_that_it_names():
    def fn(x, w):
        for name in "abc":
            with jax.named_scope(name):
                x = layer(x, w)
        return x + 1

    matmuls = jf.amp.explain(jf.autocast(fn, keep="b*", force="*"), X, W).products
    found = {(each.scope.split("/")[0], each.dtype) for each in matmuls}
    assert found == {("a", "bfloat16"), ("b", "float32"), ("c", "bfloat16")}
