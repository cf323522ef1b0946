import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import sparse
from jax.experimental.sparse import BCOO, transform
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform.sparse import sparsify
from jaxform.sparse.rules import RULES
from tests.helpers import assert_close, here, mesh, normal

V, D = normal(0, 4), normal(1, 4, 4)


def messy(seed):
    """Unsorted, with a repeated index and with padding whose data is not zero."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(4, size=(8, 2))
    indices[1], indices[4], indices[6] = indices[0], (4, 4), (1, 4)
    return BCOO((jnp.float32(rng.uniform(-0.3, 0.3, 8)), jnp.int32(indices)), shape=(4, 4))


def laid_out(**layout):
    return lambda seed: BCOO.fromdense(messy(seed).todense(), **layout)


def dense(tree):
    return jax.tree.map(sparse.todense, tree, is_leaf=lambda x: isinstance(x, BCOO))


def check(fn, *args, is_sparse):
    out = jax.jit(sparsify(fn))(*args)
    assert isinstance(out, BCOO) == is_sparse
    assert_close(dense(out), jax.jit(fn)(*dense(args)))


STAY_SPARSE = {
    "unary": lambda a, b: jnp.tanh(jnp.sin(jnp.expm1(-jnp.arctan(jnp.log1p(jnp.sinh(a)))))),
    "roots": lambda a, b: jnp.sqrt(jnp.abs(a)) * jnp.sign(a) ** 3,
    "relu": lambda a, b: jax.nn.relu(a) + jnp.minimum(b, 0.1),
    "casts": lambda a, b: (10 * a).astype(int),
    "complex": lambda a, b: (a * (1 + 2j)).conj().imag,
    "add": lambda a, b: a + b - (a - 2 * a),
    "mul": lambda a, b: a * b + a * a,
    "scale": lambda a, b: a * V / (2 + V[:, None] ** 2) * D / 3,
    "product": lambda a, b: a @ b.T,
    "sum": lambda a, b: a.sum(0) + b.sum(1),
    "reshape": lambda a, b: a.reshape(2, 8)[None].squeeze(0),
    "slices": lambda a, b: a[1:, ::2][::-1],
    "row": lambda a, b: a[2] + lax.dynamic_slice(b, (jnp.int32(1), 0), (1, 4))[0],
    "split": lambda a, b: jnp.split(a, [1], 1)[1],
    "zeros": lambda a, b: jnp.zeros_like(a) - sum([a, b]),
    "gather": lambda a, b: a[jnp.array([2, 0, 2])],
    "concatenate": lambda a, b: jnp.concatenate([a, b], 1),
    "stack": lambda a, b: jnp.stack([a, b]),
    "vmap": lambda a, b: jax.vmap(lambda row: row * V)(a),
}


@pytest.mark.parametrize("make", [messy, laid_out(n_batch=1)], ids=["messy", "batched"])
@pytest.mark.parametrize("name", STAY_SPARSE)
def test_sparse_results(name, make):
    check(STAY_SPARSE[name], make(0), messy(1), is_sparse=True)


@pytest.mark.parametrize("make", [messy, laid_out(n_batch=1), laid_out(n_dense=1)])
def test_dense_results(make):
    def fn(a):
        parts = jax.nn.relu(a @ V), V @ a, (a.T + D)[0], jnp.exp(sparse.todense(a))[1]
        return jnp.stack(parts) + (a * a).sum()

    check(fn, make(0), is_sparse=False)


def test_convolution():
    fn = lambda x: lax.conv(x[1].reshape(1, 1, 4), V[:2].reshape(1, 1, 2), (1,), "VALID")
    check(fn, messy(0), is_sparse=True)


def test_every_primitive_of_jaxs_sparsify_is_covered():
    constructs = {
        "call_hi_primitive",
        "cond",
        "custom_jvp_call",
        "eval_jaxpr",
        "jit",
        "scan",
        "while",
    }
    assert {p.name for p in transform.sparse_rules_bcoo} - constructs <= RULES.keys()


@pytest.mark.parametrize(
    ("fn", "is_sparse"),
    [
        (jax.checkpoint(lambda a, b: jax.jit(jnp.sin)(a) + b), True),
        (lambda a, b: lax.cond(V[0] > 0, lambda: a + b, lambda: jnp.sin(b)), True),
        (lambda a, b: lax.cond(V[0] < 0, lambda: a + b, lambda: jnp.sin(b)), True),
        (lambda a, b: lax.cond(V[0] > 0, lambda: a, lambda: D), False),
        (lambda a, b: lax.cond(V[0] > 0, lambda: a, lambda: jnp.zeros_like(a)), True),
        (lambda a, b: lax.cond(V[0] < 0, lambda: a, lambda: jnp.zeros_like(a)), True),
        (lambda a, b: lax.fori_loop(0, 2, lambda _, c: 2 * a, jnp.zeros_like(a)), True),
        (lambda a, b: jnp.exp(a[0, 1] + a[1] @ b[1]), False),
        (
            jax.shard_map(
                lambda a, b: a @ D[lax.axis_index("i")], mesh=mesh(), in_specs=P(), out_specs=P("i")
            ),
            False,
        ),
        (lambda a, b: lax.map(lambda row: 2 * row, a), True),
        (lambda a, b: lax.scan(lambda c, row: (c + row @ V, None), 0.0, a)[0], False),
        (lambda a, b: lax.scan(lambda c, s: (jnp.sin(c) * s, c), a, V)[1], True),
        (lambda a, b: lax.fori_loop(0, 3, lambda _, c: a + b, a), True),
        (lambda a, b: lax.fori_loop(0, 3, lambda _, c: c + a, D), False),
        (lambda a, b: lax.while_loop(lambda c: jnp.abs(c).sum() < 5, lambda c: c + c, a), True),
    ],
)
def test_constructs(fn, is_sparse):
    check(fn, messy(0), messy(1), is_sparse=is_sparse)


@jax.custom_vjp
def reverse(m, v):
    return m @ v


@jax.custom_jvp
def forward(m, v):
    return m @ v


reverse.defvjp(lambda m, v: (m @ v, (m, v)), lambda r, ct: (2 * jnp.outer(ct, r[1]), 3 * ct @ r[0]))
forward.defjvp(lambda xs, ts: (forward(*xs), 2 * ts[0] @ xs[1] + 3 * xs[0] @ ts[1]))


@pytest.mark.parametrize(
    "product", [jnp.matmul, reverse, forward, jf.autocast(jnp.matmul, "float16", force="*")]
)
def test_gradients_keep_custom_rules(product):
    m, loss = messy(0), lambda m, v: jnp.sin(jax.checkpoint(product)(jax.nn.relu(m), v)).sum()
    build = lambda data: BCOO((data, m.indices), shape=m.shape)
    actual = jax.value_and_grad(lambda d, v: sparsify(loss)(build(d), v), (0, 1))
    expected = jax.value_and_grad(lambda d, v: loss(build(d).todense(), v), (0, 1))
    assert_close(jax.jit(actual)(m.data, V), jax.jit(expected)(m.data, V), 2e-3)


def test_nothing_has_the_size_of_the_dense_matrix():
    n = 100_000
    m = BCOO(
        (jnp.ones(9), jnp.int32(np.random.default_rng(0).integers(n, size=(9, 2)))), shape=(n, n)
    )
    loss = lambda m, v: reverse(jnp.tanh(m + m.T), v).sum() + (m * m * v).sum()
    ops = jf.walk(
        lambda data, v: jax.grad(sparsify(loss), 1)(BCOO((data, m.indices), shape=m.shape), v),
        m.data,
        jnp.ones(n),
    )
    assert max(t.size for op in ops for t in op.out_types) <= n


@pytest.mark.parametrize(
    "fill",
    [
        jnp.exp,
        lambda a: a + 1,
        lambda a: a + V,
        lambda a: 1 / a,
        lambda a: a**0,
        lambda a: jnp.maximum(a, 1.0),
        lambda a: jax.nn.softmax(a),
        lambda a: jnp.concatenate([a, D]),
        lambda a: lax.fori_loop(0, 3, lambda _, c: c + a.T, a),
    ],
)
def test_filling_the_zeros_must_be_asked_for(fill):
    line = here() + 1
    fn = lambda a: jax.jit(fill)(a)
    with pytest.raises(jf.UnsupportedError, match=r"sparse\.todense") as caught:
        sparsify(fn)(messy(0))
    lines = line, getattr(getattr(fill, "__code__", None), "co_firstlineno", line)
    assert any(f"{__file__}:{number}" in str(caught.value) for number in lines)
    check(lambda a: fill(sparse.todense(a) + 0.5), messy(0), is_sparse=False)


def test_pytrees_keywords_and_vmap():
    out = sparsify(lambda p, *, k: {"m": p["m"] * k, "n": p["n"]})(
        {"m": messy(0), "n": "text"}, k=2
    )
    assert out["n"] == "text"
    assert_close(out["m"].todense(), 2 * messy(0).todense())
    rows = laid_out(n_batch=1)(0)
    assert_close(jax.vmap(sparsify(lambda row: row @ V))(rows), rows.todense() @ V)
    with pytest.raises(TypeError, match="COO"):
        sparsify(jnp.sin)(sparse.COO.fromdense(D))


def test_stored_zeros_keep_their_places_and_their_gradients():
    indices = jnp.array([[1], [0]])
    a, b = (BCOO((jnp.array(data), indices), shape=(2,)) for data in ([0.0, 2.0], [3.0, 5.0]))
    check(jnp.multiply, a, b, is_sparse=True)
    check(jnp.multiply, BCOO((a.data, indices), shape=(2,), unique_indices=True), b, is_sparse=True)
    assert jax.grad(lambda w: sparsify(lambda m: jnp.tanh(m * w).sum())(b))(0.0) == 8


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_rule_whose_derivative_is_sparse(kind):
    fn = kind(lambda m: 2 * m)
    if kind is jax.custom_jvp:
        fn.defjvp(lambda xs, ts: (2 * xs[0], 7 * ts[0]))
    else:
        fn.defvjp(lambda m: (2 * m, None), lambda _, ct: (7 * ct,))
    m, loss = messy(0), lambda m: jnp.sin(fn(m) @ V).sum()
    build = lambda data: BCOO((data, m.indices), shape=m.shape)
    actual = jax.jit(jax.grad(lambda data: sparsify(loss)(build(data))))(m.data)
    assert_close(actual, jax.grad(lambda data: loss(build(data).todense()))(m.data))


def test_a_product_of_sparse_arrays_stores_no_more_than_one_of_them():
    assert sparsify(lambda m: m * m.T)(messy(0)).nse == 8


def test_an_nnx_module_beside_a_sparse_array_is_updated():
    class Counter(nnx.Module):
        def __init__(self):
            self.calls, self.held = nnx.BatchStat(jnp.zeros(())), nnx.data(messy(1))

        def __call__(self, m):
            self.calls[...] += 1
            return m @ (self.held @ V)

    counter = Counter()
    result = sparsify(lambda pair: pair[0](pair[1]))((counter, messy(0)))
    assert_close(result, messy(0).todense() @ messy(1).todense() @ V)
    assert counter.calls[...] == 1


@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (0, None), (None, 2), (None, None)])
def test_clip_around_zero_and_bcsr(bounds):
    dense = np.float32([[0, 3, 0], [-4, 0, 0.5]])
    clipped, product = sparsify(lambda m: (jnp.clip(m, *bounds), m @ dense.T))(
        sparse.BCSR.fromdense(dense)
    )
    assert isinstance(clipped, sparse.BCSR)
    np.testing.assert_array_equal(clipped.todense(), np.clip(dense, *bounds))
    np.testing.assert_array_equal(product, dense @ dense.T)
    with pytest.raises(jf.UnsupportedError, match="fill in the zeros"):
        sparsify(lambda m: jnp.clip(m, 1.0, 2.0))(sparse.BCSR.fromdense(dense))
