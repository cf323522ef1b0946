import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen as nn
from jax import lax

import gpt2
import jaxform as jf
from jaxform.export import to_onnx
from tests.export.runtime import assert_same, run
from tests.helpers import here, normal, relative_error

KEY = jax.random.key(0)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(8, (3, 3))(x)))
        x = nn.gelu(nn.ConvTranspose(4, (2, 2), (2, 2))(nn.max_pool(x, (2, 2), (2, 2))), False)
        x = nn.GroupNorm(2)(nn.avg_pool(x, (3, 3), padding="SAME"))
        return nn.log_softmax(nn.Dense(10)(x.reshape(x.shape[0], -1)))


def flax_net(x):
    params = jax.jit(ConvNet().init)(KEY, x)
    return lambda x: ConvNet().apply(params, x)


def haiku_lstm(x):
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.LSTM(8)
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[0]), time_major=False)

    params = jax.jit(model.init)(KEY, x)
    return lambda x: model.apply(params, x)


def scan_gradient(_):
    step = lambda h, row: (jnp.tanh(h @ normal(1, 3, 3) + row), h)
    return jax.grad(lambda x: jnp.sum(lax.scan(jax.checkpoint(step), x[0], x)[1] ** 2))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (flax_net, (8, 8, 3)),
        (haiku_lstm, (5, 3)),
        (lambda _: jax.vmap(eqx.nn.MLP(6, 2, 40, 2, key=KEY)), (6,)),
        (scan_gradient, (3,)),
    ],
)
def test_a_model_at_another_batch_size(build, shape):
    example, x = normal(0, 2, *shape), normal(1, 5, *shape)
    fn = build(example)
    assert_same(run(to_onnx(fn, example, batch_axes=0), x), jax.jit(fn)(x), 1e-4, 1e-5)


@pytest.mark.download
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-3)])
def test_distilgpt2(distilgpt2, dtype, tolerance):
    params, tokens = distilgpt2
    fn = jf.autocast(lambda tokens: gpt2.forward(params, tokens), dtype)
    model = to_onnx(fn, jnp.zeros((1, 32), int), batch_axes=0)
    batch = tokens[:64].reshape(2, 32)
    assert relative_error(run(model, batch), [jax.jit(gpt2.forward)(params, batch)]) < tolerance


def test_names_and_initialisers():
    layer = eqx.nn.Linear(40, 40, key=KEY)
    model = to_onnx(layer, jnp.ones(40))
    assert [i.name for i in model.graph.input] == ["x"]
    assert [list(w.dims) for w in model.graph.initializer].count([40, 40]) == 1
    fn = lambda batch, unused, rate: {
        "sum": batch["a"][0] + rate,
        "same": [batch["b"]] * 2,
        "one": jnp.ones(()),
    }
    args = {"b": jnp.ones(2), "a": [jnp.ones(2)]}, jnp.ones(1), 0.5
    model = to_onnx(fn, *args)
    assert [i.name for i in model.graph.input] == ["batch['a'][0]", "batch['b']", "unused"]
    assert [o.name for o in model.graph.output][:2] == ["result['one']", "result['same'][0]"]
    assert_same(run(model, *args), fn(*args))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtypes_after_autocast(dtype):
    x = normal(0, 2, 8, 8, 3)
    model = onnx.shape_inference.infer_shapes(
        to_onnx(jf.autocast(flax_net(x), dtype), x), strict_mode=True
    )
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.value_info}
    matmuls = [types[n.output[0]] for n in model.graph.node if n.op_type in ("Conv", "MatMul")]
    half = getattr(onnx.TensorProto, dtype.upper())
    assert matmuls == [half, half, onnx.TensorProto.FLOAT]


def test_a_float32_result_does_not_overflow_in_float16():
    x = jnp.full((8, 64), 200.0)
    assert (run(to_onnx(jf.autocast(lambda x: x @ x.T, "float16"), x), x)[0] == 64 * 200**2).all()


def test_external_data(tmp_path):
    layer, x = eqx.nn.MLP(50, 50, 50, 1, key=KEY), normal(0, 50)
    for external in (True, False):
        to_onnx(layer, x, path=tmp_path / f"{external}.onnx", external_data=external)
        assert_same(run(str(tmp_path / f"{external}.onnx"), x), layer(x))
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "False.onnx",
        "True.onnx",
        "True.onnx.data",
    ]
    assert (tmp_path / "True.onnx").stat().st_size < 5000


LINE = here() + 4


def unsupported(x):
    x = lax.zeta(x, x)
    x = lax.map(lambda row: jnp.fft.fft(row).real, x)
    return x + lax.rng_uniform(0.0, 1.0, ())


def test_all_that_is_unsupported_is_listed():
    with pytest.raises(jf.UnsupportedError) as caught:
        to_onnx(unsupported, jnp.ones((2, 2)))
    for offset, name in enumerate(["zeta", "fft", "rng_uniform"]):
        assert f"{name} at {__file__}:{LINE + offset}" in str(caught.value)


def test_a_rule_of_ones_own():
    x = np.float32([3, 4])
    stirling = lambda x: (x - 0.5) * jnp.log(x) - x + 0.9189385 + 1 / (12 * x)
    rules = {lax.lgamma_p: lambda graph, op, x: graph.inline(stirling, op.in_types, x)}
    assert_same(run(to_onnx(lax.lgamma, x, rules=rules), x), lax.lgamma(x), 1e-3)
    with pytest.raises(jf.UnsupportedError, match="does not accept"):
        to_onnx(lax.lgamma, x, rules={lax.lgamma_p: lambda graph, op, x: graph.cast(x, "int32")})
