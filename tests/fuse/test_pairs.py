"""Computations over all pairs, against the same code in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform._fuse.regions import pairs
from tests.fuse import pair_programs
from tests.fuse.checks import assert_rows_close, assert_same_function, fusions, largest_array
from tests.fuse.pair_programs import distances
from tests.helpers import normal

N, M = 67, 70
X, Y, Z = normal(0, N, 3), normal(1, M, 3), normal(2, N, 3)
W = normal(3, 12, 9)
I = np.arange(N)  # noqa: E741


@pytest.fixture(autouse=True)
def _small_thresholds():
    with pair_programs.small_thresholds():
        yield


def sinkhorn_step(costs, f):
    g = -jax.nn.logsumexp(f[:, None] - costs, 0)
    return -jax.nn.logsumexp(g - costs, 1), g


def scanned(x, y, cost=distances):
    costs = cost(x, y)
    f, g = lax.scan(lambda f, _: sinkhorn_step(costs, f), jnp.zeros(len(x)), length=3)
    return (jnp.exp(f[:, None] + g[-1] - costs) * costs).sum()


def unrolled(x, y):
    costs, f = distances(x, y), jnp.zeros(len(x))
    for _ in range(3):
        f, g = sinkhorn_step(costs / costs.max(), f)
    return f, g


def nested(x, y):
    costs = distances(x, y)
    inner = lambda f: lax.fori_loop(0, 2, lambda _, f: sinkhorn_step(costs, f)[0], f)
    return lax.cond(x[0, 0] < 9, inner, jnp.sin, x[:, 0])


def gravity(x, y):
    offsets = x[:, None] - y
    return (offsets * (jnp.square(offsets).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


def by_coordinate(x, y):
    dx, dy = x[:, None, 0] - y[:, 0], x[:, None, 1] - y[:, 1]
    return (dx / (1 + dx**2 + dy**2)).sum(1), jnp.sin(dy).sum(0)


def by_vmap(x, y):
    kernel = lambda a, b: jnp.exp(-jnp.vdot(a - b, a - b))
    return jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(x, y) @ y


def normalised(x, y):
    """The degrees are read along both axes."""
    kernel = jnp.exp(-distances(x, x))
    degrees = kernel.sum(1)
    return (kernel / jnp.sqrt(degrees[:, None] * degrees) / degrees) @ x


def of_distances(fn):
    return lambda x, y: fn(distances(x, y))


PROGRAMS = {
    "kernel_sum": lambda x, y: jnp.sin(jnp.exp(-distances(x, y)) @ y).mean(),
    "chamfer": of_distances(lambda d: d.min(0).mean() + d.min(1).mean()),
    "chamfer_by_matmul": lambda x, y: [pair_programs.by_matmul(x, y).min(i) for i in (0, 1)],
    "hausdorff": of_distances(lambda d: jnp.maximum(d.min(0).max(), d.min(1).max())),
    "nearest": lambda x, y: (y[distances(x, y).argmin(1)], x[distances(x, y).argmin(0)]),
    "closest_pair": lambda x, y: (x.sum(), jnp.float32(distances(x, y).argmin())),
    "closest_pairs": of_distances(lambda d: [z * 1.0 for z in lax.top_k(-d.ravel(), 3)]),
    "assignments": lambda x, y: (lambda d: (d == d.min(1)[:, None]).T @ x)(distances(x, y)),
    "top_k_each_way": of_distances(lambda d: [lax.top_k(z, 2)[0] for z in (d, d.T)]),
    "sorted_columns": of_distances(lambda d: jnp.sort(d, 0)[1]),
    "logsumexp_of_all": of_distances(jax.nn.logsumexp),
    "dual_softmax": of_distances(lambda d: (jax.nn.softmax(d, 0) * jax.nn.softmax(d, 1)).sum(1)),
    "soft_assignment": lambda x, y: jax.nn.softmax(-distances(x, y), 0).T @ x,
    "norm": lambda x, y: jnp.linalg.norm(x[:, None] - y, axis=-1).mean(),
    "largest_coordinate": lambda x, y: jnp.abs(x[:, None] - y).max(-1).min(0),
    "cross_product": lambda x, y: jnp.sin(jnp.cross(x[:, None], y)).sum(0),
    "meshgrid": lambda x, y: jnp.hypot(*map(jnp.sin, jnp.meshgrid(x[:, 0], y[:, 0]))).sum(),
    "batched": lambda x, y: jax.vmap(lambda s: distances(x * s, y).min(0))(x[:2, 0]),
    "scanned_by_matmul": lambda x, y: scanned(x, y, pair_programs.by_matmul),
    "checkpointed": lambda x, y: jax.checkpoint(lambda d: d.min(0))(distances(x, y)),
    **{fn.__name__: fn for fn in (scanned, unrolled, nested, gravity, by_coordinate, by_vmap)},
    "normalised": normalised,
}


def total(fn):
    return lambda *args: sum(x.sum() for x in jax.tree.leaves(fn(*args)))


def assert_fused(fn, *args):
    assert_same_function(fn, args, 2e-5)
    assert largest_array(total(jf.fuse(fn)), *args) < N * N


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_array_of_pairs_is_whole(name):
    assert_fused(PROGRAMS[name], X, Y)


DIAGONALS = {
    "diag": jnp.diag,
    "above": lambda s: jnp.diagonal(s, 5),
    "below": lambda s: jnp.diagonal(s, -5),
    "indices": lambda s: s[I, I],
    "einsum": lambda s: jnp.einsum("ii->i", s),
    "trace": jnp.trace,
    "strided": lambda s: s.ravel()[:: N + 1],
    "labels": lambda s: jnp.take_along_axis(s, I[None], 0),
    "filled": lambda s: jnp.fill_diagonal(s, -jnp.inf, inplace=False).max(0),
    "added": lambda s: s.at[jnp.diag_indices(N)].add(X[:, 0]).max(1),
    "removed": lambda s: (s - jnp.diag(jnp.diag(s))).min(1),
}


@pytest.mark.parametrize("name", DIAGONALS)
def test_a_diagonal_of_a_softmax_in_each_direction(name):
    def both(x, y):
        scores = x @ y.T
        return [DIAGONALS[name](jax.nn.log_softmax(scores, axis)) for axis in (0, 1)]

    assert_fused(both, X, Z)


def clip(x, y):
    scores, loss = x @ y.T, optax.softmax_cross_entropy_with_integer_labels
    return loss(scores, I).mean() + loss(scores.T, I).mean()


def test_clip_makes_its_gradient_in_one_loop_for_each_direction():
    assert_fused(clip, X, Z)
    text = jax.jit(jax.grad(jf.fuse(clip), (0, 1))).lower(X, Z).as_text()
    assert text.count("stablehlo.while") == 2


def test_ties_and_nans_choose_as_in_plain_jax():
    def best(x, y):
        d = distances(x, y)
        return d.argmin(), d.T.argmax(), d.argmin(0), lax.top_k(d.ravel(), 4), d.min(0)

    for x in (X.round(), X.round().at[40, 1].set(jnp.nan)):
        got, want = (jax.jit(fn)(x, Y.round()) for fn in (jf.fuse(best), best))
        jax.tree.map(np.testing.assert_array_equal, got, want)


def test_a_while_loop_makes_its_costs_on_blocks():
    def solve(x, y):
        costs = distances(x, y)
        step = lambda fs: (sinkhorn_step(costs, fs[0])[0], fs[0])
        is_moving = lambda fs: jnp.ptp(fs[0] - fs[1]) > 1e-2
        return lax.while_loop(is_moving, step, (x[:, 0], x[:, 1]))[0]

    assert {f.fused for f in fusions(solve, X, Y)} == {True}
    assert f"{N}x{M}" not in jax.jit(jf.fuse(solve)).lower(X, Y).as_text()
    assert_rows_close(jf.fuse(solve)(X, Y), solve(X, Y))


@pytest.mark.parametrize("name", ["chamfer", "kernel_sum", "scanned"])
def test_autocast_fuses_pairs_and_rounds_no_coordinate(name):
    fn = PROGRAMS[name]
    assert {f.kind for f in jf.amp.explain(jf.autocast(fn), X, Y).fusions} == {"pairs"}
    assert_rows_close(*(jax.jit(jax.grad(f))(X, Y) for f in (jf.autocast(fn), fn)), 2e-5)


def test_split_points_stay_split():
    mesh = Mesh(jax.devices(), ("points",))
    x, y = (jax.device_put(normal(i, 128, 3), NamedSharding(mesh, P("points"))) for i in (0, 1))
    step = jax.jit(jax.grad(jf.fuse(PROGRAMS["chamfer"])))
    assert_rows_close(step(x, y), jax.grad(PROGRAMS["chamfer"])(x, y))
    flops = lambda *args: step.lower(*args).compile().cost_analysis()["flops"]
    assert flops(x, y) < 1.5 * flops(*jax.device_put((x, y), jax.devices()[0]))


def in_a_loop(fn):
    def run(x, y):
        costs = fn(x, y)
        return lax.fori_loop(0, 9, lambda _, v: (1 / (costs @ v)) @ costs, y[:, 0])

    return run


WHOLE = {
    "are returned": distances,
    "own transpose": lambda x, y: jnp.linalg.cholesky(distances(x, x) + 99 * jnp.eye(N))[0],
    "both of their axes": of_distances(lambda d: d.cumsum(0).cumsum(1)[-1]),
    "computed twice": lambda x, y: ((x.repeat(4, 1)[:, None] - y.repeat(4, 1)) @ W)[..., 0].sum(),
    "less than 16 times smaller": of_distances(lambda d: lax.top_k(d, 60)[0]),
    "would be slower": in_a_loop(of_distances(lambda d: jnp.exp(-d / 9))),
    "makes them all at once": lambda x, y: lax.map(lambda a: jnp.sin(y @ a), x).sum(),
}


@pytest.mark.parametrize("reason", WHOLE)
def test_explain_lists_what_stays_whole(reason):
    (note,) = fusions(WHOLE[reason], X, Y)
    assert not note.fused and reason in note.detail
    assert note.source.file in (__file__, pair_programs.__file__)
    assert_rows_close(jf.fuse(WHOLE[reason])(X, Y), WHOLE[reason](X, Y))


def test_a_huge_array_is_made_again_although_that_is_slower(monkeypatch):
    monkeypatch.setattr(pairs, "HUGE", 2**11)
    assert_fused(WHOLE["would be slower"], X, Y)


def test_a_given_matrix_is_left_alone():
    fn = lambda d: (jnp.diag(d).sum(), (d * (jnp.arange(N)[:, None] < jnp.arange(N))).sum())
    assert not fusions(fn, normal(0, N, N))


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    pair_programs.check(seed)


def in_a_loop(d):
    step = lambda least, _: (d.min(0), (d == least).sum(1))
    return lax.scan(step, d[0], length=2)[1]


TIES = {
    "mutual": lambda d: ((d == d.min(0)) & (d <= d.min(1, keepdims=True))).sum(1),
    "overall": lambda d: (d * (d == d.max())).sum(),
    "a difference": lambda d: ((d - d.min(0) > 0) * jax.nn.softmax(d)).sum(1),
    "a root": lambda d: (jnp.sqrt(d - d.min(0)) * jax.nn.softmax(d)).sum(1),
    "a diagonal": lambda d: (d[:N, :N] >= jnp.diag(d[:N, :N])).sum(1),
    "top k": lambda d: ((d >= lax.top_k(d.T, 3)[0][:, -1]) * jax.nn.softmax(d)).sum(1),
    "a loop": in_a_loop,
    "after a loop": lambda d: (d == lax.scan(lambda *_: (d.min(0), None), d[0], length=2)[0]).sum(
        1
    ),
}


@pytest.mark.parametrize("name", TIES)
def test_a_test_for_ties_reads_the_array_that_its_element_came_from(name):
    """Two loops over blocks may round the pairs differently, and then no element is the least."""
    fn = lambda x, y: TIES[name](jnp.square(x[:, None] - y).sum(-1))
    x, y = normal(0, N, 3), normal(1, N, 3)
    assert [each.fused for each in fusions(fn, x, y)] == [False]
    assert_rows_close(jax.jit(jf.fuse(fn))(x, y), jax.jit(fn)(x, y))


def test_ties_within_a_row_and_thresholds_are_fused():
    def fn(x, y):
        d = jnp.square(x[:, None] - y).sum(-1)
        return (d == d.min(1, keepdims=True)) @ y[:, 0], (d - d.min(0) < 0.5).sum(1)

    assert {each.fused for each in fusions(fn, X, Y)} == {True}
    assert_rows_close(jax.jit(jf.fuse(fn))(X, Y), fn(X, Y))


def test_pairs_of_positions_alone_under_autocast():
    fn = lambda: jnp.cos(jnp.arange(200.0)[:, None] * jnp.arange(200.0)).sum(1)
    assert [each.fused for each in fusions(fn)] == [True]
    assert_rows_close(jf.autocast(fn)(), fn(), 1e-4)
