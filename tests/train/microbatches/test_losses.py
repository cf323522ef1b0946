"""Microbatches change how a step is computed, and never what it gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxform as jf
from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh
from tests.train.microbatches.problem import (
    BATCH,
    PARAMS,
    batch_of,
    contrastive,
    masked,
    network,
    of_logits,
    of_tokens,
    with_dropout,
    with_metrics,
    xent,
)
from tests.train.oracle import KEY, check, step_of, work


def summed_in_a_loop(each, mask):
    add = lambda c, x: ((c[0] + (x[0] * x[1]).sum(), c[1] + x[1].sum()), None)
    return jnp.divide(*lax.scan(add, (0.0, 0), (each.T, mask.T))[0])


def advantages(z, b):
    reward = (b["reward"] - b["reward"].mean()) / (b["reward"].std() + 1e-8)
    return -(reward * jax.nn.log_softmax(z)[:, 0, 0]).mean()


def picked(z, b):
    flat = jax.nn.log_softmax(z).reshape(-1, 5)
    return -flat[jnp.arange(len(flat)), b["y"].ravel()].mean()


def preferences(p, b, key):
    both = network(p, jnp.concatenate([b["x"], -(b["x"][:, ::-1] ** 2)])).sum((1, 2))
    chosen, rejected = jnp.split(both, 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean(), chosen


def mixup(p, b, key):
    order = jax.random.permutation(key, len(b["x"]))
    return xent(network(p, 0.7 * b["x"] + 0.3 * b["x"][order]), b["y"][order]).mean(), None


def gradient_penalty(p, b, key):
    slopes = jax.grad(lambda x: network(p, x).mean())(b["x"])
    return (jnp.sqrt((slopes**2).sum((1, 2))) - 1).mean(), None


def last_token(p, b, key):
    return (jnp.tanh(b["x"] @ p["w"])[np.arange(len(b["x"])), b["y"][:, 0]] @ p["v"]).mean(), None


# The loss is linear in sums of what the network gives.
ONE_PASS = {
    "masked_mean": of_tokens(masked),
    "sum": of_tokens(lambda e, m: e.sum()),
    "smoothed_count": of_tokens(lambda e, m: (e * m).sum() / (m.sum() + 8)),
    "normalised_first": of_tokens(lambda e, m: jnp.vdot(e, m / m.sum())),
    "for_each_position": of_tokens(
        lambda e, m: jnp.mean((e * m).sum(0) / jnp.maximum(m.sum(0), 1))
    ),
    "checkpoint": of_tokens(jax.checkpoint(masked)),
    "cond": of_tokens(lambda e, m: lax.cond(m.sum() > 0, lambda: masked(e, m), lambda: 0.0)),
    "scan": of_tokens(summed_in_a_loop),
    "balanced_classes": of_tokens(
        lambda e, m: jnp.sum(e / jnp.bincount(m.ravel() * 1, length=2)[m * 1])
    ),
    "each_in_turn": of_tokens(lambda e, m: sum(x.mean() for x in e)),
    "advantages": of_logits(advantages),
    "picked": of_logits(picked),
    "mapped": lambda p, b, key: (lax.map(lambda x: network(p, x).var(), b["x"]).mean(), None),
    "last_token": last_token,
    "preferences": preferences,
    "dropout": with_dropout,
    "mixup": mixup,
    "gradient_penalty": gradient_penalty,
    "metrics": with_metrics,
    "spectrum": of_logits(lambda z, b: jnp.abs(jnp.fft.rfft(z)).mean()),
}


def balance(z, b):
    gates = jax.nn.softmax(z).reshape(-1, 5)
    return jnp.sum(jax.nn.one_hot(gates.argmax(-1), 5).mean(0) * gates.mean(0))


def balance_in_layers(p, b, key):
    def layer(x, scale):
        z = scale * network(p, x)
        return x + z[..., :3], balance(z, b)

    x, losses = lax.scan(jax.checkpoint(layer), b["x"], jnp.array([0.5, 1.0]))
    return (x**2).mean() + losses.sum(), losses


def halves(p, b, key):
    chosen, rejected = (network(p, x).sum((1, 2)) for x in (b["x"][:6], b["x"][6:12]))
    return -jax.nn.log_sigmoid(chosen - rejected).mean(), None


def sinkhorn(z, b):
    balanced = lambda _, q: (q := q / q.sum(0)) / q.sum(1, keepdims=True)
    return -(lax.fori_loop(0, 9, balanced, jnp.exp(z[:, 0])) * z[:, 1]).mean()


TWO_PASSES = {
    "root": of_tokens(lambda e, m: jnp.sqrt(masked(e, m))),
    "count_from_the_model": of_tokens(lambda e, m: masked(e, e > 1.5)),
    "dice": of_tokens(lambda e, m: (e * m).sum() / (e.sum() + m.sum())),
    "tied_maximum": of_logits(lambda z, b: (z - lax.stop_gradient(z - z.round())).max()),
    "hardest": of_tokens(lambda e, m: lax.top_k(e.ravel(), 9)[0].mean()),
    "softmax_over_the_batch": of_logits(lambda z, b: jax.nn.logsumexp(z, 0).mean()),
    "covariance": of_logits(lambda z, b: (jnp.corrcoef(z[:, 0].T) ** 2).sum()),
    "halves_of_the_outputs": of_tokens(lambda e, m: jnp.tanh(e[:6] - e[6:12]).mean()),
    "expert_balance": of_logits(balance),
    "balance_in_layers": balance_in_layers,
    "contrastive": contrastive,
    "sinkhorn": of_logits(sinkhorn),
}
LOSSES = ONE_PASS | TWO_PASSES | {"halves_of_the_batch": halves}


@pytest.mark.parametrize("name", LOSSES)
def test_ragged_microbatches_on_a_mesh(name):
    check(LOSSES[name], PARAMS, batch_of(13), mesh=mesh(2), microbatches=3)


@pytest.mark.parametrize("name", ONE_PASS | TWO_PASSES)
def test_the_network_runs_on_a_quarter_of_the_batch_and_twice_only_if_it_must(name):
    (whole, largest), (flops, size) = (
        work(LOSSES[name], PARAMS, BATCH, microbatches=n) for n in (1, 4)
    )
    assert size <= largest / (1 if name == "mapped" else 4)
    assert flops <= whole * (1.001 if name in ONE_PASS else 1.5)


def in_chunks(p, b, key):
    chunks = jnp.tanh(b["x"] @ p["w"]).reshape(-1, 3, 16), b["y"].reshape(-1, 3)
    return lax.scan(lambda total, x: (total + xent(x[0] @ p["v"], x[1]).sum(), None), 0.0, chunks)[
        0
    ], None


def class_means(p, b, key):
    return (
        jax.ops.segment_sum(jnp.tanh(b["x"][:, 0] @ p["w"]), b["y"][:, 0], 5) @ p["v"]
    ).var(), None


def determinants(p, b, key):
    z = network(p, b["x"])[:, :2, :2]
    return jnp.linalg.det(z).mean() + jnp.linalg.slogdet(z + 3 * jnp.eye(2))[1].mean(), None


@pytest.mark.parametrize("loss", [in_chunks, class_means, determinants])
def test_what_cannot_be_cut_at_the_end_of_the_network(loss):
    check(loss, PARAMS, batch_of(5), microbatches=2)


def test_a_large_activation_that_reads_a_total_stays_in_microbatches():
    def loss(p, b, key):
        z = jnp.tile(network(p, b["x"]), (1, 600, 1))
        return jnp.abs(z - z.mean()).mean(), z.std()

    check(loss, PARAMS, batch_of(6), microbatches=4, tolerance=1e-4)
    step = step_of(loss, microbatches=4)
    ops = jf.walk(step, step.init(PARAMS, key=KEY), BATCH)
    assert max(t.size for op in ops for t in op.out_types) == 4 * 3600 * 5


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"mesh": mesh(2)}])
def test_a_callback_runs_as_if_the_batch_were_whole(options):
    seen = []

    def loss(p, b, key):
        z = network(p, b["x"])
        jax.debug.callback(lambda *xs: seen.append(xs), z[:, 0, 0], z.max())
        return jnp.sqrt((z**2).mean()), None

    step = step_of(loss, **options)
    jax.block_until_ready(step(step.init(PARAMS, key=KEY), BATCH))
    jax.effects_barrier()
    z = network(PARAMS, BATCH["x"])
    assert_close(jax.device_get(seen), [(z[:, 0, 0], z.max())])


def test_the_model_state_is_the_whole_batchs():
    def loss(p, b, model_state):
        z = network(p, b["x"])
        new = {
            "seen": model_state["seen"] + len(z),
            "top": jnp.maximum(model_state["top"], z.max((0, 1))),
        }
        return ((z - model_state["top"]) ** 2).mean(), new

    first = {"seen": np.int32(3), "top": np.zeros(5, np.float32)}
    step = TrainStep(loss, optax.sgd(0.1), dtype=jnp.float32, mesh=mesh(2), microbatches=2)
    state = step.init(PARAMS, first)
    value, new = loss(PARAMS, BATCH, first)
    assert_close(step.evaluate(state, BATCH).loss, value)
    assert_close(jax.device_get(step(state, BATCH)[0].model_state), new)
