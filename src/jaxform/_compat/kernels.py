"""The attention kernels that JAX has, at the level below their own derivative rules.

At that level the backward kernel takes the result and the log-sum-exp as operands, so they may be
those of several calls together.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax._src import config
from jax._src.cudnn import fused_attention_stablehlo as fused

from .version import SINCE_0_11, SINCE_0_12

HAS_SCORE_MOD = SINCE_0_12
# Before, the keys' offsets were multiplied by the queries' number of heads.
PACKS_GROUPED_KEYS = SINCE_0_11
# Before, a transposed bfloat16 matmul could fail on a CPU, be slow, or sum in bfloat16.
CPU_TRANSPOSES_BFLOAT16 = SINCE_0_12


def cudnn_version() -> int | None:
    """Such as 92300, or None if cuDNN is not installed."""
    try:
        return int(fused.check_cudnn_version())
    except RuntimeError:
        return None


class CudnnCall(NamedTuple):
    """Arrays are `[batch, length, heads, features]`, and a bias `[batch, heads, queries, keys]`.

    Attributes:
        lengths: Those of the queries and of the keys. With `offsets`, each document's, or -1.
        offsets: Where each document starts in its sequence, or -1.
        score_mod: A function of the scaled scores, and then of `score_args`.
    """

    q: Array
    k: Array
    v: Array
    scale: float
    causal: bool
    window: int | None = None
    bias: Array | None = None
    lengths: tuple[Array, Array] | None = None
    offsets: Array | None = None
    score_mod: Callable[..., Array] | None = None
    score_args: tuple[Array, ...] = ()

    def forward(self) -> Sequence[Array]:
        """The result, and the log-sum-exp as `[batch * documents, heads, queries]`."""
        return self._bind(fused._dot_product_attention_fwd_impl, (), False, is_training=True)

    def backward(
        self, lse: Array, out: Array, cotangent: Array, *, of_bias: bool
    ) -> Sequence[Array]:
        return self._bind(fused._dot_product_attention_bwd_impl, (lse, out, cotangent), of_bias)

    def _bind(
        self,
        impl: Callable[..., Sequence[Array]],
        saved: Sequence[Array],
        of_bias: bool,
        **options: object,
    ) -> Sequence[Array]:
        optional = (
            self.bias,
            *(self.lengths or (None, None)),
            self.offsets,
            self.offsets,
            None,
            None,
        )
        operands = [jnp.zeros(0, self.q.dtype) if x is None else x for x in optional]
        kind = "_".join(["PADDING"] * bool(self.lengths) + ["CAUSAL"] * self.causal) or "NO_MASK"
        if HAS_SCORE_MOD:
            options |= {"score_mod": self.score_mod, "score_mod_args": self.score_args}
        return impl(
            *self[:3],
            *operands,
            *saved,
            scale=self.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(self.bias is not None, of_bias),
            mask_type=fused.MaskType[kind],
            layout=fused.AttentionLayout.BTNH.value,
            sliding_window_length=self.window,
            **options,
        )


@contextlib.contextmanager
def for_mosaic() -> Iterator[None]:
    """Splash attention has no 64-bit indices, and does not say how its results vary on a mesh."""
    with config.enable_x64(False), config._check_vma(False):
        yield


def splash_backward(
    kernel: object, operands: Sequence[object], out: Array, lse: Array, cotangent: Array
) -> Sequence[Array]:
    """The cotangents of the queries, keys and values. `operands` are those, and the segment ids."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    fields = vars(kernel)
    residuals: tuple = *operands, None, out, lse, fields["dq_mask_info"], fields["dkv_mask_info"]
    return splash._splash_attention_bwd(**fields["kwargs"], res=residuals, do=cotangent)[3:6]
