import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gpt2
import jaxform as jf
from jaxform import export
from jaxform.train import TrainStep
from tests.helpers import assert_close, lowered_matmuls, mesh, normal, relative_error

FP8 = jnp.float8_e4m3fn
X, W = normal(0, 4, 8, 32), normal(1, 32, 32) / 6
forced = jf.autocast(dtype=FP8, force="*")


def net(x, w):
    normed = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * w[0]
    return jnp.sum((jnp.tanh(normed @ w) @ w + normed @ w.T) ** 2)


def rounded(x, axis):
    """To FP8, after a power of two has brought the largest magnitude between 120 and 240."""
    x = np.asarray(x, np.float64)
    scale = 2 ** np.floor(np.log2(np.abs(x).max(axis, keepdims=True) / 120))
    return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale


def test_both_passes_match_rounding_by_hand():
    x, ct = (a.astype(jnp.bfloat16).astype(float) for a in (X, normal(2, *X.shape)))
    out, pull = jax.vjp(forced(lambda x, w: -x @ -w), x, W)
    x, w, g = rounded(x, -1), rounded(W, None), rounded(ct, -1)
    assert relative_error(out, x @ w) < 1e-6
    assert relative_error(pull(ct), (g @ w.T, np.einsum("btk,btn->kn", x, g))) < 3e-3


LANES = {
    "weight first": (lambda x, w: jax.vmap(lambda x: w @ x)(x), X[0], W),
    "transposed": (lambda x, w: x @ w.T, X[0], W),
    "a weight of higher rank": (lambda x, w: jnp.tensordot(x, w, 1), X[0], W.reshape(32, 4, 8)),
    "a weight for each": (lambda w, x: jax.vmap(jnp.matmul)(x @ W, w), X.mT, X[:, :2]),
}


@pytest.mark.parametrize("name", LANES)
@pytest.mark.parametrize("factor", [1e6, np.nan])
def test_examples_inside_the_function_share_no_scale(name, factor):
    fn, examples, other = LANES[name]

    def first(factors):
        scaled = lambda x: (x.T * factors).T
        out, pull = jax.vjp(lambda x: forced(fn)(x, other), scaled(examples))
        return out[0], pull(scaled(normal(5, *out.shape)))[0][0]

    ones = jnp.ones(len(examples))
    assert relative_error(first(ones.at[1].set(factor)), first(ones)) == 0


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.everything_saveable])
def test_a_stored_copy_survives_any_largest_magnitude(policy):
    x = np.linspace(1, 2, 129, dtype=np.float32)[:, None] * np.float32([1, 0.5])
    fn = lambda x, w: jnp.abs(x) @ w
    cast = forced(jax.checkpoint(fn, policy=policy) if policy else fn)
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: f(*args).sum(), (0, 1)))(x, x[-3:-1])
    assert relative_error(both(cast), both(fn)) < 0.05


@pytest.mark.parametrize(
    ("spelling", "shapes"),
    [
        ("nk,btk->nbt", [(16, 32), (2, 8, 32)]),
        ("bthd,hdn->btn", [(2, 8, 4, 8), (4, 8, 16)]),
        ("etk,ekn->etn", [(3, 8, 32), (3, 32, 16)]),
        ("k,kn->n", [(32,), (32, 16)]),
    ],
)
def test_spellings(spelling, shapes):
    args = [normal(i, *shape) for i, shape in enumerate(shapes)]
    loss = lambda a, b: jnp.sum(jnp.einsum(spelling, a, b) ** 2)
    step = jax.value_and_grad(forced(loss), (0, 1))
    assert lowered_matmuls(step, *args) == ["f8E4M3FN"] * 3
    assert_close(jax.jit(step)(*args), jax.value_and_grad(loss, (0, 1))(*args), 0.08)


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, 1), (0, None)),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(x, w).sum(), (0, 1)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), 1),
    "scan": lambda f: jax.grad(lambda x, w: lax.map(lambda x: f(x, w), x).sum(), 1),
    "forward over reverse": lambda f: lambda x, w: jax.jvp(jax.grad(f, 1), (x, w), (x, w)),
    "reverse over reverse": lambda f: jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum(), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_each_transformation(name):
    fn, plain = (jax.jit(TRANSFORMS[name](f)) for f in (forced(net), net))
    dtypes = set(lowered_matmuls(fn, X, W))
    assert dtypes == ({"f8E4M3FN", "bf16"} if "jvp" in name or "over" in name else {"f8E4M3FN"})
    assert_close(fn(X, W), plain(X, W), 0.08)


@pytest.mark.parametrize(
    "sizes", [(0, 1), (1, 0), (1e-30, 1), (1e30, 1e-30), (1e-12, 1e-12), (1e36, 1)]
)
def test_zeros_and_tiny_and_huge_tensors(sizes):
    args = X * sizes[0], W * sizes[1]
    run = lambda f: [(found := jax.vjp(f, *args))[0], *found[1](X / 64)]
    for got, want in zip(run(forced(jnp.matmul)), run(jnp.matmul), strict=True):
        assert relative_error(got, want) < 0.06


