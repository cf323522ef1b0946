"""Random computations over all pairs. To try many: `python -m tests.fuse.pair_programs 0 200`."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxform._fuse.regions import notes, pairs, seeds
from tests.fuse import programs
from tests.helpers import check_seeds, normal


@contextlib.contextmanager
def small_thresholds():
    with (
        programs.small_thresholds(),
        mock.patch.object(notes, "LARGE", seeds.LARGE),
        mock.patch.object(seeds, "LONG", 64),
        mock.patch.object(pairs, "FEWEST", 2**11),
    ):
        yield


def distances(x, y):
    return jnp.square(x[:, None] - y).sum(-1)


def by_matmul(x, y):
    return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T


def by_vmap(x, y):
    return jax.vmap(jax.vmap(lambda a, b: jnp.sin(a - b) @ a, (0, None)), (None, 0))(x, y).T


def in_a_scan(s, axis):
    step = lambda f, _: (jnp.tanh(s * jnp.expand_dims(f, axis)).mean(axis) + f / 2, None)
    return lax.scan(step, jnp.ones(s.shape[1 - axis]), length=2)[0]


SEEDS = distances, by_matmul, by_vmap, lambda x, y: x[:, :1] * y[:, 0], lambda x, y: x @ y.T
# Each gives a vector, from a matrix and an axis.
STATISTICS = (
    jnp.mean,
    jnp.max,
    jnp.min,
    jnp.std,
    jax.nn.logsumexp,
    in_a_scan,
    lambda s, axis: lax.top_k(jnp.moveaxis(s, axis, 1), 2)[0][:, 1],
    lambda s, axis: jnp.take_along_axis(s, s.argmin(axis, keepdims=True), axis).squeeze(axis),
    lambda s, axis: jnp.moveaxis(s, axis, 1) @ jnp.cos(jnp.arange(s.shape[axis])) / 9,
    lambda s, axis: jnp.cumsum(s, axis).mean(axis) / 9,
)
# Each gives a matrix.
STEPS = (
    lambda s, axis: jnp.sin(s),
    lambda s, axis: s.T,
    lambda s, axis: s / (1 + jnp.abs(s.max())),
    lambda s, axis: s - s.mean(),
    lambda s, axis: s[3:] if axis else s[:, 2:],
    lambda s, axis: jnp.concatenate([s, s / 2], axis),
    lambda s, axis: jnp.where(jnp.tri(*s.shape, dtype=bool), s, s / 3),
    lambda s, axis: jnp.fill_diagonal(s, 0.25, inplace=False),
    jax.nn.log_softmax,
    lambda s, axis: 9 * jax.nn.softmax(s, axis),
)
ENDS = jnp.mean, jnp.max, jax.nn.logsumexp, jnp.diag, lambda s: jnp.diag(s, -2), jnp.trace


def random_program(seed):
    def fn(points, _):
        rng = np.random.default_rng(seed)
        pick = lambda options: options[rng.integers(len(options))]
        s, results = pick(SEEDS)(*points), []
        for _ in range(rng.integers(1, 5)):
            axis, choice = int(rng.integers(2)), rng.random()
            if choice < 0.4:
                s = pick(STEPS)(s, axis)
                continue
            statistic = pick(STATISTICS)(s, axis)
            if choice < 0.6:
                results.append(pick((jnp.mean, jnp.sin))(statistic))
            else:  # In a square, a statistic of the rows may be read along the columns.
                along = pick((0, 1)) if s.shape[0] == s.shape[1] else axis
                s = s - jnp.expand_dims(jnp.tanh(statistic), along)
        return [*results, pick(ENDS)(s), pick(STATISTICS)(s, pick((0, 1)))]

    lengths = np.random.default_rng([seed, 1]).choice([64, 67, 96], 2)
    return fn, ([normal(seed + i, n, 3) for i, n in enumerate(lengths)], ())


def check(seed):
    with small_thresholds():
        return programs.check(seed, random_program)


if __name__ == "__main__":
    check_seeds(check, "fused")
