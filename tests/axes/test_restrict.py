"""`restrict`: the pieces of a function's results and gradients are those of the whole call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import axes
from tests.helpers import assert_close, mesh, normal, primitives

X, W = normal(0, 8, 3, 4), normal(1, 4, 4) / 2
SELECTIONS = {
    "block": axes.Block(jnp.int32(2), 3),
    "last_block": axes.Block.numbered(2, 3, 8),
    "indices": axes.Indices(jnp.array([7, 0, 4, 4]), jnp.array([True, True, True, False])),
}


@jax.custom_vjp
def layer(w, x):
    return x @ w


# It is wrong on purpose, so that losing it changes the gradient. It reads the batch's length.
layer.defvjp(
    lambda w, x: (layer(w, x), (w, x)),
    lambda saved, g: (2 * jnp.einsum("btd,bte->de", saved[1], g), g @ saved[0].T / len(g) + 0.1),
)


def stack(w, x):
    step = jax.checkpoint(lambda h, _: (jax.nn.relu(h @ w) + h, h))
    last, each = lax.scan(step, x.reshape(-1, 4), length=2)
    return (last + each.sum(0)).reshape(x.shape)


FUNCTIONS = {
    "positions": lambda w, x: x @ w * jnp.arange(len(x))[:, None, None] + normal(2, 8, 1, 4),
    "dropout": lambda w, x: jax.random.bernoulli(jax.random.key(0), 0.5, x.shape) * (x @ w),
    "labels": lambda w, x: (x @ w)[jnp.arange(8), jnp.arange(8) % 3],
    "time_major": lambda w, x: (
        jnp.sin(x.swapaxes(0, 1).reshape(24, 4) @ w).reshape(3, 8, 4).swapaxes(0, 1)
    ),
    "scanned": stack,
    "branch": lambda w, x: lax.cond(w[0, 0] > 0, jnp.sin, lambda h: jnp.zeros_like(h), x @ w),
    "empty_slice": lambda w, x: jnp.concatenate([x @ w, x[:, 3:].reshape(8, 0, 4)], 1),
    "custom_jvp": lambda w, x: jax.nn.softplus(x @ w),
    "custom_vjp": layer,
}


@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_pieces_and_their_gradients(name, selection):
    fn = FUNCTIONS[name]

    @jax.jit
    def both(selection):
        restricted = axes.restrict(fn, selection, 8, in_axes=(None, 0))
        piece, backward = jax.vjp(restricted, W, selection.take(X))
        whole, whole_backward = jax.vjp(fn, W, X)
        cotangent = selection.masked(jnp.cos(piece), axes.Location.along(whole.shape, 0), 0)
        dw, dx = backward(cotangent)
        wanted_dw, wanted_dx = whole_backward(selection.put(jnp.zeros_like(whole), cotangent))
        got = piece, dw, selection.put(wanted_dx, dx)
        return got, (selection.take(whole), wanted_dw, wanted_dx)

    assert_close(*both(selection))


def test_no_array_is_as_long_as_the_whole_axis():
    restricted = axes.restrict(FUNCTIONS["dropout"], axes.Block(5, 2), 1000, in_axes=(None, 0))
    assert max(t.size for op in jf.walk(restricted, W, X[:2]) for t in op.out_types) <= 2 * 3 * 4


def test_a_relu_is_still_a_relu():
    restricted = axes.restrict(jax.nn.relu, axes.Block(0, 2), 8)
    assert primitives(restricted, X[:2]) == primitives(jax.nn.relu, X[:2])


def test_mixing_is_refused_with_its_line():
    centred = axes.restrict(lambda x: x - x.mean(0), axes.Block(0, 2), 8)
    with pytest.raises(jf.UnsupportedError, match=r"reduce_sum at .*test_restrict.py:\d+ .* mixes"):
        centred(X[:2])


def test_collectives_supply_the_rest_of_the_axis():
    def fn(x):
        x = (x - x.mean(0)) / jnp.abs(x).max(0)
        scores = jnp.einsum("qhd,khd->hqk", x, x)
        weights = jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("hqk,khd->qhd", weights, x)

    def on_mixing(exchange, part):
        if exchange.kind == "sum":
            return lax.psum(part, "i")
        if exchange.kind == "stack":
            return lax.all_gather(part, "i")
        return lax.all_gather(part, "i", axis=part.ndim + exchange.location.dim, tiled=True)

    @jax.shard_map(mesh=mesh(), in_specs=P("i"), out_specs=P("i"), check_vma=False)
    def split(piece):
        block = axes.Block(2 * lax.axis_index("i"), 2)
        return axes.restrict(fn, block, 8, on_mixing=on_mixing)(piece)

    both = lambda f: jax.jit(jax.value_and_grad(lambda x: jnp.sin(f(x)).sum()))(X)
    assert_close(both(split), both(fn))
    assert max(t.size for op in jf.walk(split, X) for t in op.out_types) <= X.size


def test_a_result_without_the_axis_is_whole():
    fn = lambda w, x: {"rows": (x @ w).T, "norm": jnp.square(w).sum(), "name": "layer"}
    out_axes = {"rows": -1, "norm": None, "name": None}
    got = axes.restrict(fn, axes.Block(1, 2), 8, in_axes=(None, 0), out_axes=out_axes)(W, X[1:3])
    np.testing.assert_allclose(got["rows"], fn(W, X)["rows"][..., 1:3], atol=1e-6)
    assert (got["norm"], got["name"]) == (fn(W, X)["norm"], "layer")


@pytest.mark.parametrize(
    ("options", "x", "error", "message"),
    [
        ({}, X, ValueError, r"has 2 positions, but args\[0\] has 8"),
        ({"out_axes": 1}, X[:2], ValueError, "its axis 1 does not have the length 8"),
        ({"out_axes": None}, X[:2], jf.UnsupportedError, "out_axes does not say where"),
    ],
)
def test_bad_arguments(options, x, error, message):
    with pytest.raises(error, match=message):
        axes.restrict(jnp.sin, axes.Block(0, 2), 8, **options)(x)
