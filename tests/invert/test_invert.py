import functools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy import special

import jaxform as jf
from jaxform.debug import find_nans
from jaxform.invert import (
    NonInvertibleError,
    custom_inverse,
    ildj,
    inverse,
    inverse_and_ildj,
    propagate,
)
from tests.helpers import assert_close, normal

X = jnp.array([0.2, 0.5, 0.3, 0.7, 0.4, 0.6])
W, SQUARE = normal(0, 3, 3) / 2, jnp.eye(6) + normal(1, 6, 6) / 5
MASK, ORDER = np.float32([1, 0, 1, 0, 0, 1]), np.array([3, 0, 5, 1, 4, 2])


def check(fn, x, tolerance=2e-4):
    """Against the argument itself, and `slogdet` of the whole Jacobian."""

    @jax.jit
    def both(x):
        flat, unravel = ravel_pytree(x)
        jacobian = jax.jacfwd(lambda v: ravel_pytree(fn(unravel(v)))[0])(flat)
        return inverse_and_ildj(fn, x)(fn(x)), -jnp.linalg.slogdet(jacobian)[1]

    (found, log_determinant), expected = both(x)
    assert_close(found, x, tolerance)
    assert log_determinant == pytest.approx(float(expected), abs=10 * tolerance)


ELEMENTWISE = [
    *(jnp.exp, jnp.log, jnp.exp2, jnp.log2, jnp.log10, jnp.expm1, jnp.log1p, jnp.sqrt, jnp.cbrt),
    *(jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh),
    *(jnp.arcsinh, jnp.arctanh, jnp.square, jnp.negative, jnp.reciprocal, lax.rsqrt, lax.erf_inv),
    *(special.erf, special.erfc, special.logit, jax.nn.sigmoid, jax.nn.softplus),
    jax.nn.log_sigmoid,
    lambda x: jnp.arccosh(x + 1),
    lambda x: jax.nn.leaky_relu(x - 0.45, 0.2) + 1,
    lambda x: jax.nn.leaky_relu(jax.nn.elu(x - 0.45)),
    lambda x: 2 / (x - 0.45),
    lambda x: (x - 0.45) ** 3,
    lambda x: (x - 0.45) ** -5,
    lambda x: x**4,
    lambda x: x**1.5,
    lambda x: 3.0**x,
    lambda x: x * x,
    lambda x: x + x,
    lambda x: (1 - x * -X) / (X - 1),
]


@pytest.mark.parametrize("fn", ELEMENTWISE)
def test_elementwise(fn):
    check(fn, X)


def coupling(x, w=W):
    a, b = jnp.split(x, 2)
    h = jax.nn.relu(a @ w)
    return jnp.concatenate([b * jnp.exp(jnp.tanh(h)) + h.sum(), a])


def masked_coupling(x):
    mask = jnp.arange(6) % 2
    h = jnp.tanh((x * mask) @ SQUARE)
    return x * mask + (1 - mask) * (x * jnp.exp(h) + h)


def selected_coupling(x):
    h = jnp.tanh(jnp.where(MASK > 0, x, 0) @ SQUARE)
    return jnp.where(MASK > 0, x, x * jnp.exp(h) - h)


def autoregressive(x):
    step = lambda h, v: (jnp.tanh(h + v), v * jnp.exp(h) + h)
    return lax.scan(step, 0.1, x, reverse=True)[1]


