"""Small matmuls that choose, and running sums that are exponentiated, stay in float32."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, normal

EXPERTS, X = normal(0, 8, 32, 32) / 6, normal(1, 512, 32)
ROUTER = normal(2, 32, 8) / 6


def mixed(gates, x, experts):
    return jnp.einsum("ted,te->td", jnp.einsum("tc,ecd->ted", x, experts), gates)


def top_two(router, experts, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    return mixed((jax.nn.one_hot(chosen, 8) * gates[..., None]).sum(1), x, experts)


def by_threshold(router, experts, x):
    logits = x @ router
    is_chosen = logits >= jnp.sort(logits)[:, -2:-1]
    return mixed(jax.nn.softmax(jnp.where(is_chosen, logits, -jnp.inf)), x, experts)


def sorted_tokens(router, experts, x):
    chosen = jax.nn.sigmoid(x @ router).argmax(-1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=8)
    return lax.ragged_dot(x[order], jnp.tile(experts, 4), sizes)[jnp.argsort(order)]


def straight_through(router, experts, x):
    p = jax.nn.softmax(x @ router)
    return mixed(p + lax.stop_gradient(jax.nn.one_hot(p.argmax(-1), 8) - p), x, experts)


def nearest_code(router, experts, x):
    distances = jnp.sum(x**2, 1)[:, None] - 2 * x @ router + jnp.sum(router**2, 0)
    return router.T[distances.argmin(-1)] @ jnp.hstack(experts)


def gate(router, experts, x):
    return jnp.where(jax.nn.sigmoid(x @ router[:, :1]) > 0.5, x @ experts[0], x)


def scanned(router, experts, x):
    layer = jax.checkpoint(lambda total, scale: (total + top_two(scale * router, experts, x), None))
    return lax.scan(layer, x, jnp.array([1.0, -1.0]))[0]


def kept(fn, *args, **options):
    matmuls = jf.amp.explain(jf.autocast(fn, **options), *args).products
    return [x.reason for x in matmuls if x.dtype == "float32"]


@pytest.mark.parametrize(
    "fn", [top_two, by_threshold, sorted_tokens, straight_through, nearest_code, gate, scanned]
)
def test_tokens_choose_as_in_float32(fn):
    assert kept(fn, ROUTER, EXPERTS, X) == ["is small, and chooses what happens next"]
    got, want = (jax.jit(f)(ROUTER, EXPERTS, X) for f in (jf.autocast(fn), fn))
    assert jnp.max(jnp.linalg.norm(got - want, axis=1) / jnp.linalg.norm(want, axis=1)) < 0.02


def test_other_matmuls_are_not_routers():
    def accuracy(router, experts, x):
        return jnp.mean((x @ experts).sum(0).dot(router).argmax(-1) == jnp.arange(512) % 8)

    def leaky(router, experts, x):
        return jax.nn.leaky_relu(x @ router) @ experts[:, :8].reshape(8, -1).repeat(4, 1)

    large = lambda router, experts, x: x[(x @ experts[0]).argmax(-1)] @ router
    unused = lambda router, experts, x: (top_two(router, experts, x), x @ experts[0])[1]
    assert not any(kept(fn, ROUTER, EXPERTS, X) for fn in (accuracy, leaky, large, unused))
    assert not kept(top_two, ROUTER, EXPERTS, X, force="router")


LOWER = jnp.tri(96)


def by_gaps(lower, steps, q):
    total = -steps @ lower.T
    gaps = jnp.where(lower > 0, total[:, :, None] - total[:, None], -jnp.inf)
    return (q @ q.mT * jnp.exp(gaps)) @ q


def by_ratio(lower, steps, q):
    total = jnp.einsum("ts,bs->bt", lower, -steps / 2)[..., None]
    return (lower * ((q * jnp.exp(total)) @ (q * jnp.exp(-total)).mT)) @ q


DECAYS = {
    "an argument": by_gaps,
    "closed over": lambda _, *args: by_ratio(LOWER, *args),
    "made of positions": lambda _, *args: by_ratio(jnp.tril(jnp.ones((96, 96))), *args),
}


@pytest.mark.parametrize("name", DECAYS)
def test_log_decays_that_a_matmul_adds_up(name):
    fn, args = DECAYS[name], (LOWER, jax.nn.softplus(normal(0, 4, 96)), normal(1, 4, 96, 8))
    assert kept(fn, *args) == ["is a running sum that is exponentiated"]
    gradient = lambda fn: jax.jit(jax.grad(lambda *xs: jnp.sum(fn(*xs) ** 2), 2))(*args)
    assert_close(gradient(jf.autocast(fn)), gradient(fn), 0.02)
