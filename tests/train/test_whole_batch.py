"""A mesh and microbatches change how a step is computed, and never what it gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxform as jf
from jaxform.train import TrainStep
from tests.helpers import assert_close, mesh, normal
from tests.train.oracle import KEY, check, step_of, work

xent = optax.softmax_cross_entropy_with_integer_labels
PARAMS = {"w": normal(0, 3, 16) / 2, "v": normal(1, 16, 5) / 4, "t": np.float32(0.5)}


def batch_of(size):
    return {
        "x": normal(2, size, 6, 3) + np.linspace(-1, 1, size, dtype=np.float32)[:, None, None],
        "y": np.random.default_rng(3).integers(0, 5, (size, 6), np.int32),
        "mask": np.arange(6) < np.resize([6, 1, 2, 5, 0, 0, 3, 0], size)[:, None],
        "reward": np.sort(normal(4, size)),
    }


BATCH = batch_of(16)


def network(p, x):
    return jnp.tanh(x @ p["w"]) @ p["v"]


def of_tokens(reduce):
    return lambda p, b, key: (reduce(xent(network(p, b["x"]), b["y"]), b["mask"]), None)


def of_logits(reduce):
    return lambda p, b, key: (reduce(network(p, b["x"]), b), None)


def masked(each, mask):
    return jnp.sum(each * mask) / mask.sum()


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


def with_dropout(p, b, key):
    keys = jax.random.split(key, len(b["x"]))
    x = b["x"] + jax.vmap(lambda key: jax.random.normal(key, (6, 3)))(keys)
    return (network(p, x * jax.random.bernoulli(key, 0.5, x.shape)) ** 2).mean(), None


def mixup(p, b, key):
    order = jax.random.permutation(key, len(b["x"]))
    return xent(network(p, 0.7 * b["x"] + 0.3 * b["x"][order]), b["y"][order]).mean(), None


def gradient_penalty(p, b, key):
    slopes = jax.grad(lambda x: network(p, x).mean())(b["x"])
    return (jnp.sqrt((slopes**2).sum((1, 2))) - 1).mean(), None


def with_metrics(p, b, key):
    z = network(p, b["x"])
    loss, right = masked(xent(z, b["y"]), b["mask"]), z.argmax(-1) == b["y"]
    aux = {"top": z.max(), "right": right.sum(), "any": right.any(), "perplexity": jnp.exp(loss)}
    aux |= {
        "logits": z.T,
        "classes": jnp.bincount(z.argmax(-1).ravel(), length=5),
        "rank": z[:, 0, 0].argsort(),
    }
    return loss + 0.1 * jnp.sum(p["w"] ** 2), aux


def in_groups(p, b, key):
    h = jnp.tanh(b["x"] @ p["w"])
    z = h.reshape(-1, 2, 6, 16) @ p["v"]
    return (z * jax.nn.softmax(z.mean((2, 3)))[..., None, None]).mean(), None


def halves_before_the_head(p, b, key):
    h, half = jnp.tanh(b["x"] @ p["w"]), len(b["x"]) // 2
    return jnp.tanh(h[:half] @ p["v"] - h[half:] @ p["v"]).mean(), None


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


def contrastive(p, b, key):
    left, right = (network(p, x).mean(1) for x in (b["x"], b["x"] ** 2))
    scores, labels = left @ right.T / p["t"], jnp.arange(len(left))
    return (xent(scores, labels) + xent(scores.T, labels)).mean(), None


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


@pytest.mark.parametrize("loss", [in_groups, halves_before_the_head])
def test_examples_that_belong_together_stay_in_one_microbatch(loss):
    check(loss, PARAMS, batch_of(14), mesh=mesh(2), microbatches=2)
    (whole, largest), (flops, size) = (work(loss, PARAMS, BATCH, microbatches=n) for n in (1, 4))
    assert (flops, size) == (whole, largest / 4)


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


def test_tables_that_outnumber_the_arrays_of_examples():
    def loss(p, b, key):
        x = b["x"]
        for _ in range(2):
            x = network(p, (x * b["cos"] + x[..., ::-1] * b["sin"]).cumsum(1))[..., :3]
        return (x**2).mean(), None

    batch = {"x": BATCH["x"], "cos": normal(5, 6, 3), "sin": normal(6, 6, 3)}
    check(loss, PARAMS, batch, microbatches=2)
    assert work(loss, PARAMS, batch, microbatches=2)[0] == work(loss, PARAMS, batch)[0]


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loss_with_a_named_sharding(microbatches):
    rows = jax.sharding.NamedSharding(mesh(2), jax.P("i"))
    loss = of_logits(lambda z, b: lax.with_sharding_constraint(z, rows).var())
    check(loss, PARAMS, BATCH, mesh=mesh(2), microbatches=microbatches)


def test_keys_of_a_generator_that_treats_an_array_as_one():
    def loss(p, b, key):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.key(0, impl="unsafe_rbg"), b["y"][:, 0]
        )
        return lax.map(
            lambda x: network(p, x[0]).sum() * jax.random.normal(x[1]), (b["x"], keys)
        ).mean(), None

    check(loss, PARAMS, BATCH, microbatches=2)


def batch_norm(p, b, key):
    h = b["x"] @ p["w"]
    h = h - h.mean(0)  # Here the examples meet.
    return xent(h * lax.rsqrt(h.var(0) + 1e-5) @ p["v"], b["y"]).mean(), None


@pytest.mark.parametrize("loss", [with_metrics, with_dropout, contrastive, batch_norm])
@pytest.mark.parametrize("size", [3, 16])
def test_a_mesh_alone(loss, size):
    check(loss, PARAMS, batch_of(size), mesh=mesh())


@pytest.mark.parametrize("loss", [with_metrics, with_dropout, contrastive])
def test_ragged_microbatches_with_split_weights(loss):
    check(loss, PARAMS, batch_of(13), mesh=mesh(2), sharding="fsdp", microbatches=2)


def test_a_batch_of_one():
    check(with_metrics, PARAMS, batch_of(1), microbatches=2)


def test_a_large_activation_that_meets_a_total_stays_in_tiles():
    def loss(p, b, key):
        z = jnp.tile(network(p, b["x"]), (1, 600, 1))
        return jnp.abs(z - z.mean()).mean(), z.std()

    check(loss, PARAMS, batch_of(6), microbatches=4, tolerance=1e-4)
    step = step_of(loss, microbatches=4)
    ops = jf.walk(step, step.init(PARAMS, key=KEY), BATCH)
    assert max(t.size for op in ops for t in op.out_types) == 4 * 3600 * 5


def in_layers(p, b, key):
    def layer(x, _):
        x = x + network(p, x)[..., :3]
        return x / x.std(0), None  # Here the examples meet.

    return lax.scan(layer, b["x"], length=2)[0].max(), None


def across_examples(p, b, key):
    h = jnp.cumsum(b["x"] @ p["w"], 0)  # Here the examples meet.
    return (h @ p["v"]).var(), None


@pytest.mark.parametrize("loss", [batch_norm, in_layers, across_examples])
@pytest.mark.parametrize("options", [{}, {"mesh": mesh(2)}])
def test_a_meeting_in_the_middle_is_refused_with_its_line(loss, options):
    step = step_of(loss, microbatches=2, **options)
    state = step.init(PARAMS, key=KEY)
    with pytest.raises(jf.UnsupportedError, match="independent=True") as refusal:
        step(state, BATCH)
    line = int(re.search(r"test_whole_batch.py:(\d+)", str(refusal.value))[1])
    with open(__file__) as source:
        assert source.readlines()[line - 1].endswith("# Here the examples meet.\n")
    assert_close(jax.device_get(state.params), PARAMS, 0)


def with_backward(rule):
    call = jax.custom_vjp(lambda x: x)
    call.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return call


@jax.custom_vjp
def dense(x, w):
    return x @ w


dense.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (
        g @ saved[1].T + 0.01,
        jnp.einsum("bti,bto->io", saved[0], g.clip(-0.002, 0.002)),
    ),
)


def spike_guard(g):
    return lax.cond(jnp.linalg.norm(g) > 0.1, jnp.zeros_like, lambda g: g, g)


def in_float8(g):
    return g.astype(jnp.float8_e5m2).astype(g.dtype)


def scaled_by_a_total(p, x):
    z = jnp.tile(network(p, x), (1, 1, 600))
    return (z * with_backward(lambda g: g.clip(-0.01, 0.01))(p["t"] / lax.stop_gradient(z).max()))[
        ..., :5
    ]


def test_a_backward_rule_that_normalises_the_outputs_gradient():
    normalised = with_backward(lambda g: g / jnp.linalg.norm(g))
    check(of_logits(lambda z, b: xent(normalised(z), b["y"]).mean()), PARAMS, BATCH, microbatches=2)


def test_backward_rules_that_treat_each_example_alone():
    def loss(p, b, key):
        h = with_backward(lambda g: g.clip(-0.001, 0.001))(
            jax.nn.relu(b["x"] @ with_backward(jnp.negative)(p["w"]))
        )
        return xent(dense(h, p["v"]), b["y"]).mean(), None

    check(loss, PARAMS, batch_of(7), microbatches=2)


@pytest.mark.parametrize(
    "apply",
    [
        lambda p, x: network(p | {"w": with_backward(lambda g: g.clip(-0.01, 0.01))(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(lambda g: g + 1)(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(spike_guard)(p["w"])}, x),
        lambda p, x: network(p | {"w": with_backward(in_float8)(p["w"])}, x),
        lambda p, x: network(
            p, with_backward(lambda g: g / jnp.linalg.norm(g))(network(p, x))[..., :3]
        ),
        scaled_by_a_total,
    ],
)
def test_backward_rules_that_need_the_whole_gradient(apply):
    loss = lambda p, b, key: (xent(apply(p, b["x"]), b["y"]).mean(), None)
    with pytest.raises(jf.UnsupportedError, match=r" at .*test_whole_batch.py"):
        check(loss, PARAMS, BATCH, microbatches=2)
    check(loss, PARAMS, BATCH, mesh=mesh())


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


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"sharding": "fsdp"}])
def test_a_loss_that_names_the_meshs_axis(options):
    def mean(each, mask):
        assert lax.axis_size("i") == 1
        everyones = lax.all_gather(each * mask, "i", tiled=True)
        return (everyones.sum() + lax.axis_index("i")) / lax.psum(mask.sum(), "i")

    step = step_of(of_tokens(mean), mesh=mesh(2), **options)
    _, metrics = step(step.init(PARAMS, key=KEY), BATCH)
    assert_close(metrics.loss, of_tokens(masked)(PARAMS, BATCH, None)[0])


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