LAYERS = [
    coupling,
    masked_coupling,
    selected_coupling,
    autoregressive,
    jax.jit(jax.checkpoint(coupling)),
    lambda x: lax.scan(lambda x, w: (coupling(x, w), None), x, jnp.stack([W, W.T, -W]))[0],
    lambda x: lax.fori_loop(0, 3, lambda i, x: jnp.arcsinh(x * (1 + i / 4)), x),
    lambda x: lax.map(lambda row: jnp.arcsinh(W @ row + 2 * 0.1), x.reshape(2, 3)).ravel(),
    lambda x: lax.cond(X[0] > 0, jnp.arcsinh, lambda x: 2 * x, x),
    lambda x: x @ SQUARE,
    lambda x: jnp.linalg.solve(SQUARE[::-1], x),
    lambda x: jax.scipy.linalg.solve_triangular(2 * SQUARE, x, "T", lower=True),
    lambda x: lax.linalg.triangular_solve(W + 2 * jnp.eye(3), x.reshape(2, 3)).ravel(),
    lambda x: lax.linalg.triangular_solve(W, x.reshape(2, 3), unit_diagonal=True).ravel(),
    lambda x: jnp.einsum("bij,jb->ib", jnp.stack([W + jnp.eye(3)] * 2), x.reshape(3, 2)).ravel(),
    lambda x: jnp.cumsum(x) / 2,
    lambda x: lax.cumsum(x.reshape(2, 3), 1, reverse=True).T.ravel(),
    lambda x: jnp.roll(x[::-1], 2)[ORDER],
    lambda x: jnp.stack([jnp.arcsinh(x[::2]), x[1::2] - x[::2]], 1).reshape(1, 6)[0],
    lambda x: x.at[3:].multiply(jnp.exp(jnp.tanh(x[:3]))).at[3:].add(x[:3]),
    lambda x: x.at[0].add(1.0).at[ORDER[:2]].subtract(x[1]),
    lambda x: lax.scan(
        lambda x, m: (m * x + (1 - m) * (2 * x + (m * x)[::-1]), None),
        x,
        np.stack([MASK, 1 - MASK]),
    )[0],
    lambda x: x.at[2:4].set(x[2:4] * 2 + x[0]),
    lambda x: jnp.array([x[0], x[1] * jnp.exp(x[0]), *x[2:]]),
    lambda x: -1.5 * jnp.arcsinh(x) + 0.2,
]


@pytest.mark.parametrize("fn", LAYERS)
def test_layers(fn):
    check(fn, X)


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions(seed):
    layers = random.Random(seed).choices(LAYERS, k=4)
    check(lambda x: functools.reduce(lambda x, f: f(x), layers, x), normal(seed, 6) / 2, 1e-3)


def test_a_scan_whose_first_carry_and_inputs_are_both_unknown():
    check(lambda p: lax.scan(lambda c, x: (2 * c + jnp.sinh(x), jnp.exp(c)), *p), (X[0], X[1:3]))


def test_pytrees_and_several_arguments():
    check(
        lambda p: [p["b"][0] * jnp.exp(p["a"][0]), {"c": p["a"].reshape(2, 3)}], {"a": X, "b": (W,)}
    )
    fn = lambda a, b: (jnp.exp(a), a + 2 * b)
    assert_close(inverse(fn)(1.0, 4.0), (0.0, 2.0))
    assert_close(inverse(fn, 0.0, 0.0)((1.0, 4.0)), (0.0, 2.0))
    assert_close(
        ildj(fn, reduce_ildj=False)(X, X), (-jnp.log(X), jnp.full(6, -np.log(2), "float32"))
    )


def test_casts_keep_the_log_determinant():
    fn = lambda x: jnp.exp((2 * x).astype(jnp.float16).astype(jnp.float32))
    assert ildj(fn)(jnp.exp(2 * X)) == pytest.approx(float(-2 * X.sum() - 6 * np.log(2)), rel=1e-5)
    assert inverse(lambda n: (n + 1) / 2, jnp.int32(0))(3.0) == 5


def test_branches():
    assert_close(
        [inverse(f)(f(-2.0)) for f in (jnp.sin, jnp.cos, jnp.square)], [2 - np.pi, 2.0, 2.0]
    )


def test_under_jax_transformations():
    def log_density(w, y):
        return ildj(lambda x: masked_coupling(coupling(x, w)))(y)

    def by_jacobian(w, y):
        return jnp.linalg.slogdet(
            jax.jacfwd(inverse(lambda x: masked_coupling(coupling(x, w))))(y)
        )[1]

    run = lambda f: jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1)), (None, 0)))(W, normal(2, 2, 6))
    assert_close(run(log_density), run(by_jacobian), 1e-4)
    check(jax.vmap(coupling), normal(3, 2, 6))


