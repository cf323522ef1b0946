"""`follow`, against the brute-force Jacobian and on real models."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import axes
from tests.helpers import here, mesh, normal

X, W = normal(0, 4, 6, 8), normal(1, 8, 8) / 3


def sharded(fn, dim=0):
    spec = P(*[None] * dim, "i")
    return jax.shard_map(fn, mesh=mesh(2), in_specs=spec, out_specs=spec)


def recur(x):
    step = lambda h, row: (jnp.tanh(h @ W + row),) * 2
    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def until_small(row):
    return lax.while_loop(lambda y: jnp.abs(y).max() > 1, lambda y: y / 2, row)


def accumulate(x):
    total = jax.new_ref(jnp.zeros(x.shape[1:]))
    return lax.map(lambda row: (jax.ref.addupdate(total, ..., row), total[...])[1], x)


def swap_carries(x):
    step = lambda pair, _: ((pair[1], jnp.sin(pair[0])), None)
    return lax.scan(step, (jnp.zeros_like(x), x), length=3)[0][0]


# Each gives a result whose first two dimensions are the batch and time. With it are the operations
# that mix each of those, or None if only the batch is followed.
CASES = {
    "dense": (lambda x: jax.nn.gelu(x @ W), [], []),
    "flattened": (lambda x: (x.reshape(24, 8) @ W).reshape(x.shape), [], []),
    "in_groups": (lambda x: jnp.sin(x.reshape(2, 2, 3, 2, 8)).reshape(x.shape), [], []),
    "within_groups": (
        lambda x: jax.nn.log_softmax(x.reshape(2, 2, 6, 8), 1).reshape(x.shape),
        ["reduce_max", "reduce_sum"],
        [],
    ),
    "doubled": (lambda x: jnp.sin(jnp.concatenate([x, -x]))[4:], [], []),
    "halves": (lambda x: jnp.concatenate([x[2:], x[:2]]), ["slice"], []),
    "batch_norm": (lambda x: x - x.mean(0), ["reduce_sum"], []),
    "running_sum": (lambda x: jnp.cumsum(jnp.flip(x, 1), 1), [], ["rev", "cumsum"]),
    "scrambled": (lambda x: x.reshape(6, 4, 8).swapaxes(0, 1), ["reshape"], ["reshape"]),
    "attention": (
        lambda x: jax.nn.softmax(x @ x.mT) @ x,
        [],
        ["reduce_max", "reduce_sum", "dot_general"],
    ),
    "labels": (lambda x: x[jnp.arange(4)[:, None], jnp.arange(6), jnp.ones((4, 6), int)], [], []),
    "interleaved": (
        lambda x: x.reshape(2, 2, 6, 8).swapaxes(0, 1).reshape(x.shape),
        ["reshape"],
        [],
    ),
    "named_axis": (jax.vmap(lambda x: x - lax.pmean(x, "b"), axis_name="b"), ["psum"], None),
    "through_a_ref": (accumulate, ["addupdate"], None),
    "other_devices": (
        jax.shard_map(
            jnp.sin,
            mesh=jax.make_mesh((2, 2), ("i", "j"), (jax.sharding.AxisType.Auto,) * 2),
            in_specs=P(("i", "j")),
            out_specs=P(("j", "i")),
        ),
        ["shard_map"],
        [],
    ),
    "permuted": (lambda x: x[np.array([1, 0, 3, 2])], ["gather"], []),
    "empty_slice": (lambda x: jnp.concatenate([x, x[:, 6:]], 1), [], []),
    "recurrent": (recur, [], ["scan"]),
    "mapped": (lambda x: lax.map(lambda row: row - row.mean(0), x), [], ["reduce_sum"]),
    "mapped_over_all": (lambda x: lax.map(lambda row: (row * x).sum(0), x), ["reduce_sum"], []),
    "late_carry": (swap_carries, [], []),
    "branch": (lambda x: lax.cond(W[0, 0] > 9, jnp.sin, lambda x: jnp.flip(x, 0), x), ["rev"], []),
    "checkpoint": (
        jax.checkpoint(jax.jit(lambda x: jax.nn.softplus(x) * x.max(1, keepdims=True))),
        [],
        ["reduce_max"],
    ),
    "while": (jax.vmap(until_small), [], ["reduce_max"]),
    "shards": (sharded(lambda x: jnp.sin(x @ W)), [], []),
    "across_shards": (sharded(lambda x: x + lax.psum(x, "i")), ["psum_invariant"], []),
    "across_features": (sharded(lambda x: x + lax.psum(x, "i"), 2), [], []),
    "gathered_features": (
        sharded(lambda x: lax.all_gather(x, "i", axis=2, tiled=True) @ W[:, :4], 2),
        [],
        [],
    ),
    "solve": (lambda x: jnp.linalg.cholesky(x[..., None] * x[..., None, :] + jnp.eye(8)), [], []),
    "dead_code": (lambda x: (x.mean(0), x)[1], [], []),
}


def leaks(fn, axis):
    """Whether a change to one position of the argument changes another of the result."""
    fn = jax.jit(fn)
    before = np.asarray(fn(X))
    for i in range(X.shape[axis]):
        changed = np.asarray(fn(X.at[*[slice(None)] * axis, i].multiply(40.0))) != before
        if np.delete(changed, i, axis).any():
            return True
    return False


@pytest.mark.parametrize("name", CASES)
def test_mixing_is_reported_exactly_where_positions_leak(name):
    fn, *expected = CASES[name]
    for axis, names in enumerate(expected):
        if names is None:
            continue
        report = axes.follow(fn, X, in_axes=axis)
        assert list(dict.fromkeys(op.primitive.name for op in report.mixing)) == names
        assert bool(names) == leaks(fn, axis)
        assert names or report.out_axes == axis


def test_the_results_say_where_they_have_the_axis():
    def fn(w, x):
        return {"moved": x.transpose(2, 0, 1), "flat": x.reshape(24, 8), "weight": w.sum()}

    report = axes.follow(fn, W, jax.ShapeDtypeStruct(X.shape, X.dtype), in_axes=(None, -2))
    assert report.out_axes == {"moved": 2, "flat": 0, "weight": None}
    assert "Nothing mixes the 6 positions" in str(report)


def test_a_result_with_the_axis_twice_is_a_function_of_pairs():
    report = axes.follow(lambda x: jnp.tanh(x @ x.mT), X, in_axes=1)
    assert report.out_axes == (1, 2)
    assert [op.primitive.name for op in report.mixing] == ["dot_general"]


def test_what_cannot_be_seen_into_is_reported_and_not_refused():
    def fn(x):
        jax.debug.print("{}", x)
        ref = jax.new_ref(jax.pure_callback(np.sin, x, x))
        return ref[...]

    assert axes.follow(fn, X).mixing[0].primitive.name == "pure_callback"


def test_the_report_gives_the_line_of_the_user_and_of_the_layer():
    norm = linen.BatchNorm(use_running_average=False, name="<b>norm</b>")
    variables = norm.init(jax.random.key(0), X)
    line, apply = here(), lambda x: norm.apply(variables, x, mutable=True)[0]
    report = axes.follow(apply, X)
    op = report.mixing[0]
    assert (op.source.file, op.source.line) == (__file__, line)
    assert op.layer_source.function == "BatchNorm.__call__"
    assert f"test_follow.py:{line}" in str(report)
    assert f"{os.path.basename(op.layer_source.file)}:{op.layer_source.line}" in str(report)
    assert "<b>" not in report._repr_html_()


def test_modules_may_be_the_function_or_an_argument():
    mlp = eqx.nn.MLP(8, 3, 8, 1, key=jax.random.key(0))
    assert not axes.follow(eqx.filter_vmap(mlp), X[0]).mixing
    assert axes.follow(mlp, X[0, 0]).mixing
    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    assert axes.follow(norm, X).mixing
    norm.eval()
    report = axes.follow(lambda model, batch: model(batch["x"]), norm, {"x": X}, in_axes=(None, 0))
    assert (report.mixing, report.out_axes) == ((), 0)


def test_fused_and_mixed_precision_functions_are_followed():
    x = normal(0, 3, 70, 32)
    attend = lambda x: jax.nn.softmax(x @ x.mT) @ x
    for transform in (jf.fuse, jf.autocast):
        assert axes.follow(transform(attend), x, in_axes=1).mixing
    assert not axes.follow(jf.autocast(lambda x: jnp.tanh(x @ normal(1, 32, 32))), x).mixing


def test_one_position_shows_nothing():
    assert "has one position" in str(axes.follow(lambda x: x - x.mean(0), X[:1]))


@pytest.mark.parametrize(
    ("in_axes", "error", "message"),
    [
        ((0,), ValueError, "is not a prefix of the arguments"),
        ((0, 3), ValueError, r"args\[1\] has shape \(4, 6, 8\), so it has no axis 3"),
        (0, ValueError, r"one length, but has 8 in args\[0\], 4 in args\[1\]"),
        (None, ValueError, "gives no array an axis"),
        ((None, "batch"), TypeError, "integers or None, but holds 'batch'"),
    ],
)
def test_bad_in_axes(in_axes, error, message):
    with pytest.raises(error, match=message):
        axes.follow(lambda w, x: x @ w, W, X, in_axes=in_axes)
