"""Routers and spellings of mixtures. `python -m tests.experts.mixtures 0 300` checks many seeds."""

import random

import tests.conftest  # noqa: F401  # isort: skip  # It sets XLA's flags before JAX starts.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, check_seeds, normal

COUNT, CHOSEN, WIDTH, HIDDEN = 6, 2, 8, 12


def parameters(count=COUNT):
    experts = {
        "up": normal(0, count, WIDTH, HIDDEN) / 3,
        "gate": normal(1, count, WIDTH, HIDDEN) / 3,
        "down": normal(2, count, HIDDEN, WIDTH) / 3,
        "bias": normal(3, count, WIDTH) / 3,
    }
    return {
        "experts": experts,
        "router": normal(4, WIDTH, count),
        "shared": normal(5, WIDTH, WIDTH),
    }


# Each gives the chosen experts' weights and indices, from the router's scores.


def softmax_of_the_best(scores):
    best, ids = lax.top_k(scores, CHOSEN)
    return jax.nn.softmax(best), ids


def best_of_the_softmax(scores):
    best, ids = lax.top_k(jax.nn.softmax(scores), CHOSEN)
    return best / best.sum(-1, keepdims=True), ids


def sigmoid_with_a_bias(scores):
    affinities = jax.nn.sigmoid(scores)
    _, ids = lax.top_k(affinities + jnp.linspace(0, 0.1, scores.shape[-1])[None, None], CHOSEN)
    return jnp.take_along_axis(affinities, ids, -1), ids


def switch(scores):
    return jax.nn.softmax(scores).max(-1, keepdims=True), scores.argmax(-1, keepdims=True)


def by_sorting(scores):
    ids = jnp.argsort(-scores)[..., :CHOSEN]
    return jnp.tanh(jnp.take_along_axis(scores, ids, -1)), ids


RANKERS = [softmax_of_the_best, best_of_the_softmax, sigmoid_with_a_bias, switch, by_sorting]

# Each gives a gate for every expert.


def by_one_hot(scores, rank):
    weights, ids = rank(scores)
    return (jax.nn.one_hot(ids, scores.shape[-1]) * weights[..., None]).sum(-2)


def by_einsum(scores, rank):
    weights, ids = rank(scores)
    return jnp.einsum("btke,btk->bte", jax.nn.one_hot(ids, scores.shape[-1]), weights)


def by_scatter(scores, rank):
    weights, ids = rank(scores)
    return jnp.put_along_axis(jnp.zeros_like(scores), ids, weights, -1, inplace=False)


def by_masking_the_scores(scores, _):
    lowest = lax.top_k(scores, CHOSEN)[0][..., -1:]
    return jax.nn.softmax(jnp.where(scores >= lowest, scores, -jnp.inf))


def by_threshold(scores, _):
    return jnp.where(jax.nn.sigmoid(scores) > 0.8, jax.nn.sigmoid(scores), 0)


def by_relu(scores, _):
    return jax.nn.relu(scores - 1)


GATES = [by_one_hot, by_einsum, by_scatter, by_masking_the_scores, by_threshold, by_relu]

# Each gives an expert's hidden features. `dot` multiplies by one of its matrices.


def swiglu(dot, x):
    return jax.nn.silu(dot(x, "gate")) * dot(x, "up")


def relu(dot, x):
    return jax.nn.relu(dot(x, "up"))


def interleaved(dot, x):
    both = dot(x, "up")
    gate, up = both[..., ::2].clip(max=1.0), both[..., 1::2]
    return jnp.concatenate([gate * up, jax.nn.gelu(up)], -1)


def normalised(dot, x):
    hidden = dot(x, "up")
    return hidden * lax.rsqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-3)


HIDDENS = [swiglu, relu, interleaved, normalised]


def one_expert(w, x, hidden):
    return hidden(lambda x, name: x @ w[name], x) @ w["down"] + w["bias"][None, None]


def all_hidden(w, x, hidden):
    return hidden(lambda x, name: jnp.einsum("btd,edf->btef", x, w[name]), x)


def all_experts(w, x, hidden):
    outputs = jnp.einsum("btef,efd->bted", all_hidden(w, x, hidden), w["down"])
    return outputs + w["bias"][None, None]


def nth(w, index):
    return jax.tree.map(lambda x: x[index], w)


# Each takes the experts' weights, the tokens, an expert's hidden layer, and all the gates.


def einsum(w, x, hidden, gates):
    return jnp.einsum("bte,bted->btd", gates, all_experts(w, x, hidden))


def gates_inside(w, x, hidden, gates):
    return jnp.einsum("btef,efd->btd", all_hidden(w, x, hidden) * gates[..., None], w["down"])


def one_wide_matrix(w, x, hidden, gates):
    gated = all_hidden(w, x, hidden) * gates[..., None]
    return gated.reshape(*x.shape[:2], -1) @ w["down"].reshape(-1, WIDTH)


def gates_first(w, x, _, gates):
    inner = jnp.einsum("bted,edf->btef", x[:, :, None] * gates[..., None], w["up"])
    return jnp.einsum("btef,efd->bted", jax.nn.silu(inner), w["down"]).sum(2)


def vmap(w, x, hidden, gates):
    outputs = jax.vmap(lambda w: one_expert(w, x, hidden))(w)
    return (
        (outputs.reshape(len(outputs), -1, WIDTH) * gates.reshape(-1, len(outputs)).T[..., None])
        .sum(0)
        .reshape(x.shape)
    )


