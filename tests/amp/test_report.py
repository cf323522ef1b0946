import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

import jaxform as jf
from jaxform import export
from jaxform.train import TrainStep
from tests.helpers import here

X, W = jax.ShapeDtypeStruct((4, 32), jnp.float32), jax.ShapeDtypeStruct((32, 32), jnp.float32)
LINE = here() + 5


def loss(x, w):
    with jax.named_scope("<b>loop</b>"):
        x, _ = lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=3)
    return jnp.matmul(x, w, precision="highest").sum()


def test_rows_and_totals():
    report, one = jf.amp.explain(jax.jit(jf.autocast(loss)), X, W), 2 * 4 * 32 * 32
    assert [(p.source.line, *p[1:]) for p in report.products] == [
        (LINE, "<b>loop</b>", "bfloat16", "result stored in half", 3, 3 * one),
        (LINE + 1, "", "float32", "its author set a precision", 1, one),
    ]
    assert report.flops == {"bfloat16": 9 * one, "float32": 3 * one}
    assert report.half_share == 0.75
    assert (LINE, "bfloat16", 2 * 3 * 4 * 32 * 2) in [
        (s.source.line, *s[2:]) for s in report.stored
    ]
    assert any("tanh" in r.primitives and r.source.line == LINE for r in report.recomputed)


def test_text_and_html():
    report = jf.amp.explain(jf.autocast(loss), X, W)
    assert f"test_report.py:{LINE}" in str(report)
    assert "75.0%" in str(report)
    assert "&lt;b&gt;loop" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_a_function_with_no_backward_pass():
    fn = lambda x, w: lax.while_loop(lambda x: x.sum() < 1, lambda x: x @ w, x)
    report = jf.amp.explain(jf.autocast(fn), X, W)
    assert report.half_share == 1
    assert "There is no backward pass" in str(report)


def test_a_loop_that_only_counts_gets_no_advice():
    fn = lambda x, w: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ w), (0, x))
    assert jf.amp.explain(jf.autocast(fn), X, W).loop_tests == ()


def test_weight_paths_are_those_that_keep_matches():
    model = nnx.Sequential(*(nnx.Linear(32, 32, rngs=nnx.Rngs(i)) for i in range(2)))
    first, second = jf.amp.explain(jf.autocast(model), X).products
    assert set(first.weights) == {"self.layers[0].kernel", "args[0]"}
    (path,) = second.weights
    report = jf.amp.explain(jf.autocast(model, keep=path), X)
    assert [p.dtype for p in report.products] == ["bfloat16", "float32"]
    assert path in str(report)


def test_frozen_weights(tmp_path):
    export.save(tmp_path / "encoder", jnp.tanh, X)
    encoder, one = export.load(tmp_path / "encoder"), 2 * 4 * 32 * 32
    fn = jf.autocast(lambda x, base, head: jnp.tanh(encoder(x) @ base) @ head)
    assert jf.amp.explain(fn, X, W, W).not_differentiable
    assert jf.amp.explain(fn, X, W, W, trainable="head").flops == {"bfloat16": 3 * one}
    report = jf.amp.explain(fn, X, W, W, trainable=lambda path, x: x.shape == W.shape)
    assert report.flops == {"bfloat16": 5 * one}
    with pytest.raises(ValueError, match="'tail' matches none of the paths: x, base, head"):
        jf.amp.explain(fn, X, W, W, trainable="tail")


def two_layers(params, x):
    return jnp.mean(params["a"] * (jnp.tanh(x @ params["first"]) @ params["second"]) ** 2)


PARAMS, ROWS = {"a": jnp.ones(()), "first": jnp.eye(32), "second": jnp.eye(32)}, jnp.ones((64, 32))


def train_step(**options):
    step = TrainStep(two_layers, optax.sgd(0.1), **options)
    return step, step.init(PARAMS)


def descend(params, x):
    grads = jax.grad(jf.autocast(two_layers))(params, x)
    return jax.tree.map(jnp.subtract, params, grads)


STEPS = {
    "grad": lambda: (jax.grad(jf.autocast(two_layers)), PARAMS),
    "value_and_grad": lambda: (
        jax.jit(jax.value_and_grad(jax.jit(jf.autocast(two_layers)))),
        PARAMS,
    ),
    "by hand": lambda: (descend, PARAMS),
    "TrainStep": train_step,
    "in float16": lambda: train_step(dtype=jnp.float16),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_with_its_own_backward_pass_counts_once(name):
    report = jf.amp.explain(*STEPS[name](), ROWS)
    of_loss = jf.amp.explain(jf.autocast(two_layers), PARAMS, ROWS, trainable="params")
    assert sum(report.flops.values()) == 5 * (2 * 64 * 32 * 32)
    assert report.stored_bytes == pytest.approx(of_loss.stored_bytes, rel=0.01)
    assert any("tanh" in row.primitives for row in report.recomputed)


def test_a_step_counts_all_its_microbatches_and_stores_for_one():
    whole, halves = (
        jf.amp.explain(*train_step(microbatches=n, independent=True), ROWS) for n in (1, 2)
    )
    assert halves.flops == whole.flops
    in_half = lambda report: sum(row.bytes for row in report.stored if row.dtype == "bfloat16")
    assert (in_half(whole), in_half(halves)) == (64 * 32 * 2, 32 * 32 * 2)


def test_a_loss_that_holds_a_gradient_is_still_differentiated():
    forces = jax.grad(two_layers, 1)
    loss = lambda params, x: (jnp.sum(forces(params, x) ** 2), x * forces(params, x))
    report = jf.amp.explain(loss, PARAMS, ROWS)
    assert report.flops == jf.amp.explain(loss, PARAMS, ROWS, trainable="*").flops
    assert report.flops["float32"] > 2 * sum(row.flops for row in report.products)