def test_a_traced_permutation():
    undo = jax.jit(lambda order, y: inverse(lambda x: x[order])(y))
    assert_close(undo(ORDER, X[ORDER]), X)
    assert jnp.isnan(undo(np.array([0, 0, 2, 3, 4, 5]), X)[:2]).all()


def test_a_module_is_known_and_stays_a_pytree():
    model = eqx.nn.Linear(6, 6, key=jax.random.key(0))
    assert_close(inverse(model)(model(X)), X, 1e-3)
    assert_close(
        jax.tree.leaves(eqx.filter_grad(lambda f: f(X))(ildj(model)))[0],
        -jnp.linalg.inv(model.weight).T,
        1e-3,
    )


def test_a_known_part_keeps_its_custom_derivative():
    scale = jax.custom_jvp(lambda a: a)
    scale.defjvp(lambda xs, ts: (xs[0], 7 * ts[0]))
    assert jax.grad(lambda a: inverse(lambda a, b: (a, b + scale(a)))(a, 1.0)[1])(1.0) == -7


def hard(x):
    return x + jnp.tanh(x) / 2


def solve_hard(y):
    return lax.fori_loop(0, 30, lambda _, x: y - jnp.tanh(x) / 2, y)


@pytest.mark.parametrize(
    "f_ildj", [None, lambda y: -jnp.log(1.5 - jnp.tanh(solve_hard(y)) ** 2 / 2)]
)
@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
def test_a_custom_unary_inverse(f_ildj, wrap):
    fn = custom_inverse(hard)
    fn.def_inverse_unary(solve_hard, f_ildj)
    check(lambda x: jnp.exp(wrap(fn)(2 * x)), X)
    assert_close(jax.grad(fn)(0.3), jax.grad(hard)(0.3))


def test_a_custom_inverse_takes_priority():
    fn = custom_inverse(jax.jit(jnp.square))
    assert inverse(fn)(4.0) == 2
    fn.def_inverse_unary(lambda y: -jnp.sqrt(y))
    assert_close(inverse_and_ildj(fn)(4.0), (-2.0, -jnp.log(4.0)))
    fn.def_inverse_unary(f_ildj=lambda y: 5.0)
    assert inverse_and_ildj(fn)(4.0) == (2, 5)


def test_a_custom_inverse_of_several_arguments():
    @custom_inverse
    def mix(a, b):
        return hard(b) * a

    @mix.def_inverse_and_ildj
    def _(invals, y, y_ildj):
        a, _ = invals
        if a is None:
            raise NonInvertibleError
        b = solve_hard(y / a)
        return (a, b), (0.0, y_ildj - jnp.log(a * jax.vmap(jax.grad(hard))(b)))

    check(lambda p: (jnp.exp(mix(p[0], p[1])), jnp.sinh(p[0])), (X, -X))


def lossy(p, last):
    return jnp.exp(p["a"]), jax.jit(last)(p["b"]) + 1


@pytest.mark.parametrize(
    ("last", "blocker"),
    [
        (jnp.abs, "abs"),
        (jax.nn.relu, "max"),
        (hard, "add.*2 of its operands"),
        (lambda x: x.astype(int).astype(float), "convert_element_type"),
        (lambda x: x[:3] @ jnp.ones((3, 6)), "dot_general"),
        (lambda x: x * MASK, r"3 of the 6 elements of p\['b'\].*mul"),
        (lambda x: lax.while_loop(lambda x: x[0] < 1, jnp.exp, x), "while"),
        (lambda x: lax.scan(lambda x, _: (jnp.abs(x), None), x, length=2)[0], "by abs"),
        (lambda x: jnp.append(x[:3], jnp.where(x[:3] > 0, 2 * x[3:], 3 * x[3:])), "select_n"),
    ],
)
def test_what_blocks_an_inverse_is_named(last, blocker):
    with pytest.raises(NonInvertibleError, match=blocker) as caught:
        inverse(functools.partial(lossy, last=last), {"a": X, "b": X})(X, X)
    assert "p['b'] stayed unknown" in str(caught.value)
    assert __file__ in str(caught.value)


