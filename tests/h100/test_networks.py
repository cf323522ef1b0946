"""The kernels that XLA makes of small networks, for an H100."""

import functools
import math

import jax
import optax
import pytest

import jaxform as jf
import networks
import roofline
from tests.h100 import compiling

TOKENS, WIDTH, WORDS = 8 * 512, 256, 8001
TRANSFORMERS = {
    "gpt2": lambda: networks.gpt2(8, 512, WIDTH, 1, WORDS),
    "llama": lambda: networks.llama(8, 512, WIDTH, 1, WORDS),
}


def cast(loss):
    return jf.autocast(functools.partial(loss, networks.Plain()))


def float32_sizes(kernels):
    results = (found for kernel in kernels for found in roofline.SHAPE.findall(kernel.type))
    return [
        math.prod(map(int, filter(None, dims.split(",")))) for t, _, dims in results if t == "f32"
    ]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_calls_cudnn_and_writes_nothing_wide_in_float32(name):
    loss, types = TRANSFORMERS[name]()
    text = compiling.compiled(jax.value_and_grad(cast(loss)), *types)
    calls, kernels = compiling.attention_calls(text), roofline.kernels(text)
    assert len(calls) == 2 and all("CAUSAL" in call.attributes for call in calls)
    assert all(k.rate == roofline.FLOPS["bf16"] for k in kernels if k.kind == "matmul")
    activations = float32_sizes(k for k in kernels if k.kind == "memory" and "8,512," in k.type)
    assert max(activations) == TOKENS * WIDTH  # The residual stream.
    passes = [k for k in kernels if k.bytes >= 2 * TOKENS * WORDS]
    assert sorted(k.kind for k in passes) == ["matmul"] * 3 + ["memory"] * 2


def test_logging_accuracy_reads_the_logits_no_more_often():
    class WithAccuracy(networks.Plain):
        def head(self, x, table, labels):
            logits = x @ table.T
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), (logits.argmax(-1) == labels).mean()

    loss, types = TRANSFORMERS["gpt2"]()
    step = jax.value_and_grad(jf.autocast(functools.partial(loss, WithAccuracy())), has_aux=True)
    passes = [k for k in compiling.kernels(step, *types) if k.bytes >= 2 * TOKENS * WORDS]
    assert sorted(k.kind for k in passes) == ["matmul"] * 3 + ["memory"] * 2


def test_an_odd_length_is_padded_and_not_masked():
    loss, types = networks.vit(4, 128, 128, 1)
    calls = compiling.attention_calls(compiling.compiled(jax.grad(cast(loss)), *types))
    assert [66 in call.operands[0].shapes[0] for call in calls] == [True, True]
    assert all("PADDING" in call.attributes for call in calls)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.grad], ids=["forward", "gradient"])
def test_a_convolutional_net_stays_in_half(wrap):
    loss, types = networks.resnet(32, 128, 1)
    kernels = compiling.kernels(wrap(cast(loss)), *types)
    rates = {k.rate for k in kernels if k.kind == "convolution"}
    assert rates == {roofline.FLOPS["bf16"] * roofline.CONVOLUTION}
    # At this size XLA writes the last block's result before it averages it, and nothing else.
    assert sum(size >= 32 * 32 * 32 * 256 for size in float32_sizes(kernels)) <= 1


def test_the_residual_stream_is_never_transposed():
    """With few logits the loss has no loop, which would otherwise fix the layout."""
    loss, types = networks.gpt2(32, 256, WIDTH, 1, 2048)
    text = compiling.compiled(jax.value_and_grad(cast(loss)), *types)
    assert not [k.type for k in roofline.kernels(text) if f"[256,{WIDTH},32]" in k.type]
