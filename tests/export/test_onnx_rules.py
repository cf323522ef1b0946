"""Every rule, in ONNX Runtime against JAX, on seeded shapes and on fresh inputs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxform as jf
from jaxform._analysis.primitives import IDENTITIES, names
from jaxform.export import to_onnx
from jaxform.export._onnx.convert import RULES
from tests.export import test_onnx_reach as reach
from tests.export.runtime import assert_same, run

UNARY = (
    "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
    "is_finite log log1p logistic neg rsqrt sign sin sinh sqrt square tan tanh"
)
BINARY = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"
BITS = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical"
SCATTERS = "set add subtract multiply min max"


def each(names, *args, among=lax):
    return [getattr(among, name)(*args) for name in names.split()]


def windows(x):
    init = (
        {lax.add: 0, lax.max: -jnp.inf, lax.min: jnp.inf} if x.dtype.kind == "f" else {lax.add: 0}
    )
    settings = [
        ((1, 2, 2), (1, 2, 1), "SAME"),
        ((2, 1, 2), (1, 1, 2), [(1, 0), (0, 0), (1, 2)], (1, 1, 2), (1, 1, 2)),
    ]
    return [
        lax.reduce_window(x, np.array(v, x.dtype), f, *s) for f, v in init.items() for s in settings
    ]


def convolutions(x, y):
    image, kernel = jnp.stack([x, y, x * y, -x], -1), jnp.stack([y[:2, :2, :2]] * 6, -1)
    layout = ("NHWC", "HWIO", "NHWC")

    def conv(image, kernel, **options):
        return lax.conv_general_dilated(
            image, kernel, (1, 2), dimension_numbers=layout, feature_group_count=2, **options
        )

    loss = lambda *args: jnp.sum(conv(*args, padding="SAME", rhs_dilation=(2, 1)) ** 2) / 100
    return conv(image, kernel, padding=[(1, -1), (2, 0)], lhs_dilation=(2, 1)), jax.grad(
        loss, (0, 1)
    )(image, kernel)


def loops(x, y, i, j):
    step = lambda c, row: (jnp.sin(c) + row, (c * row, row.sum() > 0))
    count = lambda row: lax.while_loop(
        lambda c: c[0] < row.max(), lambda c: (c[0] + 0.4, c[1] * 0.5), (0.0, row)
    )
    return (
        [lax.scan(step, y[0], x, reverse=reverse) for reverse in (False, True)],
        lax.scan(step, y[0], x[:0]),
        lax.fori_loop(0, 3, lambda k, c: c + k, x),
        (count(x), jax.vmap(count)(x)),
        [lax.switch(k, [jnp.sin, lambda x: y, jnp.zeros_like], x) for k in i.ravel()[:4]],
        lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
    )


# Each takes two float arrays and two integer arrays, all of one shape with three axes.
CASES = {
    "unary": lambda x, y, i, j: [
        *each(UNARY, x),
        jnp.log2(x),
        x**3,
        x**-2,
        x**0,
        jax.vmap(jax.grad(jnp.tanh))(x.ravel()),
    ],
    "binary": lambda x, y, i, j: [
        *each(BINARY, x, y),
        *each(BINARY, x, y[:1]),
        lax.clamp(-0.5, x, y),
        lax.pow(x, i),
    ],
    "fused": lambda x, y, i, j: [
        jax.grad(lambda x: lax.erf(x).sum())(x),
        jnp.copysign(x, y),
        [jnp.searchsorted(jnp.sort(y.ravel()), y, side) for side in ("left", "right")],
        jax.grad(lambda x: lax.cond(i[0, 0, 0] > 0, jnp.sin, jnp.tanh, x).sum())(x),
        [getattr(lax, name)(x) for name in ("cospi", "sinpi") if hasattr(lax, name)],
        # Only the newer releases have these.
        [getattr(lax, name)(x, y, -x) for name in ("fma", "fmuladd") if hasattr(lax, name)],
    ],
    "rounding": lambda x, y, i, j: [
        lax.round(i / 2),
        jnp.round(i / 2),
        jnp.round(x),
        lax.reduce_precision(x, 8, 7),
    ],
    "integers": lambda x, y, i, j: [
        [
            *each(BINARY.replace("atan2", "").replace("pow", "") + " " + BITS, a, b),
            ~a,
            a // b,
            a % b,
            jnp.sign(a),
            a**2,
        ]
        for dtype in ("int32", "int8", "uint8", "uint32")
        for a, b in [((37 * i).astype(dtype), j.astype(dtype))]
    ],
    "booleans": lambda x, y, i, j: [
        (x > 0) ^ ~(y > 0),
        jnp.where(x > 0, i > 0, j > 0),
        (i > 0) == (j > 0),
        (i > -5).all(0),
        (i > 5).any(),
    ],
    "casts": lambda x, y, i, j: [
        (100 * x).astype("int8"),
        (1e9 * x).astype("int32"),
        x.astype("uint8"),
        i.astype(bool),
        i.astype("float16"),
        lax.select_n(i % 3, x, y, -x),
    ],
    "shapes": lambda x, y, i, j: [
        *(
            x.transpose(1, 2, 0),
            lax.reshape(x, (x.size,), (2, 0, 1)),
            x[::-1, 1:, ::2],
            x[0, None],
            x[:0].reshape(0, 5),
        ),
        *(
            jnp.split(x, [1], 1),
            jnp.concatenate([x, y], 2),
            jnp.stack([i, j], 1),
            jnp.unstack(x),
            jnp.tile(x, (2, 1, 2)),
        ),
        *(
            lax.pad(x, y[0, 0, 0], [(1, -1, 0), (-1, 2, 1), (-7, 9, 2)]),
            jnp.pad(i > 0, 1),
            jnp.tri(3, 4),
            jnp.broadcast_to(x[:, :1], (2, *x.shape)),
        ),
        *(checkpoint_name(lax.stop_gradient(jnp.copy(x)), "x"), lax.empty((0, 2), x.dtype)),
    ],
    "reductions": lambda x, y, i, j: (
        [
            [
                a.sum((0, 2)),
                a.max(1),
                a.min(),
                a[:2, :2].prod(0),
                a.argmax(1),
                a.argmin(0),
                lax.top_k(a, 2),
                jnp.sort(a, 1),
                jnp.argsort(a, 0),
                lax.cumsum(a, 1, True),
                lax.cummax(a, 2),
                lax.cummin(a, 0, True),
                lax.cumprod(a, 1),
                windows(a),
            ]
            for a in (x, i)
        ]
        + [lax.cumlogsumexp(x, 1), lax.sort((i, j, x), num_keys=2)]
    ),
    "gathers": lambda x, y, i, j: [
        *(
            x[i],
            x[:, i[0]],
            x[i[0], :, j[0]],
            jnp.take(x, i, 2),
            jnp.take(i, j),
            jnp.take_along_axis(x, i, 1),
        ),
        jax.vmap(lambda a, k: lax.dynamic_slice(a, (k[0, 0], k[0, 1]), (2, 1)))(x, i),
        lax.dynamic_slice(x, tuple(i[0, :, 0][jnp.array([0, 1, 0])]), (1, 2, 2)),
    ],
    "scatters": lambda x, y, i, j: [
        each(SCATTERS.removeprefix("set "), y[0, 0, 0], among=x.at[i[0], :, j[0]]),
        x.at[:, jnp.array([1, 99, 0])].set(y[:, :1]),
        x.at[i[:, 0, 0]].add(y, mode="clip"),
        jax.grad(lambda x: jnp.take_along_axis(x, i, 1, mode="clip").sum() + (x * x).sum())(x),
        lax.dynamic_update_slice(x, y[:1, :2], (i[0, 0, 0], j[0, 0, 0], 0)),
    ],
    "matmuls": lambda x, y, i, j: [
        *(
            jnp.einsum(spec, x, y)
            for spec in ("abc,abd->dac", "abc,abc->", "abc,dbc->ad", "abc,abc->b")
        ),
        *(
            x[0, 0] @ y[0].T,
            lax.dot_general(x[0], y[1], (((), ()), ((), ()))),
            i[0] @ j[0].T,
            convolutions(x, y),
        ),
    ],
    "loops": loops,
}


def inputs(rng, shape):
    floats = (np.float32(rng.uniform(-2, 2, shape)) for _ in range(2))
    return *floats, *(np.int32(rng.integers(-7, 8, shape)) for _ in range(2))


@pytest.mark.parametrize(("name", "seed"), [*itertools.product(CASES, range(2))])
def test_rule(name, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 6, 3))
    example, other = inputs(rng, shape), inputs(rng, shape)
    assert_same(run(to_onnx(CASES[name], *example), *other), jax.jit(CASES[name])(*other))


def test_every_rule_has_a_case():
    example = inputs(np.random.default_rng(0), (3, 3, 3))
    seen = {op.primitive.name for fn in CASES.values() for op in jf.walk(fn, *example)}
    seen |= {op.primitive.name for fn in reach.CASES.values() for op in jf.walk(fn, reach.X)}
    seen |= {fn.__name__ for fn in reach.SPECIAL}
    only_in_some_releases = names(
        "acospi asinpi atan2pi atanpi cospi empty2 exp2m1 fma fmuladd log2 log2p1 "
        "one_minus_square polynomial sinpi stack tanpi tile unstack"
    )
    only_inside_others = {"dim_as_value", "iota_2x32_shape"}
    assert RULES.keys() - seen - IDENTITIES - only_in_some_releases == only_inside_others


def test_special_values():
    edge = np.float32([0, -0.0, 1e-10, -1e-10, 0.5, -2.5, -1, 1, 50, -50, np.inf, -np.inf, np.nan])
    x, y = np.meshgrid(edge, edge)

    def fn(x, y):
        unary = each("cbrt exp expm1 is_finite log1p logistic round sign tanh", x)
        extremes = x.max(1), y.min(1), x.argmax(1), x[:, :-1].argmin(1), x[:, :-3].max(1)
        return unary, each("atan2 max min ne rem", x, y), extremes, x.astype("int32")

    assert_same(run(to_onnx(fn, x, y), x, y), jax.jit(fn)(x, y), atol=1e-30)
    least = np.int32([-(2**31), 7, -7])
    ints = lambda a: each("div rem", a[:, None], jnp.array([[0, -1, 2]]))
    assert_same(run(to_onnx(ints, least), least), jax.jit(ints)(least))


def test_symbolic_sizes():
    def fn(x):
        n = x.shape[0]
        rows = lax.scan(lambda c, row: (c + row, c), x[0], x, reverse=True)[1]
        pieces = x.reshape(-1)[: 3 * n // 2], jnp.concatenate([x, x])[1:], x[jnp.arange(n) // 2]
        return rows, pieces, x.mean(0), jnp.pad(x, 1), x.at[0].add(1.0), jnp.ones((n, n)).ravel()

    model = to_onnx(fn, np.ones((2, 3), "float32"), batch_axes=0)
    for size in (1, 5):
        x = np.float32(np.random.default_rng(size).normal(size=(size, 3)))
        assert_same(run(model, x), fn(jnp.asarray(x)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_bits_of_a_float(dtype):
    ints = np.dtype(dtype.replace("float", "int"))
    limits = np.iinfo(ints)
    bits = np.random.default_rng(0).integers(limits.min, limits.max, 4000, ints)
    floats = bits.view(dtype)
    floats[:6] = 0, -0.0, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    floats[np.isnan(floats)] = np.nan
    fn = lambda x, i: (lax.bitcast_convert_type(x, ints), lax.bitcast_convert_type(i, dtype))
    assert_same(run(to_onnx(fn, floats, bits), floats, bits), (bits, floats), 0, 0)


def check(fn, *args, **tolerances):
    assert_same(run(to_onnx(fn, *args), *args), jax.jit(fn)(*args), **tolerances)


def test_the_tail_of_erfc():
    check(lax.erfc, np.linspace(-3, 9, 200, dtype="float32"), rtol=5e-5, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_ranking_at_the_ends_of_the_range(dtype):
    top = np.finfo(dtype).max
    x = (
        np.random.default_rng(0)
        .choice([np.nan, np.inf, top, 1, -top, -np.inf], (30, 7))
        .astype(dtype)
    )
    fn = lambda x: (jnp.sort(x), jnp.argsort(x, 0), lax.top_k(x, 1), lax.top_k(x, 5))
    assert_same(run(to_onnx(fn, x), x), fn(x))


@pytest.mark.parametrize(
    ("sizes", "shape"), [("16 * n, 2", (48, 2)), ("t + 1, 2 * t * k", (4, 12))]
)
def test_lengths_that_follow_from_a_dimension(sizes, shape):
    def fn(x):
        rows = x.reshape(-1, 16, 2).mean(1) if x.shape[1] == 2 else x[1:]
        return rows + jnp.arange(rows.shape[0])[:, None] + jnp.arange(rows.shape[1])

    model = to_onnx(fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), jnp.float32))
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert_same(run(model, x), fn(x))


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
def test_integer_division_needs_no_bitwise_operator(dtype):
    fn = lambda x, y: (x // y, x % y, ~x)
    x, y = np.array([[7, -7, 7, -7, 0, 5], [2, 2, -2, -2, 3, 0]]).astype(dtype)
    model = to_onnx(fn, x, y)
    assert not [node.op_type for node in model.graph.node if node.op_type.startswith("Bit")]
    assert_same(run(model, x, y), fn(*map(jnp.asarray, (x, y))))


def test_no_result_is_dropped():
    x = np.ones(2, np.float32)
    assert_same(run(to_onnx(lambda x: (x, 2.5, 3), x), x), (x, np.float32(2.5), np.int32(3)))
    with pytest.raises(TypeError, match=r"result\[1\] is a str"):
        to_onnx(lambda x: (x, "label"), x)


def test_nans_and_infinities_in_windows_scatters_and_sorts():
    def fn(x):
        ends = {lax.max: -jnp.inf, lax.min: jnp.inf}
        pools = [lax.reduce_window(x, v, f, (2,), (1,), "VALID") for f, v in ends.items()]
        places = jnp.arange(8) // 2
        return (
            pools,
            x.at[places].max(x[::-1]),
            x.at[places].min(x),
            jnp.argsort(x),
            lax.top_k(x, 4),
        )

    check(fn, np.float32([np.inf, np.nan, 1, -np.inf, -np.inf, 3, np.inf, np.inf]))
    check(lambda x: lax.reduce_window(x, False, lax.max, (2,), (1,), "SAME"), np.arange(5) == 2)


def test_large_integers():
    def fn(x):
        return x.argmax(), x.at[1].max(1), x.at[0].min(x[1]), x.sum(), x.prod(), x.at[1].add(x[1])

    for dtype in ("uint32", "int32"):
        check(fn, np.uint32([100_003, 2**31 + 5, 2**31 - 1, 7]).astype(dtype))
    with jax.enable_x64():
        check(lambda x: (x.sum(), x >> 1, x << 2), np.int64([2**53 + 1, 2]))


def test_empty_results():
    x = np.ones((0, 3), "float32")
    check(lambda x, y: (jax.nn.softmax(x), x.max(1), jnp.sort(x, 0), lax.top_k(y, 0)), x, x.sum(0))


def test_rounding_that_is_asked_for():
    x = np.float32([[1e-6, 1.004], [0.3, 7e4]])
    check(lambda x: lax.reduce_precision(x, 5, 10), x, rtol=0, atol=0)
    rounded = np.float32(x.astype(jnp.bfloat16))  # Some releases ignore the algorithm on a CPU.
    model = to_onnx(lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"), x)
    assert_same(run(model, x), rounded @ rounded)


def test_an_operator_of_another_domain():
    rule = lambda graph, op, x: graph.node("Gelu", x, domain="com.microsoft")
    x = np.float32([-1, 2])
    model = to_onnx(lax.lgamma, x, rules={lax.lgamma_p: rule})
    assert_same(run(model, x), jax.nn.gelu(x, approximate=False))
