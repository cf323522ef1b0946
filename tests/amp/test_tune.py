import json

import diffrax
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import here, mesh, normal, relative_error

X, W = normal(0, 16, 32), normal(1, 32, 32) / 6
LINE = here() + 4


def distances(x):
    gram = x @ x.T
    return jnp.diag(gram)[:, None] + jnp.diag(gram) - 2 * gram


def cancelling(x, w):
    return distances(100 + jnp.tanh(jnp.tanh(x @ w) @ w))


def check(fn, *args, count=1, dtype=jnp.bfloat16, tolerance=0.02):
    report = jf.amp.tune(fn, *args, dtype=dtype, tolerance=tolerance)
    keep = json.loads(json.dumps(report.keep))
    assert report.met
    assert len(keep) == count, report
    assert relative_error(jf.autocast(fn, dtype)(*args), fn(*args)) > tolerance
    assert relative_error(jf.autocast(fn, dtype, keep=keep)(*args), fn(*args)) <= tolerance
    return report


def test_cancellation():
    report = check(cancelling, X, W)
    first = report.products[0]
    assert (first.name, first.source.line) == ("test_tune.py:distances#0", LINE)
    assert first.share > 0.99
    assert first.error == pytest.approx(report.untuned_error, rel=0.7)
    assert f"test_tune.py:{LINE}" in str(report)
    assert "Keeping 1 of 3" in str(report)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_one_layer_overflows_among_those_that_share_a_line_and_closed_over_weights(wrap):
    layer = wrap(lambda x, w: jax.nn.standardize(x @ w))

    def net(x):
        for w in (W, W, 1e5 * W, W):
            x = layer(x, w)
        return x

    report = check(net, X, dtype=jnp.float16)
    assert report.keep[0].endswith("#2")
    assert [p.share for p in report.products] == [1, 0, 0, 0]


def custom(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, ct: (None,))
    return g


CONSTRUCTS = {
    "scan": lambda x: lax.map(distances, x.reshape(2, 8, -1)),
    "cond": lambda x: lax.cond(x[0, 0] > 0, distances, lambda x: x[:, :16], x),
    "custom_vjp": custom(distances),
    "shard_map": jax.shard_map(distances, mesh=mesh(2), in_specs=P("i"), out_specs=P("i")),
    "callback": lambda x: jax.pure_callback(abs, jax.eval_shape(distances, x), distances(x)),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_in_each_construct(name):
    report = check(lambda x, w: CONSTRUCTS[name](100 + jnp.tanh(x @ w)), X, W)
    assert "distances" in report.keep[0] or name == "custom_vjp"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_loss_has_its_gradient_bounded_too(dtype):
    def loss(w, x):
        logits = -distances(x @ w + 30) / 10
        return -1e-6 * jnp.mean(jnp.diag(jax.nn.log_softmax(logits)[::-1]))

    def error(**options):
        scaled = lambda w: 2.0**15 * jf.autocast(loss, dtype, **options)(w, X)
        return relative_error(jax.grad(scaled)(W) / 2.0**15, jax.grad(loss)(W, X))

    tolerance = 3 * float(jnp.finfo(dtype).eps)
    report = jf.amp.tune(loss, W, X, dtype=dtype, tolerance=tolerance)
    assert report.met
    assert "gradient" in str(report)
    assert error(keep=report.keep) <= tolerance < error()


def test_booleans_may_differ_in_a_share_of_places():
    fn = lambda x, w: cancelling(x, w) > 10
    report = jf.amp.tune(fn, X, W, tolerance=0.02)
    assert report.keep == ["test_tune.py:distances#0"]
    assert jnp.mean(jf.autocast(fn, keep=report.keep)(X, W) != fn(X, W)) == report.error


def test_a_loop_that_would_never_end_in_half():
    def solve(x, w):
        b, a = jnp.tanh(x @ w), jnp.eye(32) + w / 4
        test = lambda y: jnp.abs(y @ a - b).max() > 1e-4
        return lax.while_loop(test, lambda y: y + (b - y @ a), b)

    assert "jaxform.amp.tune" in str(jf.amp.explain(jf.autocast(solve), X, W))
    report = jf.amp.tune(solve, X, W)
    assert (len(report.keep), report.untuned_error) == (2, float("inf"))
    tuned = jf.autocast(solve, keep=report.keep)
    assert not jf.amp.explain(tuned, X, W).loop_tests
    assert relative_error(tuned(X, W), solve(X, W)) < 0.01


def test_an_adaptive_solver_that_raises_when_it_is_cut_short():
    def solve(x, w):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w))
        options = {"stepsize_controller": diffrax.PIDController(1e-6, 1e-6)}
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, x, **options)
        return solution.ys, solution.stats["num_steps"]

    keep = jf.amp.tune(lambda x, w: solve(x, w)[0], X, W).keep
    assert jf.autocast(solve, keep=keep)(X, W)[1] == solve(X, W)[1] < jf.autocast(solve)(X, W)[1]


