"""However a batch is cut, a step sees the whole batch's loss, or warns that it may not."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh, normal

W = normal(0, 3)
BATCH = {
    "x": normal(1, 8, 6, 3),
    "mask": np.arange(6) < np.array([6, 1, 2, 5, 0, 0, 3, 0])[:, None],
}


def of_tokens(reduce):
    return lambda w, batch, **key: reduce(jnp.cos(batch["x"] @ w) + 2, batch["mask"], **key)


def masked(each, mask):
    return jnp.sum(each * mask) / mask.sum()


MEANS = {
    "plain": masked,
    "guarded": lambda e, m: jnp.where(m, e, 0).sum() / jnp.maximum(m.sum(), 1),
    "floor_above_a_parts_count": lambda e, m: (e * m).sum() / jnp.maximum(m.sum(), 12),
    "smoothed": lambda e, m: -(e * m).sum() / (m.astype(float).sum(1).sum() + 1),
    "mean_where": lambda e, m: e.mean(where=m),
    "average": lambda e, m: jnp.average(e, weights=m * 0.5),
    "ratio_of_means": lambda e, m: (e * m).mean() / (m.mean() + 0.1),
    "reciprocal": lambda e, m: jnp.vdot(e, m) * (1 / jnp.count_nonzero(m)),
    "normalised_first": lambda e, m: jnp.sum(e * (m / m.sum())),
    "where": lambda e, m: jnp.where(m.sum() > 0, (e * m).sum() / jnp.maximum(m.sum(), 1), 0.0),
    "two_counts_and_a_mean": lambda e, m: masked(e, m) + 0.3 * masked(e**2, ~m) + e.mean(),
    "size_less_padding": lambda e, m: (e * m).sum() / (m.size - (m == 0).sum()),
    "less_one_for_each_example": lambda e, m: (e * m).sum() / (m.sum() - len(m)),
    "for_each_task": lambda e, m: jnp.mean((e * m).sum(0) / jnp.maximum(m.sum(0), 1)),
    "for_each_head": lambda e, m: jax.vmap(masked)(
        jnp.stack([e, e * e]), m[None] ^ np.arange(2)[:, None, None].astype(bool)
    ).sum(),
    "each_example_in_turn": lambda e, m: jnp.mean(jnp.stack([jnp.sqrt(x.mean()) for x in e])),
    "printing": lambda e, m: jax.debug.callback(lambda _: None, m.sum()) or masked(e, m),
    "jitted": jax.jit(masked),
    "per_example": lambda e, m: jnp.mean((e * m).sum(1) / (m.sum(1) + 1)),
}


def check(fn, batch=BATCH, **options):
    step = TrainStep(fn, optax.sgd(1.0), dtype=jnp.float32, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state, metrics = step(step.init(W), batch)
    value, grads = jax.value_and_grad(fn)(W, batch)
    assert_close(jax.device_get((metrics.loss, state.params)), jax.device_get((value, W - grads)))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_a_count(name):
    check(of_tokens(MEANS[name]), mesh=mesh(2), microbatches=2)
    if name != "each_example_in_turn":
        check(of_tokens(MEANS[name]), microbatches=8)


def test_a_penalty_and_a_scalar_over_the_count():
    def fn(w, b):
        total = of_tokens(lambda e, m: jnp.sum(e * m))(w, b)
        return total / (b["mask"].sum() * b["t"]) + jnp.sum(w**2) / b["mask"].sum()

    check(fn, {**BATCH, "t": np.float32(2)}, microbatches=4)


def test_a_fraction_in_aux_changes_no_guard():
    fn = of_tokens(lambda e, m: ((e * m).sum() / jnp.maximum(n := m.sum(), 12), n / m.size))
    step = TrainStep(fn, optax.sgd(1.0), dtype=jnp.float32, microbatches=4, has_aux=True)
    assert_close(tuple(step.evaluate(step.init(W), BATCH)), fn(W, BATCH))


def test_a_perplexity_in_aux_is_reported():
    fn = of_tokens(lambda e, m: (loss := masked(e, m), jnp.exp(loss)))
    step = TrainStep(fn, optax.sgd(1.0), dtype=jnp.float32, microbatches=2, has_aux=True)
    with pytest.warns(UserWarning, match="after the step"):
        assert_close(step.evaluate(step.init(W), BATCH).loss, fn(W, BATCH)[0])


def test_a_count_that_is_drawn_at_random():
    drawn = lambda e, m, key: masked(jnp.ones_like(e), jax.random.bernoulli(key, 0.05, m.shape))
    step = TrainStep(of_tokens(drawn), optax.sgd(1.0), microbatches=4)
    assert step.evaluate(step.init(W, key=jax.random.key(0)), BATCH).loss == pytest.approx(1)


def test_a_loss_that_adds_up_over_the_devices_itself():
    own = lambda e, m: lax.psum((e * m).sum(), "i") / lax.psum(m.sum(), "i")
    step = TrainStep(
        of_tokens(own), optax.sgd(1.0), dtype=jnp.float32, mesh=mesh(2), microbatches=2
    )
    assert_close(step.evaluate(step.init(W), BATCH).loss, of_tokens(masked)(W, BATCH))


def test_aux_is_weighted_too_but_a_count_stays_a_count():
    fn = of_tokens(lambda e, m: (masked(e, m), {"high": masked(e > 2, m), "tokens": m.sum()}))
    step = TrainStep(fn, optax.sgd(1.0), dtype=jnp.float32, microbatches=4, has_aux=True)
    state = step.init(W)
    assert_close(tuple(step.evaluate(state, BATCH)), fn(W, BATCH))
    assert_close(step(state, BATCH)[1].aux, fn(W, BATCH)[1])


HIDDEN = {
    "checkpoint": jax.checkpoint(masked),
    "cond": lambda e, m: lax.cond(m.sum() > 0, lambda: masked(e, m), lambda: 0.0),
    "scan": lambda e, m: jnp.divide(
        *lax.scan(lambda c, x: ((c[0] + x[0] @ x[1], c[1] + x[1].sum()), None), (0.0, 0), (e, m))[0]
    ),
}
UNCLEAR = {
    "root": lambda e, m: jnp.sqrt(masked(e, m)),
    "count_from_the_model": lambda e, m: masked(e, e > 2),
    "standardised": lambda e, m: jnp.mean(e * (m - m.mean())),
    "penalty_in_the_sum": lambda e, m: ((e * m).sum() + jnp.sum(W**2)) / m.sum(),
    "balanced_classes": lambda e, m: jnp.sum(e / jnp.bincount(m.ravel() * 1, length=2)[m * 1]),
    "dice": lambda e, m: (e * m).sum() / (e.sum() + m.sum()),
}


@pytest.mark.parametrize("name", HIDDEN | UNCLEAR)
def test_doubt_is_reported(name):
    step = TrainStep(of_tokens((HIDDEN | UNCLEAR)[name]), optax.sgd(1.0), microbatches=2)
    with pytest.warns(UserWarning, match=r"at .*test_weighting.py:\d+.*weight="):
        step.lower(step.init(W), BATCH)


@pytest.mark.parametrize("name", HIDDEN)
def test_weight_covers_the_rest(name):
    check(of_tokens(HIDDEN[name]), mesh=mesh(2), microbatches=2, weight=lambda b: b["mask"].sum())


def test_a_whole_batchs_count_in_the_batch_is_reported():
    step = TrainStep(lambda w, b: (b["x"] @ w).sum() / b["n"], optax.sgd(1.0), microbatches=2)
    with pytest.warns(UserWarning, match="weight="):
        step.lower(step.init(W), {**BATCH, "n": 17.0})


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"mesh": mesh(), "sharding": "fsdp"}])
def test_scalars_and_none_in_a_batch(options):
    fn = lambda w, b: b["beta"] * of_tokens(masked)(w, b) / b["rate"]
    check(fn, {**BATCH, "beta": np.float32(0.5), "rate": 3, "absent": None}, **options)


def test_a_graph_is_a_batch_where_nothing_is_split():
    graph = {"nodes": normal(1, 5, 3), "senders": np.arange(11) % 5}
    check(lambda w, g: jnp.mean((g["nodes"] @ w)[g["senders"]] ** 2), graph)
