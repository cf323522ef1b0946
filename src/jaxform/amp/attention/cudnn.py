"""cuDNN's attention, reached through `jax.nn.dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxform import Op, Transform, any_primitive, rule

from .reference import Kernel


def takes_heads(size: int, value_size: int) -> bool:
    """Whether the kernel takes heads of these sizes on this machine's GPU, or on an absent one."""
    capability = float(getattr(jax.local_devices()[0], "compute_capability", 8))
    largest = 256 if capability >= 9 else 128 if capability >= 8 else 0
    return size == value_size and size % 8 == 0 and size <= largest


def padded_length(length: int) -> int:
    """JAX refuses an odd length, and at 64 modulo 128 the queries' gradient can be NaN."""
    even = length + length % 2
    return even + 64 if even % 128 == 64 else even


class Cudnn(Kernel):
    def forward(self, q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Array]:
        out, pull = jax.vjp(self._attend, q, k, v, bias)
        # JAX returns the denominators only after rounding them, but keeps them whole for itself.
        (lse,) = (x for x in jax.tree.leaves(pull) if x.dtype == jnp.float32 and x.ndim == 3)
        return out, lse.reshape(*q.shape[:-4], *q.shape[-3:-1], q.shape[-4])

    def backward(
        self,
        operands: tuple[Array, Array, Array, Array | None],
        results: tuple[Array, Array],
        cotangent: Array,
        *,
        of_bias: bool,
    ) -> list[Array]:
        def gradients(cotangent: Array, *operands: Array | None) -> list[Array]:
            return list(jax.vjp(self._attend, *operands)[1](cotangent))[: 3 + of_bias]

        return _Resumed(*results, of_bias)(gradients)(cotangent, *operands)

    def _attend(self, q: Array, k: Array, v: Array, bias: Array | None) -> Array:
        *batch, length, heads, groups, size = q.shape
        count, key_shape = math.prod(batch), k.shape[-3:]
        if bias is not None:
            outer = bias.shape[:-4] if math.prod(bias.shape[:-4]) == 1 else batch
            inner = (1, 1) if bias.shape[-4:-2] == (1, 1) else (heads, groups)
            bias = jnp.broadcast_to(bias, (*outer, *inner, length, key_shape[0]))
            bias = bias.reshape(math.prod(outer), math.prod(inner), length, key_shape[0])
        lengths = None if self.keys is None else jnp.full(count, self.keys, jnp.int32)
        out = jax.nn.dot_product_attention(
            q.reshape(count, length, heads * groups, size),
            k.reshape(count, *key_shape),
            v.reshape(count, *key_shape),
            bias,
            scale=self.scale,
            is_causal=self.causal,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )
        return out.reshape(q.shape)


class _Resumed(Transform):
    """Gives the backward kernel a forward pass that has already run."""

    out: Array
    lse: Array
    of_bias: bool

    @rule(any_primitive)
    def kernels(self, op: Op, *args: Array) -> Array | Sequence[Array]:
        if op.primitive.name.startswith("dot_product_attention_fwd"):
            pairs = zip((self.out, self.lse), op.out_types, strict=True)
            return [x.reshape(type_.shape) for x, type_ in pairs]
        is_backward = op.primitive.name.startswith("dot_product_attention_bwd")
        if is_backward and len(op.outputs) == 4 and not self.of_bias:
            return [*op.replace(variadic_args=(True, False))(*args), jnp.zeros_like(args[3])]
        return op(*args)
