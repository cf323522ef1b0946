"""Rule 1: half operands and float32 sums, under every JAX transformation."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxform as jf
from tests.helpers import assert_close, every_matmul, lowered_matmuls, mesh, normal, primitives

X, W = normal(0, 8, 16), normal(1, 16, 16) / 4
halves = pytest.mark.parametrize(("dtype", "label"), [(jnp.bfloat16, "bf16"), (jnp.float16, "f16")])


def net(x, w):
    return jnp.sum(jnp.tanh(jax.nn.softmax(jnp.tanh(x @ w) @ w) @ w) ** 2)


def rounded(x, dtype):
    return x.astype(dtype).astype(jnp.float32)


@halves
def test_values_and_gradients_match_casts_placed_by_hand(dtype, label):
    ct = normal(2, 8, 16)
    out, backward = jax.vjp(jf.autocast(jnp.matmul, dtype), X, W)
    x, w, c = (rounded(a, dtype) for a in (X, W, ct))
    assert_close(out, x @ w, 1e-6)
    assert_close(backward(ct), (rounded(c @ w.T, dtype), rounded(x.T @ c, dtype)), 1e-6)
    assert_close(
        jf.autocast(lambda x, w: jnp.tanh(x @ w), dtype)(X, W), jnp.tanh(rounded(out, dtype))
    )


def test_a_long_sum_neither_stalls_nor_overflows():
    ones, cast = jnp.ones(100_000), jf.autocast(dtype=jnp.float16, force=every_matmul)
    assert cast(jnp.dot)(ones, ones) == 100_000
    assert cast(lambda x: jnp.log(x @ x))(ones) == jnp.log(1e5)


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, w),
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "vmap of grad": lambda f: (
        lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(x.reshape(2, 4, -1), w)
    ),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), 1),
    "forward over reverse": lambda f: lambda x, w: jax.jvp(jax.grad(f, 1), (x, w), (x, w)),
    "reverse over reverse": lambda f: jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum(), 1),
    "hessian": lambda f: lambda x, w: jax.hessian(f)(x[0], w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("outside", [False, True])
def test_every_matmul_is_half_in_either_order(name, outside):
    transform, cast = TRANSFORMS[name], jf.autocast(dtype=jnp.float16, force=every_matmul)
    fn = cast(transform(net)) if outside else transform(cast(net))
    assert set(lowered_matmuls(fn, X, W)) == {"f16"}
    assert_close(jax.jit(fn)(X, W), jax.jit(transform(net))(X, W), 5e-3)


@halves
@pytest.mark.parametrize(
    "options",
    [{}, {"lhs_dilation": (2, 1)}, {"rhs_dilation": (1, 2)}, {"feature_group_count": 2}],
)
def test_convolutions(dtype, label, options):
    x, w = normal(0, 2, 8, 6, 6), normal(1, 6, 8 // options.get("feature_group_count", 1), 3, 3)

    def loss(x, w):
        return jnp.sum(lax.conv_general_dilated(x, w, (2, 1), [(1, 1)] * 2, **options) ** 2)

    step = jax.value_and_grad(jf.autocast(loss, dtype), (0, 1))
    assert lowered_matmuls(step, x, w) == [label] * 3
    assert_close(jax.jit(step)(x, w), jax.jit(jax.value_and_grad(loss, (0, 1)))(x, w), 1e-2)


@pytest.mark.parametrize("fuse", [False, True])
def test_ragged_dot(fuse):
    experts, sizes = normal(2, 3, 16, 4), jnp.array([3, 0, 5])
    loss = lambda x, w: jnp.sum(lax.ragged_dot(x, w, sizes) ** 2)
    step = jax.value_and_grad(jf.autocast(loss, fuse=fuse), (0, 1))
    name = "dot_general" if fuse else "ragged_dot_general"
    ops = [op for op in jf.walk(step, X, experts) if op.primitive.name == name]
    assert {t.dtype.name for op in ops for t in op.in_types[:2]} == {"bfloat16"}
    assert_close(step(X, experts), jax.value_and_grad(loss, (0, 1))(X, experts), 1e-2)


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex64, jnp.int32, jnp.float16])
def test_other_dtypes_are_left_alone(dtype):
    with jax.enable_x64():
        x, w = (4 * X).astype(dtype), (4 * W).astype(dtype)
        cast = jf.autocast(jnp.matmul, recompute=dtype != jnp.float16)
        assert primitives(cast, x, w) == primitives(jnp.matmul, x, w)


def test_a_matmul_of_float32_and_half():
    assert lowered_matmuls(jf.autocast(jnp.matmul), X, W.astype(jnp.bfloat16)) == ["bf16"]


def test_a_loops_weight_gradient_accumulates_in_float32():
    def loss(w):
        return lax.scan(lambda c, _: (c + (X[0] @ w).sum(), None), 0.0, length=3000)[0]

    assert_close(jax.grad(jf.autocast(loss, force=every_matmul))(W), jax.grad(loss)(W), 4e-3)


def test_matmuls_in_custom_rules_are_half():
    @jax.custom_jvp
    def forward(x, w):
        return x @ w

    @jax.custom_vjp
    def backward(x, w):
        return x

    forward.defjvp(lambda xs, ts: (forward(*xs), 2 * jax.jit(jnp.matmul)(ts[0], xs[1])))
    backward.defvjp(lambda x, w: (x, w), lambda w, ct: (ct @ w, None))
    loss = lambda x: jnp.sum(backward(forward(x, W), W) ** 2)
    assert lowered_matmuls(jax.grad(jf.autocast(loss)), X) == ["bf16"] * 3
    assert_close(jax.grad(jf.autocast(loss))(X), jax.grad(loss)(X), 1e-2)


def test_a_linear_function_can_be_transposed():
    (actual,) = jax.linear_transpose(jf.autocast(lambda x: 2 * (x @ W) @ W), X)(X)
    assert_close(actual, 2 * X @ W.T @ W.T, 1e-2)


def test_shard_map_in_either_order():
    def sharded(f):
        per_shard = lambda x, w: lax.psum(f(x, w), "i")
        return jax.shard_map(per_shard, mesh=mesh(), in_specs=(P("i"), P()), out_specs=P())

    expected = jax.grad(net, 1)(X, W)
    for fn in (sharded(jf.autocast(net)), jf.autocast(sharded(net))):
        assert set(lowered_matmuls(jax.grad(fn, 1), X, W)) == {"bf16"}
        assert_close(jax.jit(jax.grad(fn, 1))(X, W), expected, 3e-2)


def test_explicit_sharding():
    expected, explicit = jax.grad(net, (0, 1))(X, W), mesh(kind=AxisType.Explicit)
    with jax.set_mesh(explicit):
        x, w = jax.device_put(
            (X, W), (NamedSharding(explicit, P("i")), NamedSharding(explicit, P()))
        )
        actual = jax.jit(jax.grad(jf.autocast(net), (0, 1)))(x, w)
        assert jf.amp.explain(jf.autocast(net), x, w).half_share == 1
    assert actual[0].sharding.spec[0] == "i"
    assert_close(actual, expected, 3e-2)


def with_linear_rule(fn):
    custom = jax.custom_jvp(lambda x, w: fn(x, w))
    custom.defjvp(lambda xs, ts: (fn(*xs), fn(ts[0], xs[1]) + fn(xs[0], ts[1])))
    return custom


@pytest.mark.parametrize("spec", ["bti,ij->btj", "bti,btj->ij", "bit,bij->btj"])
@pytest.mark.parametrize("use", ["grad", "rule", "vmap", "second order", "explicit", "both"])
def test_a_transposed_matmul_still_sums_in_float32(spec, use):
    """With bfloat16 instructions, JAX 0.11 on a CPU gets `(x @ w).T` 2% wrong, not 0.2%."""
    sizes = {"b": 4, "t": 128, "i": 256, "j": 64}
    x, w, out = (
        rounded(normal(seed, *map(sizes.get, axes)) / 8, jnp.bfloat16)
        for seed, axes in enumerate(spec.replace("->", ",").split(","))
    )
    is_split = lambda x: any(jax.typeof(x).sharding.spec)
    whole = P(*[None] * out.ndim)
    matmul = lambda x, w: jnp.einsum(spec, x, w, out_sharding=whole if is_split(x) else None)
    layer = with_linear_rule(matmul) if use == "rule" else matmul
    head = rounded(normal(3, 64, 64), jnp.bfloat16)

    def loss(x, w, head):
        y = layer(x, w) @ head
        return jnp.sum(y * out), y

    def derive(loss):
        grad = jax.grad(loss, (0, 1, 2), has_aux=True)
        if use == "second order":
            return jax.grad(lambda *xs: sum((g**2).sum() for g in grad(*xs)[0]), (0, 1, 2))
        if use in ("vmap", "both"):
            return lambda x, w, head: jax.vmap(grad, (None, 0, None))(x, jnp.stack([w, -w]), head)
        return grad

    expected = jax.jit(derive(loss))(x, w, head)
    if use in ("explicit", "both"):
        with jax.set_mesh(mesh(2, AxisType.Explicit)):
            specs = P("i"), P("i") if w.ndim == 3 else P(), P()
            actual = jax.jit(derive(jf.autocast(loss)))(*jax.device_put((x, w, head), specs))
    else:
        actual = jax.jit(derive(jf.autocast(loss)))(x, w, head)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(*pair, 4e-3)


def test_vmap_over_an_explicitly_sharded_axis():
    xs = normal(2, 4, 8, 16)
    total = lambda net: lambda xs, w: jax.vmap(net, (0, None))(xs, w).sum()
    each = lambda net: jax.vmap(jax.grad(net, (0, 1)), (0, None))
    for derive in (lambda net: jax.grad(total(net), (0, 1)), each):
        expected = derive(net)(xs, W)
        with jax.set_mesh(mesh(kind=AxisType.Explicit)):
            actual = jax.jit(derive(jf.autocast(net)))(*jax.device_put((xs, W), (P("i"), P())))
        assert actual[0].sharding.spec[0] == "i"
        assert_close(actual, expected, 3e-2)


def test_symbolic_shapes():
    n, k = jax.export.symbolic_shape("n, k")
    specs = jax.ShapeDtypeStruct((n, k), jnp.float32), jax.ShapeDtypeStruct((k, k), jnp.float32)
    exported = jax.export.export(jax.jit(jax.grad(jf.autocast(net), 1)))(*specs)
    assert_close(exported.call(X, W), jax.grad(net, 1)(X, W), 3e-2)


def test_static_arguments_and_weak_types_survive():
    def fn(x, rate, *, train):
        weak = jnp.full((2, 2), 1.5)
        return jnp.sin(lax.dot(weak, weak)) if train and rate > 0 else x

    with jax.checking_leaks():
        out = jf.autocast(fn, force=every_matmul)(X, 0.1, train=True)
    assert jax.typeof(out) == jax.typeof(fn(X, 0.1, train=True))