def test_a_half_checkpoint_that_overflows():
    fn = lambda x, w: ((x @ w) @ (3e4 * w)) / 3e4
    halves = X.astype(jnp.float16), W.astype(jnp.float16)
    report = jf.amp.tune(fn, *halves, dtype=jnp.float16)
    assert len(report.keep) == 1
    assert relative_error(jf.autocast(fn, jnp.float16, keep=report.keep)(*halves), fn(X, W)) < 0.01


def test_a_module_is_left_as_it_was():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    report = jf.amp.tune(model, X)
    assert (report.keep, report.met) == ([], True)
    assert 1e-4 < report.error < 0.01
    assert not model.layers[1].mean[...].any()


def test_it_says_when_nothing_helps():
    report = jf.amp.tune(cancelling, X, W, tolerance=1e-5)
    assert "autocast gains nothing" in str(report)
    draws = iter(range(100))
    noisy = lambda x, w: x @ w + jax.pure_callback(lambda: jnp.float32(next(draws)), X[0, 0])
    report = jf.amp.tune(noisy, X, W)
    assert not report.met
    assert "No keep meets" in str(report)


def test_bad_input():
    with pytest.raises(TypeError, match="real arrays"):
        jf.amp.tune(cancelling, jax.ShapeDtypeStruct(X.shape, X.dtype), W)
    with pytest.raises(ValueError, match="tolerance"):
        jf.amp.tune(cancelling, X, W, tolerance=-1)
    with pytest.raises(ValueError, match="even in float32"):
        jf.amp.tune(lambda x, w: jnp.log(x @ w), X, W)


def test_each_row_names_its_weight():
    def fn(x, gain, layers):
        layer = jax.jit(lambda x, w: jnp.tanh(x @ w))
        return layer(layer(x * gain, layers[0]), layers[1])

    args = normal(0, 4, 8), normal(1, 8), [normal(2, 8, 8), normal(3, 8, 8)]
    rows = sorted(jf.amp.tune(fn, *args).products)
    assert [row.weight for row in rows] == ["layers[0]", "layers[1]"]
    (row,) = jf.amp.explain(jf.autocast(fn), *args).products
    assert row.weights == ("layers[0]", "layers[1]", "x", "gain")


def test_the_result_that_is_named_loss_is_the_one_differentiated():
    w, x = normal(0, 16, 16), normal(1, 32, 16)
    target = x @ w + 0.01 * normal(2, 32, 16)

    def metrics(w):
        return {"activity": jnp.mean((x @ w) ** 2), "loss": 1 + jnp.mean((x @ w - target) ** 2)}

    gradient = lambda fn: jax.grad(lambda w: fn(w)["loss"])(w)
    tuned = jf.autocast(metrics, keep=jf.amp.tune(metrics, w).keep)
    assert relative_error(gradient(tuned), gradient(metrics)) < 0.01
