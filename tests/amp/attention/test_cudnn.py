"""The calls to cuDNN, on a CPU that is given the maths which JAX and cuDNN document for them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused  # noqa: TID251
from jax._src.interpreters.mlir import _platform_specific_lowerings  # noqa: TID251
from jax.interpreters import mlir

from jaxform._compat import kernels
from jaxform.amp.attention import checking, cudnn
from jaxform.amp.attention.kernel import Takes
from tests.amp.attention import masks, spellings
from tests.amp.attention.checks import assert_right, fusions, use

MODIFIERS = []


def unpacked(x, offsets):
    """A sequence for each document. The offsets count elements."""
    tokens = offsets[:, None] // x[0, 0].size + jnp.arange(x.shape[1])
    return x.reshape(-1, *x.shape[2:]).at[tokens].get(mode="fill", fill_value=0)


def emulated(
    is_backward, q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, _, __, *rest, **params
):
    kind, (has_bias, has_d_bias) = params["mask_type"].name, params["variadic_args"]
    (lse, out, cotangent), extras = (rest[:3], rest[3:]) if is_backward else ([None] * 3, rest)
    is_packed, dtype = q_offsets.ndim == 2, q.dtype
    count, groups = q_lengths.size, q.shape[2] // k.shape[2]
    by_query, by_key = (
        functools.partial(unpacked, offsets=x.ravel()[:count]) if is_packed else jnp.asarray
        for x in (q_offsets, k_offsets)
    )
    rows, columns = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    is_seen = (columns <= rows) | ("CAUSAL" not in kind)
    is_seen &= rows - columns < (params["sliding_window_length"] or np.inf)
    is_row = True
    if "PADDING" in kind:
        is_row = rows < q_lengths.reshape(-1, 1, 1, 1)
        is_seen &= is_row & (columns < k_lengths.reshape(-1, 1, 1, 1))

    def scores_of(q, k, bias):
        scores = jnp.einsum("btnh,bsnh->bnts", by_query(q), by_key(k).repeat(groups, 2))
        return scores * params["scale"] + (bias if has_bias else 0)

    mix = lambda weights, v: spellings.mix(weights, by_key(v).repeat(groups, 2))
    q, k, v, bias = (x.astype(float) for x in (q, k, v, bias))
    scores, vjp = jax.vjp(scores_of, q, k, bias)
    modifier = params.get("score_mod_jaxpr")
    modify = lambda *xs: jax.core.eval_jaxpr(modifier.jaxpr, modifier.consts, *xs, *extras)[0]
    if not is_backward:
        MODIFIERS.append(lambda *xs: jax.core.eval_jaxpr(modifier.jaxpr, modifier.consts, *xs)[0])
        scores = jnp.where(is_seen, modify(scores) if modifier else scores, -jnp.inf)
        each = mix(jnp.where(is_row, jax.nn.softmax(scores), 0), v)
        (out,) = jax.linear_transpose(by_query, jnp.zeros((*q.shape[:3], v.shape[3])))(each)
        return out.astype(dtype), jnp.where(
            is_row, jax.nn.logsumexp(scores, -1, keepdims=True), jnp.nan
        )[..., 0]
    # The backward call holds only the modifier's derivative. XLA looks the modifier itself up.
    modified = MODIFIERS[-1](scores, *extras) if modifier else scores
    weights = jnp.where(is_seen, jnp.exp(modified - lse[..., None]), 0)
    out, cotangent = by_query(out.astype(float)), by_query(cotangent.astype(float))
    d_weights, dv = jax.vjp(mix, weights, v)[1](cotangent)
    d_scores = weights * (d_weights - jnp.sum(out * cotangent, -1).mT[..., None])
    dq, dk, d_bias = vjp(modify(d_scores, scores) if modifier else d_scores)
    return [x.astype(dtype) for x in (dq, dk, dv, d_bias)[: 3 + has_d_bias]]


@pytest.fixture(autouse=True)
def _cudnn_on_a_cpu():
    """JAX cannot unregister a lowering, so its table is put back afterwards."""
    primitives = fused._dot_product_attention_fwd_p, fused._dot_product_attention_bwd_p
    with mock.patch.dict(_platform_specific_lowerings["cpu"]):
        for is_backward, primitive in enumerate(primitives):
            lowering = mlir.lower_fun(functools.partial(emulated, is_backward))
            mlir.register_lowering(primitive, lowering, "cpu")
        yield


CASES = {
    **{
        name: masks.CASES[name][0]
        for name in (
            "narrow_values",
            "padded_window",
            "packed",
            "packed_window_padded",
            "packed_bidirectional",
            "bucketed",
        )
    },
    **{
        name: spellings.ATTENTIONS[name][0]
        for name in (
            "odd_lengths",
            "length_64",
            "vmapped",
            "shared_keys",
            "odd_heads",
            "absorbed_rows",
        )
    },
}


@pytest.mark.parametrize("name", CASES)
def test_the_calls_add_up_to_the_gradient(name, monkeypatch):
    use(monkeypatch, cudnn.Cudnn)
    monkeypatch.setattr(cudnn, "_MOST_DOCUMENTS", 6)
    assert "; in cuDNN" in fusions(*CASES[name]())[0].detail
    assert_right(*CASES[name](), tolerance=3e-3)


def test_a_batch_in_several_launches(monkeypatch):
    use(monkeypatch, cudnn.Cudnn)
    monkeypatch.setattr(cudnn, "_LARGEST_BATCH", 1)
    assert_right(*spellings.ATTENTIONS["learned_bias"][0](), tolerance=3e-3)


@pytest.mark.skipif(not kernels.HAS_SCORE_MOD, reason="This JAX has no score_mod.")
@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_mask_is_added_after_a_cap(in_blocks, monkeypatch, request):
    if in_blocks:
        request.getfixturevalue("short_blocks")
    use(monkeypatch, cudnn.Cudnn)
    fn, args = masks.CASES["capped_window"][0]()
    assert (
        "in cuDNN: causal, a window of 9, a function of the scores, a mask array"
        in fusions(fn, args)[0].detail
    )
    assert_right(fn, args, tolerance=3e-3)


@pytest.mark.parametrize("takes", Takes)
def test_each_kind_of_call_passes_its_trial(takes):
    window = None if takes in (Takes.BIAS, Takes.LEARNED_BIAS) else 512
    kernel = cudnn.Cudnn(
        np.dtype(jnp.float16),
        16,
        8,
        kernels.PACKS_GROUPED_KEYS,
        0.3,
        None,
        True,
        window,
        takes,
        9 * (takes is Takes.DOCUMENTS),
    )
    assert checking.fault(kernel, "cpu") is None
