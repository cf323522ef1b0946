"""The ways of calling a kernel, with its maths in plain JAX in the place of a vendor's."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxform as jf
from jaxform._compat import kernels
from jaxform.amp.attention import checking, hardware, routes, splash
from jaxform.amp.attention.kernel import Kernel, Takes
from tests.amp.attention import masks, spellings
from tests.amp.attention.checks import assert_right, fusions, gradients, use


def only(takes):
    class Only(Kernel):
        """Any other call spoils the gradient."""

        def backward(self, *args):
            return [x if self.takes is takes else x * jnp.nan for x in super().backward(*args)]

    return Only


@pytest.mark.parametrize("name", masks.CASES)
def test_the_kernel_is_given_no_more_than_it_needs(name, monkeypatch):
    build, takes = masks.CASES[name]
    use(monkeypatch, only(takes))
    (fusion,) = fusions(*build())
    assert "; in the kernel" in fusion.detail
    assert_right(*build())


IN_BLOCKS = {
    **{
        name: masks.CASES[name][0]
        for name in (
            "sink_and_bias",
            "interleaved_documents",
            "prefix",
            "bucketed",
            "left_padded_by_addition",
            "packed_window_padded",
        )
    },
    **{
        name: spellings.ATTENTIONS[name][0]
        for name in ("learned_bias", "left_padding", "more_queries")
    },
}


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_any_mask_or_bias_in_blocks(name, monkeypatch, short_blocks):
    use(monkeypatch, Kernel)
    assert "on blocks of 26" in fusions(*IN_BLOCKS[name]())[0].detail
    assert_right(*IN_BLOCKS[name]())


def test_hidden_blocks_are_skipped(monkeypatch, short_blocks):
    """A NaN value would spoil each block of queries that read it."""
    use(monkeypatch, Kernel)
    fn, (q, k, v, _) = masks.CASES["prefix"][0]()
    out, dq, *_ = gradients(jf.autocast(fn), (q, k, v.at[:, 60].set(jnp.nan), np.int32(10)))
    assert np.isfinite(out[:, :26]).all()
    assert np.isfinite(dq[:, :26]).all()


def by_the_maximum(scores, sinks):
    return jax.nn.softmax(scores) * jax.nn.sigmoid(scores.max(-1) - sinks[:, None])[..., None]


def with_a_penalty(q, k, v):
    scores = spellings.scores_of(q, k)
    return spellings.mix(jax.nn.softmax(scores), v).at[..., 0].set(jax.nn.logsumexp(scores, -1).mT)


@pytest.mark.parametrize(
    "problem", [masks.with_sinks(by_the_maximum), (with_a_penalty, spellings.qkv())]
)
def test_other_uses_of_a_rows_totals_run_in_tiles(problem):
    assert "not in cuDNN: more comes of the softmax" in fusions(*problem)[0].detail


class Interpreted(splash.Splash):
    interpret = True


@pytest.mark.parametrize(
    "name", ["capped_window", "sink_and_empty_rows", "packed", "packed_bidirectional", "hole"]
)
def test_splash_attention(name, monkeypatch):
    use(monkeypatch, Interpreted)
    assert "; in splash attention" in fusions(*masks.CASES[name][0]())[0].detail
    assert_right(*masks.CASES[name][0](), jnp.bfloat16, 0.02)


def lowered(fn, args, platform):
    traced = jax.jit(jax.grad(lambda *xs: jnp.sin(jf.autocast(fn)(*xs)).sum(), (0, 1, 2))).trace(
        *args
    )
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("name", "calls"), [("packed", 3), ("capped_window", 3), ("alibi", 0)])
def test_lowering_for_a_tpu(name, calls):
    assert lowered(*masks.CASES[name][0](), "tpu").count("@tpu_custom_call") == calls


def pretend(monkeypatch, capability):
    device = types.SimpleNamespace(
        compute_capability=capability, platform="gpu", device_kind="A GPU"
    )
    monkeypatch.setattr(jax, "local_devices", lambda *args, **kwargs: [device])
    jax.clear_caches()


@pytest.mark.parametrize(
    ("capability", "size", "detail"),
    [
        ("9.0", 256, "in cuDNN: no mask"),
        ("12.0", 128, "in cuDNN: no mask"),
        ("12.0", 256, "not in cuDNN: it takes no heads of 256 at compute capability 12.0"),
        ("7.5", 64, "not in cuDNN: it needs compute capability 8.0"),
        ("gfx942", 64, "in tiles: no attention kernel is used on rocm"),
    ],
)
def test_what_each_gpu_takes(capability, size, detail, monkeypatch):
    pretend(monkeypatch, capability)
    fn, args = spellings.attend(), spellings.qkv(size=size)
    assert fusions(fn, args)[0].detail.partition("; ")[2] == detail
    assert (
        "fmha" in lowered(fn, args, "rocm" if "rocm" in detail else "cuda")
    ) == detail.startswith("in cuDNN")


def test_a_batch_of_65536_takes_two_launches():
    x = jax.ShapeDtypeStruct((2**16, 64, 3, 32), jnp.float32)
    calls = [
        line
        for line in lowered(spellings.attend(), (x, x, x), "cuda").splitlines()
        if "@__cudnn" in line
    ]
    assert calls
    assert all("<32768x" in line and "65536x" not in line for line in calls)


@pytest.mark.parametrize(("flag", "is_used"), [("=true", False), ("", False), ("=false", True)])
def test_deterministic_operations_do_without_cudnn(flag, is_used, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_deterministic_ops{flag} --xla_dump_to=")
    jax.clear_caches()
    fn, args = spellings.attend(), spellings.qkv()
    assert ("fmha" in lowered(fn, args, "cuda")) == is_used
    assert ("deterministic" in fusions(fn, args)[0].detail) != is_used


class WrongWithDocuments(Kernel):
    def forward(self, x):
        return super().forward(x._replace(starts=None))


class WrongGradient(Kernel):
    def backward(self, *args):
        dq, *others = super().backward(*args)
        return [1.05 * dq, *others]


class Broken(Kernel):
    def forward(self, x):
        raise RuntimeError("No engine was found.")


@pytest.mark.parametrize(
    ("kernel", "detail"),
    [
        (
            WrongWithDocuments,
            "; in the kernel: .* packed documents failed on cpu: its result was off",
        ),
        (WrongGradient, "; not in the kernel: .*its gradient of the queries was off by 5"),
        (Broken, "; not in the kernel: .*it raised RuntimeError: No engine was found"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, detail, monkeypatch):
    monkeypatch.setattr(routes, "kernel_for", lambda platform: kernel)
    monkeypatch.setattr(hardware, "platform", lambda: "cpu")
    fn, args = masks.CASES["packed"][0]()
    with pytest.warns(RuntimeWarning, match="will not use the kernel"):
        assert_right(fn, args)
    assert re.search(detail, fusions(fn, args, dtype=jnp.float16)[0].detail)


@pytest.mark.parametrize("takes", [Takes.NOTHING, Takes.LENGTHS, Takes.DOCUMENTS])
def test_a_right_kernel_passes_its_trial(takes):
    kernel = Interpreted(np.dtype(jnp.bfloat16), 64, 32, True, 0.11, None, True, 1024, takes, 9)
    assert checking.fault(kernel, "cpu") is None


@pytest.mark.skipif(not kernels.HAS_SCORE_MOD, reason="It needs JAX 0.12.")
@pytest.mark.parametrize(
    ("modifier", "is_taken"),
    [(lambda s: 8 / (1 + jnp.exp(-s)), False), (lambda s: 2 * (1 - jnp.exp(-s / 9)), True)],
)
def test_no_constant_comes_first_in_cudnns_graph(modifier, is_taken):
    fn = jf.autocast(lambda x: jax.nn.softmax(modifier(x @ x.T)) @ x)
    text = jax.jit(fn).trace(jnp.ones((256, 64))).lower(lowering_platforms=("cuda",)).as_text()
    graphs = re.findall(r"func\.func private @score_mod.*?\n  }", text, re.S)
    assert bool(graphs) == is_taken
    assert not any("stablehlo.subtract" in graph for graph in graphs)
