"""Which arrays of a batch are cut into microbatches, and in what units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import mesh, normal
from tests.train.microbatches.problem import BATCH, PARAMS, batch_of, network, with_metrics, xent
from tests.train.oracle import KEY, check, work


def in_groups(p, b, key):
    h = jnp.tanh(b["x"] @ p["w"])
    z = h.reshape(-1, 2, 6, 16) @ p["v"]
    return (z * jax.nn.softmax(z.mean((2, 3)))[..., None, None]).mean(), None


def halves_before_the_head(p, b, key):
    h, half = jnp.tanh(b["x"] @ p["w"]), len(b["x"]) // 2
    return jnp.tanh(h[:half] @ p["v"] - h[half:] @ p["v"]).mean(), None


@pytest.mark.parametrize("loss", [in_groups, halves_before_the_head])
def test_examples_that_belong_together_stay_in_one_microbatch(loss):
    check(loss, PARAMS, batch_of(14), mesh=mesh(2), microbatches=2)
    (whole, largest), (flops, size) = (work(loss, PARAMS, BATCH, microbatches=n) for n in (1, 4))
    assert (flops, size) == (whole, largest / 4)


def test_tables_that_outnumber_the_arrays_of_examples():
    def loss(p, b, key):
        x = b["x"]
        for _ in range(2):
            x = network(p, (x * b["cos"] + x[..., ::-1] * b["sin"]).cumsum(1))[..., :3]
        return (x**2).mean(), None

    batch = {"x": BATCH["x"], "cos": normal(5, 6, 3), "sin": normal(6, 6, 3)}
    check(loss, PARAMS, batch, microbatches=2)
    assert work(loss, PARAMS, batch, microbatches=2)[0] == work(loss, PARAMS, batch)[0]


def test_keys_of_a_generator_that_treats_an_array_as_one():
    def loss(p, b, key):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.key(0, impl="unsafe_rbg"), b["y"][:, 0]
        )
        return lax.map(
            lambda x: network(p, x[0]).sum() * jax.random.normal(x[1]), (b["x"], keys)
        ).mean(), None

    check(loss, PARAMS, BATCH, microbatches=2)


def test_a_batch_of_one():
    check(with_metrics, PARAMS, batch_of(1), microbatches=2)


@pytest.mark.parametrize("length", [5, 16])
def test_a_table_in_the_batch_is_not_cut(length):
    def loss(p, b, key):
        labels = b["y"] * 3 % length
        return (
            xent(network(p, b["x"]), b["y"]) * (b["table"] / b["table"].sum())[labels]
        ).sum() * b["beta"], None

    table = np.linspace(0.1, 3, length, dtype=np.float32)
    check(
        loss,
        PARAMS,
        BATCH | {"table": table, "beta": 0.5, "absent": None},
        mesh=mesh(2),
        microbatches=2,
    )


def test_a_key_for_each_example():
    def loss(p, b, key):
        keys = jax.vmap(jax.random.fold_in)(b["keys"], b["y"][:, 0])
        noise = jax.vmap(jax.random.normal)(keys) + jax.random.normal(keys[::-1][1])
        return (network(p, b["x"])[:, 0, 0] * noise).mean(), None

    check(
        loss, PARAMS, batch_of(7) | {"keys": jax.random.split(KEY, 7)}, mesh=mesh(2), microbatches=2
    )


def test_a_graph():
    def loss(p, g, key):
        messages = jax.ops.segment_sum(g["nodes"][g["senders"]], g["receivers"], 5)
        return jnp.mean(network(p, messages + g["nodes"]) ** 2), None

    graph = {
        "nodes": normal(1, 5, 3),
        "senders": np.arange(11) % 5,
        "receivers": np.arange(11) // 3,
    }
    check(loss, PARAMS, graph, microbatches=2)