def with_dropout(w, x, hidden, gates):
    features = all_hidden(w, x, hidden)
    features = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, features.shape), features, 0)
    return (jnp.einsum("btef,efd->bted", features, w["down"]) * gates[..., None]).sum(2)


def python_loop(w, x, hidden, gates):
    count = gates.shape[-1]
    return sum(gates[..., e, None] * one_expert(nth(w, e), x, hidden) for e in range(count))


def scan(w, x, hidden, gates):
    step = lambda total, each: (total + each[1][..., None] * one_expert(each[0], x, hidden), None)
    return lax.scan(step, jnp.zeros_like(x), (w, jnp.moveaxis(gates, -1, 0)))[0]


def fori_loop(w, x, hidden, gates):
    step = lambda e, total: total + gates[..., e, None] * one_expert(nth(w, e), x, hidden)
    return lax.fori_loop(0, gates.shape[-1], step, x)


def lax_map(w, x, hidden, gates):
    return jnp.einsum("ebtd,bte->btd", lax.map(lambda w: one_expert(w, x, hidden), w), gates)


BY_GATES = [einsum, gates_inside, one_wide_matrix, gates_first, vmap, with_dropout]
BY_GATES += [python_loop, scan, fori_loop, lax_map]

# These take the chosen experts' weights and indices in place of the gates.


def picking(w, x, hidden, weights, ids):
    picked = jnp.take_along_axis(all_experts(w, x, hidden), ids[..., None], 2)
    return (picked * weights[..., None]).sum(2)


def indexing(w, x, hidden, weights, ids):
    outputs = jax.vmap(lambda w: one_expert(w, x, hidden))(w).reshape(len(w["up"]), -1, WIDTH)
    picked = outputs[ids.reshape(-1, ids.shape[-1]), jnp.arange(outputs.shape[1])[:, None]]
    return (picked.reshape(*ids.shape, -1) * weights[..., None]).sum(2)


def gathering(w, x, hidden, weights, ids):
    features = hidden(lambda x, name: jnp.einsum("btd,btkdf->btkf", x, w[name][ids]), x)
    outputs = jnp.einsum("btkf,btkfd->btkd", features, w["down"][ids]) + w["bias"][ids]
    return jnp.einsum("btk,btkd->btd", weights, outputs)


def gathering_in_one_sum(w, x, hidden, weights, ids):
    take = lambda name: jnp.take(w[name], ids, 0)
    features = hidden(lambda x, name: jnp.einsum("btd,btkdf->btkf", x, take(name)), x)
    return jnp.einsum("btkf,btkfd->btd", features * weights[..., None], take("down"))


def ragged(w, x, hidden, weights, ids):
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w["up"]))
    dot = lambda rows, name: lax.ragged_dot(rows, w[name], sizes)
    rows = dot(hidden(dot, x.reshape(-1, WIDTH)[order // ids.shape[-1]]), "down")
    return (rows[jnp.argsort(order)].reshape(*ids.shape, -1) * weights[..., None]).sum(2)


def loop_over_indices(w, x, hidden, weights, ids):
    gate = lambda e: jnp.where(ids == e, weights, 0).sum(-1, keepdims=True)
    return sum(gate(e) * one_expert(nth(w, e), x, hidden) for e in range(len(w["up"])))


BY_INDICES = [picking, indexing, gathering, gathering_in_one_sum, ragged, loop_over_indices]


def layer(spelling=einsum, gates=by_one_hot, rank=softmax_of_the_best, hidden=swiglu):
    """A loss of a mixture with a shared expert and a balancing term."""

    def loss(params, x, bias):
        scores = x @ params["router"] + bias[None, None]
        routing = [gates(scores, rank)] if spelling in BY_GATES else rank(scores)
        out = spelling(params["experts"], x, hidden, *routing) + jnp.tanh(x @ params["shared"])
        load = jax.nn.one_hot(scores.argmax(-1), len(bias)).mean((0, 1))
        return jnp.sin(out).mean() + 0.1 * load @ jax.nn.softmax(scores).mean((0, 1))

    return loss


def routings(shape=(2, 40), count=COUNT):
    """Tokens and the router's bias: even, all on two experts, uneven, and with ties."""
    x = normal(9, *shape, WIDTH)
    yield x, jnp.zeros(count)
    yield x, 30.0 * (jnp.arange(count) < CHOSEN)
    yield x, jnp.linspace(-3, 3, count)
    yield x * (np.arange(shape[1]) % 2)[None, :, None], jnp.ones(count)


def rows(fn, *args):
    return [x for x in jf.amp.explain(fn, *args).fusions if x.kind == "experts"]


def assert_same_for_any_routing(fn, shape=(2, 40), transform=jf.fuse, tolerance=1e-5):
    ours, plain = (jax.jit(jax.value_and_grad(f, (0, 1, 2))) for f in (transform(fn), fn))
    for batch in routings(shape):
        assert_close(ours(parameters(), *batch), plain(parameters(), *batch), tolerance)


def check(seed):
    """Compare a random mixture with the plain one, and say whether it was routed."""
    pick = random.Random(seed)
    choices = BY_GATES + BY_INDICES, GATES, RANKERS, HIDDENS
    fn = layer(*map(pick.choice, choices))
    wrap, shape = (
        pick.choice([lambda f: f, jax.jit, jax.checkpoint]),
        pick.choice([(2, 40), (1, 3), (3, 101)]),
    )
    assert_same_for_any_routing(wrap(fn), shape)
    return any(row.fused for row in rows(jf.fuse(wrap(fn)), parameters(), *next(routings(shape))))


if __name__ == "__main__":
    check_seeds(check, "routed")