def test_unused_arguments_and_wrong_shapes():
    with pytest.raises(NonInvertibleError, match=r"b stayed unknown\. No result depends"):
        inverse(lambda a, b: a, X, X)(X)
    with pytest.raises(ValueError, match="pass examples"):
        inverse(lambda x: x[None])(X)


def test_propagate_with_a_lattice_of_ones_own():
    """Physical units, as the exponent of length. They pass both ways, and through calls."""

    def rule(op, operands, results):
        if op.primitive is lax.add_p:
            unit = next((u for u in (*operands, *results) if u is not None), None)
            return [unit] * 2, [unit]
        if op.primitive is lax.mul_p and [*operands, *results].count(None) == 1:
            (a, b), (c,) = operands, results
            return [c - b if a is None else a, c - a if b is None else b], [
                a + b if c is None else c
            ]
        return None

    body = jf.stage(lambda a, b, c: (jax.jit(lambda a, b: a * b)(a, 2.0 * b) + c, b + b), X, X, X)
    options = {"rule": rule, "join": lambda old, new: old, "constant": lambda value: 0}
    found = propagate(body, [1, None, 3], [None, None], **options)
    assert [node.cell for node in (*found.inputs, *found.outputs)] == [1, 2, 3, 3, 2]
    restless = {"rule": lambda op, a, b: ([object() for _ in a], b), "join": lambda old, new: new}
    with pytest.raises(ValueError, match="never settles"):
        propagate(body, [1, None, 3], [None, None], **options | restless)


def test_an_inverse_has_the_lines_of_its_function():
    def squash(x):
        return jnp.tanh(x)

    assert find_nans(inverse(squash), 4 * X).source.function.endswith("squash")


def test_integers_that_stand_for_floats():
    assert inverse(lambda x: 2.0 * x)(3) == 1.5
    assert_close(inverse(jnp.exp)(jnp.array([1, 2])), jnp.log(jnp.array([1.0, 2.0])))
    assert_close(inverse(jnp.exp, 1.0)(2), jnp.log(2.0))
    assert_close(inverse(lambda n: n + 1)(3), jnp.int32(2))


def test_other_keys_and_a_map_with_no_determinant_are_refused():
    with pytest.raises(ValueError, match="keys"):
        inverse(lambda a, b: {"u": a, "v": 2 * b}, 1.0, 1.0)({"v": 4.0, "w": 1.0})
    with pytest.raises(NonInvertibleError, match="no determinant"):
        ildj(lambda x: (2 * x, 3 * x), 1.0)(2.0, 3.0)


def test_a_slope_beyond_float16():
    assert ildj(jnp.exp)(jnp.float16(2**-14) / 4) == pytest.approx(16 * np.log(2), rel=1e-3)


def test_a_custom_inverse_gets_traced_keywords():
    undo = jax.custom_vjp(lambda y, scale: y / scale)
    undo.defvjp(lambda y, scale: (y / scale, scale), lambda scale, ct: (ct / scale, None))
    fn = custom_inverse(lambda x, scale: x * scale)
    fn.def_inverse_unary(lambda y, scale: undo(y, scale))
    check(lambda x: jnp.append(x[:3], jax.vmap(fn)(x[3:], scale=jnp.exp(x[:3]))), X)

    def closing(x):
        scale = jnp.exp(x[0])
        inner = custom_inverse(lambda x: x * scale)
        inner.def_inverse_unary(lambda y: y / scale)
        return jnp.append(x[0], inner(x[1:]))

    with pytest.raises(TypeError, match="as a keyword"):
        inverse(closing)(X)
