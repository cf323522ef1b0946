"""Each shipped tool, in a project that forbids implicit promotion of ranks and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import sparse

import jaxform as jf
from jaxform import debug, export, harvest, invert, testing
from jaxform.sparse import sparsify
from jaxform.train import TrainStep
from tests.export.runtime import run
from tests.helpers import Swap, mesh, normal, relative_error

X, W = normal(0, 2, 65, 8), normal(1, 8, 256) / 3
BATCH = {"x": X, "y": np.arange(130, dtype=np.int32).reshape(2, 65), "mask": X[..., 0] > -1}
MATRIX = np.float32([[0, 2, 0, 1], [3, 0, 0, 0], [0, 0, 5, 4]])


def loss(w, batch):
    x, mask = jnp.tanh(batch["x"] @ w[:, :8]), batch["mask"]
    scores = jnp.where(mask[:, None] & jnp.tri(65, dtype=bool)[None], x @ x.mT, -1e9)
    logits = jax.nn.softmax(scores + x[:, None, :, 0] * 0) @ x @ w + w[:1][None]
    each = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch["y"][..., None], -1)[..., 0]
    return jnp.where(mask, each, 0).sum() / mask.sum().astype(float)


def train(**options):
    step = TrainStep(loss, optax.adam(0.1), mesh=mesh(1), microbatches=2, **options)
    return step(step.init(W), BATCH)[1][:1]


def on_sparse(m):
    ones = np.ones(MATRIX.shape, np.float32)
    parts = m * ones, m / ones, m[1:, :3], m.reshape(4, 3), jnp.sin(m) + m, m.T @ ones, m.sum(0)
    return [*parts, jnp.clip(m, 0, 2), lax.scan(lambda c, _: (c * 2, None), m, length=2)[0]]


def exportable(x):
    pooled = lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "VALID")
    bits = lax.bitcast_convert_type(x, jnp.int32), lax.reduce_precision(x / 7, 5, 10)
    return (
        pooled,
        x.at[jnp.array([0, 2])].max(2.5),
        *bits,
        jax.random.normal(jax.random.key(0), (3,)),
    )


def saved(path):
    export.save(path, jf.autocast(loss), W, BATCH, gradients=True)
    return jax.grad(export.load(path))(W, BATCH)


def dense(tree):
    is_sparse = lambda x: isinstance(x, sparse.JAXSparse)
    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


HALF, BCOO = jnp.bfloat16([[2, 4], [3, 5]]), sparse.BCOO.fromdense(MATRIX)
TOOLS = {
    "float16": lambda _: jax.jit(jax.grad(jf.autocast(loss, jnp.float16)))(W, BATCH),
    "unfused": lambda _: jax.jit(jax.grad(jf.autocast(loss, fuse=False)))(W, BATCH),
    "fp8": lambda _: jax.jit(jax.grad(jf.autocast(loss, "float8_e4m3fn", force="*")))(W, BATCH),
    "explain": lambda _: jf.amp.explain(jf.autocast(loss), W, BATCH).stored_bytes,
    "tune": lambda _: jf.amp.tune(loss, W, BATCH).error,
    "train": lambda _: train(dtype=jnp.float16),
    "fsdp": lambda _: train(sharding="fsdp"),
    "independent": lambda _: train(independent=True, weight=lambda batch: batch["mask"].sum()),
    "find_nans": lambda _: debug.find_nans(lambda x: jnp.log(-x).sum(), HALF).index,
    "ranges": lambda _: len(debug.ranges(jax.grad(lambda x: (x * 1e5).sum()), HALF).unsafe()),
    "cost": lambda _: (debug.cost(loss, W, BATCH).flops, len(debug.draw(jnp.sin, X).dot)),
    "harvest": lambda _: harvest.reap(
        lambda x: lax.map(lambda r: harvest.sow_cond(r, r[0] > 2, tag="t", name="r"), x), tag="t"
    )(HALF),
    "ildj": lambda _: invert.inverse_and_ildj(lambda x: jnp.exp(x[::-1] * 2).cumsum(0))(HALF),
    "sparsify": lambda _: sparsify(on_sparse)(BCOO),
    "onnx": lambda _: run(export.to_onnx(exportable, MATRIX), MATRIX),
    "save": saved,
    "simplify": lambda _: jf.simplify(loss)(W, BATCH),
    "rewrite": lambda _: jf.rewrite(jnp.sin, jf.Pattern(jnp.sin, X, replace=jnp.cos))(
        HALF.astype(float)
    ),
    "check_transform": lambda _: bool(testing.check_transform(Swap(), jnp.sin, MATRIX)),
}


@pytest.mark.parametrize("name", TOOLS)
def test_the_same_result(name, tmp_path):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = TOOLS[name](tmp_path / "file")
    assert relative_error(dense(strict), dense(TOOLS[name](tmp_path / "file"))) == 0
