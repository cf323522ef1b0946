"""cuDNN's attention, reached through `jax.nn.dot_product_attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxform import Op, Transform, any_primitive, rule

from .flash import Kernel

Names = Sequence[str]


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
        queries, keys, rows = _names(q)
        arrays, names = _with_bias([q, k, v], [queries, keys, keys], bias)
        out, lse = _on_shards(lambda axes, *xs: self._forward(*xs), names, [queries, rows])(*arrays)
        return out, lse

    def backward(
        self,
        operands: tuple[Array, Array, Array, Array | None],
        results: tuple[Array, Array],
        cotangent: Array,
        *,
        of_bias: bool,
    ) -> list[Array]:
        (q, k, v, bias), (queries, keys, rows) = operands, _names(cotangent)
        arrays, names = _with_bias(
            [*results, cotangent, q, k, v], [queries, rows, queries, queries, keys, keys], bias
        )

        def shard(axes: dict[str, tuple[str, ...]], *xs: Array) -> list[Array]:
            found = self._backward(of_bias, *xs)
            shared = tuple(a for name in axes if name not in names[-1] for a in axes[name])
            return [*found[:3], jax.lax.psum(found[3], shared)] if of_bias and shared else found

        return list(_on_shards(shard, names, names[3 : 6 + of_bias])(*arrays))

    def _forward(self, q: Array, k: Array, v: Array, bias: Array | None = None) -> list[Array]:
        out, pull = jax.vjp(self._attend, q, k, v, bias)
        # JAX returns the denominators only after rounding them, but keeps them whole for itself.
        (lse,) = (x for x in jax.tree.leaves(pull) if x.dtype == jnp.float32 and x.ndim == 3)
        return [out, lse.reshape(*q.shape[:-4], *q.shape[-3:-1], q.shape[-4])]

    def _backward(
        self, of_bias: bool, out: Array, lse: Array, cotangent: Array, *operands: Array
    ) -> list[Array]:
        def gradients(cotangent: Array, *operands: Array) -> list[Array]:
            return list(jax.vjp(self._attend, *operands)[1](cotangent))

        return _Resumed(out, lse, of_bias)(gradients)(cotangent, *operands)[: 3 + of_bias]

    def _attend(self, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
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


def _names(q: Array) -> tuple[Names, Names, Names]:
    """Names for the axes of the queries, of the keys, and of the softmax's denominators."""
    batch = [f"b{i}" for i in range(q.ndim - 4)]
    return [*batch, *"tkgh"], [*batch, *"skh"], [*batch, *"kgt"]


def _with_bias(
    arrays: list[Array], names: list[Names], bias: Array | None
) -> tuple[list[Array], list[Names]]:
    if bias is None:
        return arrays, names
    own = zip([*_names(arrays[0])[2], "s"], bias.shape, strict=True)
    return [*arrays, bias], [*names, [name if n > 1 else f"one_{name}" for name, n in own]]


def _on_shards(
    fn: Callable[..., list[Array]], operands: Sequence[Names], results: Sequence[Names]
) -> Callable[..., Sequence[Array]]:
    """Split `fn` over the batch and the heads, as its first operand is, and gather other axes.

    JAX's own rule for the kernel raises an error for any other sharding. `fn` first takes the mesh
    axes that split each named axis.
    """
    split = [name for name in operands[0] if name == "k" or name.startswith("b")]
    whole = dict.fromkeys(name for names in operands for name in names if name not in split)

    def mesh_axes(types: Sequence[jax.ShapeDtypeStruct]) -> dict[str, tuple[str, ...]]:
        entries = zip(operands[0], types[0].sharding.spec, strict=False)
        return {name: tuple(jax.tree.leaves(axes)) for name, axes in entries if name in split}

    def shardings(
        each: Sequence[Names], mesh: Mesh, types: Sequence[jax.ShapeDtypeStruct], *_: object
    ) -> tuple[NamedSharding, ...]:
        axes = mesh_axes(types)
        specs = (PartitionSpec(*(axes.get(name) or None for name in names)) for names in each)
        return tuple(NamedSharding(mesh, spec) for spec in specs)

    def partition(mesh: Mesh, types: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple:
        shard = lambda *xs: tuple(fn(mesh_axes(types), *xs))
        return mesh, shard, shardings(results, mesh, types), shardings(operands, mesh, types)

    def spelled(each: Sequence[Names]) -> str:
        return ", ".join(" ".join(names) for names in each)

    partitioned = custom_partitioning(lambda *xs: tuple(fn({}, *xs)))
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=functools.partial(shardings, results),
        sharding_rule=f"{spelled(operands)} -> {spelled(results)}",
        need_replication_factors=tuple(whole),
    )
    return partitioned
