"""Rules 2 and 3: which matmuls stay in float32, and which results do."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import normal

X, W = normal(0, 8, 8), normal(1, 8, 8)
NARROW, LOGITS = "result stored in half", "logits stay float32"
EXACT = "is cast to an integer or factorised"
MASK = jnp.tri(8, dtype=bool)


def reasons(fn):
    return [p.reason for p in jf.amp.explain(jf.autocast(fn), X, W).products]


def hidden(y):
    """A use that is neither exact nor a logit's."""
    return jnp.tanh(y)


def through_carry(y):
    """The value takes two iterations to reach the result."""
    return lax.scan(lambda c, _: ((c[1], c[2], c[2]), None), (X, X, y), length=2)[0][0]


def custom(y):
    f = jax.custom_vjp(lambda y: y)
    f.defvjp(lambda y: (y, None), lambda _, ct: (ct,))
    return f(y)


CROSSINGS = [
    lambda y: y,
    jax.jit(lambda y: y.T),
    jax.checkpoint(lambda y: 2 * y),
    lambda y: lax.cond(X.sum() > 0, lambda a: a, jnp.zeros_like, y),
    lambda y: lax.map(lambda row: row + 1, y),
    lambda y: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + y), (0, X))[1],
    through_carry,
    custom,
]


@pytest.mark.parametrize("cross", CROSSINGS)
@pytest.mark.parametrize(
    ("use", "expected"),
    [(lambda y: y.astype(int), EXACT), (jax.nn.softmax, LOGITS), (jnp.tanh, NARROW)],
)
def test_facts_cross_constructs(cross, use, expected):
    assert reasons(lambda x, w: hidden(use(cross(x @ w)))) == [expected]
    assert reasons(lambda x, w: hidden(use(jax.jit(lambda: cross(x @ w))()))) == [expected]


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda y: jnp.round(3 * y.sum(0) + 1).astype(jnp.uint8), EXACT),
        (lambda y: jnp.clip(jnp.floor(y), 0, 7).astype(int), EXACT),
        (jnp.linalg.cholesky, EXACT),
        (jnp.linalg.inv, EXACT),
        (jnp.linalg.eigvalsh, EXACT),
        (lambda y: jnp.linalg.qr(y)[0], EXACT),
        (lambda y: jnp.exp(y).astype(int), EXACT),
        (lambda y: lax.bitcast_convert_type(y, jnp.int32), LOGITS),
        (lambda y: (9 * jnp.tanh(y)).astype(int), LOGITS),
        (lambda y: jnp.linalg.cholesky(jnp.tanh(y)), EXACT),
        (lambda y: y.astype(bool), NARROW),
        (lambda y: jax.nn.logsumexp(y, -1), LOGITS),
        (lambda y: jax.nn.log_softmax(jnp.where(MASK, y / 8 + X[0], -jnp.inf)), LOGITS),
        (lambda y: jnp.exp(y) / jnp.exp(y).sum(0), LOGITS),
        (lambda y: jax.nn.softmax(y / jnp.linalg.norm(y, axis=1, keepdims=True)), LOGITS),
        (lambda y: jax.nn.softmax(jnp.maximum(y, -1e4)), LOGITS),
        (lambda y: jnp.linalg.det(y[:3, :3]), EXACT),
        (lambda y: jax.scipy.sparse.linalg.cg(y, X[0])[0], EXACT),
        (jnp.argmax, LOGITS),
        (lambda y: lax.top_k(y, 2)[1], LOGITS),
        (jnp.sort, LOGITS),
        (jnp.exp, NARROW),
    ],
)
def test_uses(use, expected):
    assert reasons(lambda x, w: hidden(use(x @ w)))[0] == expected


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu", "gelu", "silu", "softplus", "elu", "sigmoid", "mish", "glu"]
)
def test_activations_are_not_logits(name):
    activation = getattr(jax.nn, name)
    assert reasons(lambda x, w: (activation(x @ w), activation(X).sum())) == [NARROW]
    assert reasons(lambda x, w: activation(x @ w).sum()) == [NARROW]


def test_results_are_logits_but_residual_streams_are_not():
    def stream(x, w):
        for _ in range(3):
            x = x + jnp.tanh(x @ w) @ w
        return x

    assert reasons(lambda x, w: 2 * (x @ w).T + 1) == [LOGITS]
    assert reasons(stream) == [NARROW]
    assert reasons(lambda x, w: lax.scan(lambda c, _: (c + c @ w, None), x, length=2)[0]) == [
        NARROW
    ]


def test_a_bias_shared_by_attention_layers_is_no_residual_stream():
    def layers(x, w):
        bias = jnp.cos(w)
        for _ in range(2):
            scores = x @ x.T
            x = jnp.tanh(jax.nn.softmax(scores + bias) @ x)
        return x

    assert reasons(layers) == [LOGITS, NARROW]


@pytest.mark.parametrize("cross", CROSSINGS)
def test_exactness_passes_back_through_a_cheap_matmul(cross):
    def fn(x, w):
        first = x @ w
        return (cross(first) @ w).astype(int)

    assert reasons(fn) == ["feeds a cheap matmul that needs float32", EXACT]


def test_exactness_stops_at_a_large_matmul():
    def fn(x, w):
        first = x @ w
        return (first @ w).astype(int)

    wide = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    matmuls = jf.amp.explain(jf.autocast(fn), wide, wide).products
    assert [p.reason for p in matmuls] == [NARROW, EXACT]


def test_a_gram_matrix_needs_no_exact_features():
    def fn(x, w):
        features = x @ w
        return jnp.linalg.cholesky(features @ features.T)

    assert reasons(fn) == [NARROW, EXACT]


def test_one_function_gets_the_treatment_of_each_use():
    layer = jax.jit(lambda x, w: x @ w)
    assert reasons(lambda x, w: (layer(x, w).astype(int), hidden(layer(x, w)))) == [EXACT, NARROW]


def test_precision_and_outer_products():
    def highest(x, w):
        with jax.default_matmul_precision("highest"):
            return x @ w

    assert reasons(highest) == ["its author set a precision"]
    assert reasons(lambda x, w: lax.dot(x, w, precision="high")) == ["its author set a precision"]
    assert reasons(lambda x, w: lax.dot(x, w, precision=lax.Precision.DEFAULT)) == [LOGITS]
    assert reasons(lambda x, w: x[:, :1] @ w[:1]) == ["contracts too few elements to gain"]


def test_solvers_keep_their_precision():
    def solve(x, w):
        return jax.scipy.sparse.linalg.cg(lambda v: w.T @ (w @ v) + v, x[0])[0]

    assert set(reasons(solve)) == {"inside a linear solver"}


def test_shared_calls_are_not_analysed_again():
    """Written out, this program has 2**24 matmuls."""
    fn = jax.jit(lambda x, w: jnp.tanh(x @ w))
    for _ in range(24):
        fn = jax.jit(lambda x, w, fn=fn: fn(fn(x, w), w))
    assert jax.eval_shape(jf.autocast(fn), X, W).shape == (8, 8)
    assert jax.eval_shape(jf.autocast(lambda x, w: fn(x, w).argmax(-1)), X, W).shape == (8,)
