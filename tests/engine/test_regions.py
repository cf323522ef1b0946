"""What `Transform.evaluate` can do with a body, and what a body says of itself."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, normal

X = normal(0, 9) * 4


def test_a_region_need_not_call_its_original():
    class HardSwish(jf.Transform):
        def evaluate(self, body, *args):
            return body.run(*args, regions={range(2): lambda _: lambda x: [jax.nn.hard_swish(x)]})

    assert_close(HardSwish()(lambda x: x * lax.logistic(x))(X), X * jnp.clip(X + 3, 0, 6) / 6)


def test_only_a_constructs_body_can_be_rewritten():
    class Rewriting(jf.Transform):
        def evaluate(self, body, *args):
            return body.rewrite()

    with pytest.raises(jf.UnsupportedError, match=r"body\.run"):
        Rewriting()(lax.sin)(X)


def test_equal_regions_are_traced_once():
    seen = []

    class Pairs(jf.Transform):
        def evaluate(self, body, *args):
            wrap = lambda region: seen.append(region) or region
            spans = [range(i, i + 2) for i in range(0, len(body.ops), 2)]
            return body.run(*args, regions=dict.fromkeys(spans, wrap), share=True)

    def fn(x):
        for factor in (2.0, 2.0, 3.0):
            x = lax.mul(lax.sin(x), factor)
        return x

    assert_close(Pairs()(fn)(X), fn(X))
    assert len(set(seen)) == 2


@pytest.mark.parametrize(
    ("fn", "found"),
    [
        (jax.jit(lax.sin), [("call", 1)]),
        (jax.checkpoint(lax.sin), [("checkpoint", 1)]),
        (lambda x: lax.map(lax.sin, x), [("loop", 9)]),
        (lambda x: lax.while_loop(lambda x: x[0] < 9, lax.exp, x), [("loop", None)] * 2),
        (lambda x: lax.cond(x[0] < 9, lax.sin, lax.cos, x), [("branch", 1)] * 2),
        (jax.nn.relu, [("custom_jvp", 1)]),
    ],
)
def test_kinds_and_trips(fn, found):
    assert [(body.kind, body.trips) for body in jf.stage(fn, X).ops[-1].bodies] == found


def test_equal_layers_share_a_region_and_keep_their_scopes():
    class Checkpoints(jf.Transform):
        def evaluate(self, body, *args):
            spans = [range(i, i + 3) for i in range(0, 9, 3)]
            return body.run(*args, regions=dict.fromkeys(spans, jax.checkpoint), share=True)

    def layers(x):
        for i in range(3):
            with jax.named_scope(f"layer_{i}"):
                with jax.named_scope(f"rotary_{i}"):
                    x = jnp.sin(x)
                with jax.named_scope("dense"):
                    x = jnp.cos(x @ x)
        return x

    x, fn = jnp.eye(3) / 2, Checkpoints()(layers)
    assert len({op.bodies[0].jaxpr for op in jf.stage(fn, x).ops}) == 2
    scopes = lambda name: [op.scope for op in jf.walk(fn, x) if op.primitive.name == name]
    assert scopes("dot_general") == [f"layer_{i}/dense" for i in range(3)]
    assert scopes("sin") == ["layer_0/rotary_0", "layer_1/rotary", "layer_2/rotary"]
    gradient = lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))(x)
    assert_close(gradient(fn), gradient(layers))
