"""`full_precision`, `keep`, `force` and nesting."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, lowered_matmuls, normal, primitives

X, PARAMS = normal(0, 8, 8), {"layers": [normal(1, 8, 8), normal(2, 8, 8)]}
layer = jax.jit(lambda x, w: jnp.tanh(x @ w.T))


def model(params, x):
    for name, w in zip(["first", "second"], params["layers"], strict=True):
        with jax.named_scope(name):
            x = layer(x, w)
    return x


def dtypes(fn, *args):
    ops = jf.walk(fn, *(args or (PARAMS, X)))
    return [op.in_types[0].dtype.name for op in ops if op.primitive is lax.dot_general_p]


@pytest.mark.parametrize(
    "keep",
    ["second", "sec*", ["s?cond"], "*['layers'][1]", "params*[1]", lambda op: "second" in op.scope],
)
def test_keep(keep):
    cast = jf.autocast(model, keep=keep)
    assert dtypes(cast) == ["bfloat16", "float32"]
    gradient = jax.grad(lambda p, x: cast(p, x).sum(), (0, 1))
    assert sorted(dtypes(gradient)) == ["bfloat16"] * 3 + ["float32"] * 3


def test_a_path_is_followed_into_a_scan():
    def fn(params, x):
        return lax.scan(lambda x, p: (x @ p["a"] @ p["b"], None), x, params)[0]

    stacked = dict.fromkeys("ab", jnp.stack(PARAMS["layers"]))
    assert dtypes(jf.autocast(fn, keep="*['a']"), stacked, X) == ["float32", "bfloat16"]


def test_a_path_follows_a_weight_but_not_what_is_made_with_it():
    def fn(p, tokens):
        x = p["table"][tokens] @ jax.nn.standardize(p["w"]) + p["bias"]
        return x @ (p["v"] + p["a"] @ p["a"].T).T @ p["table"].T

    p = dict.fromkeys(["table", "w", "v", "a"], PARAMS["layers"][0]) | {"bias": X[0]}
    for keep, expected in (("*['w']", 0), ("*['v']", 2), (["*['table']"], 3)):
        found = dtypes(jf.autocast(fn, keep=keep), p, jnp.arange(4))
        assert [i for i, dtype in enumerate(found) if dtype == "float32"] == [expected]


def test_force_overrules_the_policy_and_keep_overrules_force():
    with_precision = jax.default_matmul_precision("highest")(model)
    assert dtypes(jf.autocast(with_precision, force="first")) == ["bfloat16", "float32"]
    assert dtypes(jf.autocast(jf.full_precision(model), force="*first")) == ["bfloat16", "float32"]
    assert dtypes(jf.autocast(model, force="*", keep="first")) == ["float32", "bfloat16"]


def test_full_precision_as_a_block_and_as_a_decorator():
    def block(x, w):
        with jf.full_precision():
            return lax.map(lambda row: layer(row, w), x)

    for wide in (block, jf.full_precision(layer), jf.full_precision()(layer)):
        fn = jf.autocast(lambda x, w, wide=wide: (wide(x, w), layer(x, w), wide(x, w)))
        assert dtypes(fn, X, X) == ["float32", "bfloat16", "float32"]
        assert_close(fn(X, X)[0], layer(X, X), 1e-6)


def test_a_pattern_that_matches_nothing_lists_what_exists():
    with pytest.warns(UserWarning, match="keep pattern 'third'") as caught:
        jf.autocast(model, keep=["third", "first"])(PARAMS, X)
    (warning,) = caught
    assert warning.filename == __file__
    assert "first, second" in str(warning.message)
    assert "params['layers'][1]" in str(warning.message)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            jf.autocast(model, force="second")(PARAMS, X)


@pytest.mark.parametrize("inner", ["float16", "float32"])
def test_the_inner_autocast_wins(inner):
    def fn(x, w):
        return layer(jf.autocast(layer, inner)(x, w), w).sum()

    cast = jf.autocast(fn, force="*")
    assert dtypes(cast, X, X) == [inner, "bfloat16"]
    assert sorted(dtypes(jax.grad(cast), X, X)) == ["bfloat16"] * 2 + [inner] * 2
    assert set(dtypes(jf.autocast(jax.grad(fn)), X, X)) == {"bfloat16", inner}


def test_an_inner_keep_is_respected_and_a_second_autocast_adds_nothing():
    once = jf.autocast(model, keep="second")
    assert primitives(jf.autocast(once), PARAMS, X) == primitives(once, PARAMS, X)


def test_float32_turns_it_off():
    off = jf.autocast(model, jnp.float32)
    assert primitives(off, PARAMS, X) == primitives(model, PARAMS, X)


def test_as_a_decorator():
    @jf.autocast(dtype=jnp.float16)
    def fn(x):
        return x @ x.T

    assert (fn.__name__, lowered_matmuls(fn, X)) == ("fn", ["f16"])


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.int8, jnp.float8_e5m2, "nonsense", None])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match=r"must be jnp\.bfloat16"):
        jf.autocast(model, dtype)


def test_bad_arguments():
    with pytest.raises(TypeError, match="keep takes globs"):
        jf.autocast(model, keep=[3])
    with pytest.raises(TypeError, match=r"dtype=\.\.\."):
        jf.autocast(jnp.float16)
