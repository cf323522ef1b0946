import jax
import jax.numpy as jnp
from jax import lax

import jaxform as jf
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
