import functools

import jax
import jax.numpy as jnp
import pytest

import jaxform as jf
from jaxform import debug, export
from tests.composition import pairs
from tests.composition.pairs import ENTRIES, INSPECTIONS, X, oracle, refusal, transformed
from tests.export.runtime import run
from tests.helpers import relative_error

# The matmuls of a vector with the 4 x 4 matrix. The inverse solves, and sparsify has its own.
PRODUCTS = dict.fromkeys(ENTRIES, 1) | {"grad": 2, "jvp": 2, "inverse": 0, "sparsify": 0}
# A solve holds two more, which run only if it is differentiated.
HELD = PRODUCTS | {"inverse": 2}
DTYPES = {"autocast": "float16", "fused": "float16", "FP8": "float8_e4m3fn"}


@functools.cache
def expected(name):
    return jax.jit(oracle(name))(X)


def tolerance(name):
    return pairs.ROUNDINGS.get(name, (0, 1e-5))[1]


def assert_right(name, result):
    assert relative_error(result, expected(name)) < tolerance(name)


def matmuls(items):
    return [item for item in items if item.source.function == "program"]


def check_walk(name, fn):
    found = matmuls(op for op in jf.walk(fn, X) if op.primitive.name == "dot_general")
    assert len(found) == HELD[name]


def check_explain(name, fn):
    found = matmuls(jf.amp.explain(fn, X).products)
    assert sum(matmul.calls for matmul in found) == HELD[name]
    assert {p.dtype for p in found} <= {DTYPES.get(name, "float32")}


def check_cost(name, fn):
    shards = 2 if name == "shard_map" else 1
    fused = 2 * 4 * (2 * 64 * 64 + 64 * 256) if name == "fused" else 0
    assert debug.cost(fn, X).matmul_flops == 2 * 4 * 4 * PRODUCTS[name] * shards + fused


def check_draw(name, fn):
    dot = debug.draw(fn, X).dot
    assert pairs.__file__ in dot
    assert 'label="scan x 2"' in dot


def check_ranges(name, fn):
    constant, line = debug.ranges(lambda x: 1e9 * fn(x), X).unsafe()
    assert constant.largest == 1e9
    assert line.largest == pytest.approx(1e9 * float(abs(expected(name)).max()), tolerance(name))


def check_find_nans(name, fn):
    fn = jax.jit(lambda x, fn=fn: fn(x * jnp.sqrt(jnp.sign(x[0]) - jnp.arange(4) // 3 * 2)))
    origin = debug.find_nans(fn, X)
    assert (origin.primitive, origin.index) == ("sqrt", (3,))


def check_save(name, fn):
    export.save("saved", fn, 0 * X)
    assert_right(name, export.load("saved")(X))


def check_to_onnx(name, fn):
    assert_right(name, run(export.to_onnx(fn, 0 * X), X))


@pytest.mark.parametrize("inner", ENTRIES)
@pytest.mark.parametrize("tool", INSPECTIONS)
def test_outside_each_transform(tool, inner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check = functools.partial(globals()[f"check_{tool}"], inner, transformed(inner))
    if reason := refusal(inner, tool):
        with pytest.raises(jf.UnsupportedError, match=reason.message):
            check()
    else:
        check()