@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
def test_what_is_not_finite_stays_so(bad):
    fn, spoil = forced(jnp.matmul), lambda a: a.at[..., 1, 2].set(bad)
    assert not any(map(jf.all_finite, (fn(spoil(X), W), fn(X, spoil(W)))))
    assert not any(map(jf.all_finite, jax.vjp(fn, X, W)[1](spoil(X))))


@pytest.mark.parametrize("is_inside", [False, True])
def test_examples_share_no_scale(is_inside):
    mapped = lambda f: jax.vmap(f, (0, None))
    fn = forced(mapped(jnp.matmul)) if is_inside else mapped(forced(jnp.matmul))
    assert (fn(X.at[0].multiply(1e9), W)[1:] == fn(X, W)[1:]).all()


def test_only_large_matmuls_with_a_weight_and_each_says_why():
    def fn(x, w, small, head):
        h = jnp.tanh(jnp.tanh(x @ w) @ small)
        h = jnp.tanh(lax.conv(h[None], w[:, :, None], (1,), "SAME")[0])
        return jnp.tanh(jnp.tanh(h @ h.T) @ w) @ head

    shapes = (4096, 4096), (4096, 4096), (4096, 64), (4096, 4096)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    assert [(p.dtype, p.reason) for p in jf.amp.explain(jf.autocast(fn, FP8), *args).products] == [
        ("float8_e4m3fn", "large enough for FP8, or forced"),
        ("bfloat16", "too small for FP8 to pay"),
        ("bfloat16", "has no FP8 kernel"),
        ("bfloat16", "has no weight to put in FP8"),
        ("float8_e4m3fn", "large enough for FP8, or forced"),
        ("bfloat16", "gives logits, which stay float32"),
    ]
    report = jf.amp.explain(jf.autocast(fn, FP8, keep="w", force="small"), *args)
    assert [p.dtype for p in report.products][:2] == ["float32", "float8_e4m3fn"]


def test_readers_share_one_copy_and_it_is_all_that_is_kept_of_the_operand():
    def loss(x, ws):
        h = jnp.sin(x)
        return jnp.sum(jnp.tanh(h @ ws[0]) * jnp.tanh(h @ ws[1]) * jnp.tanh(h @ ws[2]))

    stored = jf.amp.explain(forced(loss), X, [W[:, :2]] * 3).stored
    assert sum(s.bytes for s in stored if s.dtype == "float8_e4m3fn") == X.size + 3 * 32 * 2
    assert max(s.bytes for s in stored) == X.size


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_transformer_keeps_its_fusions(dtype):
    params, tokens = (
        gpt2.random_params(256, 64, depth=2, context=64),
        jnp.arange(128).reshape(2, 64),
    )
    params = jax.tree.map(lambda x: x.astype(dtype), params)
    loss = lambda params: gpt2.loss(params, tokens, scan=True)
    assert [f.fused for f in jf.amp.explain(forced(loss), params).fusions] == [True, True]
    assert_close(*(jax.jit(jax.grad(f))(params) for f in (forced(loss), loss)), 0.1)


def test_on_an_explicit_mesh_and_in_a_sharded_step():
    explicit = mesh(4, AxisType.Explicit)
    want = jax.grad(forced(net), 1)(X, W)
    with jax.set_mesh(explicit):
        got = jax.jit(jax.grad(forced(net), 1))(
            jax.device_put(X, NamedSharding(explicit, P("i"))), W
        )
    assert_close(jax.device_get(got), want, 0.01)
    for sharding in (None, "fsdp"):
        options = {"dtype": FP8, "force": "*", "mesh": explicit, "sharding": sharding}
        step = TrainStep(lambda w, x: net(x, w) / len(x), optax.sgd(4.0), **options)
        state, metrics = step(step.init(W), X)
        assert metrics.loss_scale is None
        assert_close(W - jax.device_get(state.params), jax.grad(net, 1)(X, W), 0.08)


def test_saved_and_refused_by_onnx(tmp_path):
    step = jax.grad(forced(net), 1)
    export.save(tmp_path / "step", step, X, W)
    assert_close(export.load(tmp_path / "step")(X, W), jax.jit(step)(X, W))
    with pytest.raises(jf.UnsupportedError, match="float8_e4m3fn"):
        export.to_onnx(forced(net), X, W)


def test_tune():
    fn = lambda x, w: jnp.tanh(jnp.tanh(x @ w) / 100 + jnp.tanh(x @ w.T))
    assert jf.amp.tune(fn, X, W, dtype=FP8).keep == []
    tuning = jf.amp.tune(fn, X, W, dtype=FP8, force="w")
    assert tuning.keep == [tuning.products[0].name]
    assert tuning.products[0].error > 0.01


def test_an_older_gpu_gets_a_warning(monkeypatch):
    device = types.SimpleNamespace(compute_capability="8.0", device_kind="NVIDIA A100")
    monkeypatch.setattr(jax, "local_devices", lambda **_: [device])
    with pytest.warns(UserWarning, match="A100 has no FP8 units"):
        jax.eval_shape(forced(net), X, W)
