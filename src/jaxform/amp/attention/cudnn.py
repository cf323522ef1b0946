"""cuDNN's attention, on one GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxform._analysis.primitives import names
from jaxform._compat import kernels
from jaxform._fuse.terms import graphs
from jaxform._fuse.terms.model import Scalar

from . import dense, hardware, masking
from .kernel import Inputs, Kernel, Takes

# A call cannot launch with more sequences than this, and its offsets are 32-bit numbers.
_LARGEST_BATCH, _LARGEST_ARRAY = 2**16 - 1, 2**31 - 1
# The backward kernel may set aside the queries in float32 once for each possible document.
_WORKSPACE, _MOST_DOCUMENTS = 2**31, 64
# What XLA can put in a cuDNN graph, and whose derivatives it can too. It aborts the process if the
# first operand of a division or a subtraction is a constant, as in the derivative of any quotient.
_POINTWISE = names("add div exp mul neg sub tanh")
# The size of a head must be a multiple of this.
_HEAD_MULTIPLE = 8
# The first versions of cuDNN with each feature, as it numbers them: 91300 is 9.13.0.
_UNEQUAL_HEADS_SINCE = 91000  # The values' heads may differ in size from the keys'.
_MODIFIERS_SINCE = 91300
_DOCUMENTS_SINCE = 91800


class Cudnn(Kernel):
    name = "cuDNN"

    @classmethod
    def most_documents(cls, size: int) -> int:
        bytes_per_document = 4 * size
        return max(min(_WORKSPACE // bytes_per_document, _MOST_DOCUMENTS), 1)

    def objection(self) -> str | None:
        capability, width = hardware.compute_capability(), max(self.features, self.channels)
        largest = 256 if capability[0] == hardware.HOPPER[0] else 128
        if hardware.must_be_deterministic():
            return "XLA is asked for deterministic operations, and its backward pass is not"
        if capability < hardware.AMPERE:
            return "it needs compute capability 8.0"
        if width > largest:
            return "it takes no heads of {} at compute capability {}.{}".format(width, *capability)
        return self._against_documents() or self._against_modifier()

    def _against_documents(self) -> str | None:
        if self.takes is not Takes.DOCUMENTS:
            return None
        if hardware.compute_capability() < hardware.HOPPER:
            return "packed documents need compute capability 9.0"
        if not _is_recent(_DOCUMENTS_SINCE):
            return "before cuDNN 9.18, packed documents can get gradients of NaN"
        if self.is_grouped and not kernels.PACKS_GROUPED_KEYS:
            return "packed documents with grouped keys need JAX 0.11"
        if self.documents < 2:
            return "its work space for packed documents would be too large"
        return None

    def _against_modifier(self) -> str | None:
        if self.modifier is None:
            return None
        if not (kernels.HAS_SCORE_MOD and _is_recent(_MODIFIERS_SINCE)):
            return "a function of the scores needs JAX 0.12, cuDNN 9.13 and compute capability 9.0"
        steps = [x for x in graphs.in_order([self.modifier.result]) if x.inputs]
        others = {x.name for x in steps} - _POINTWISE
        if others:
            return f"the scores go through {min(others)}"
        if any(x.name == "div" and not isinstance(x.inputs[1], Scalar) for x in steps):
            return "it cannot divide by a function of the scores"
        if self.takes is Takes.LEARNED_BIAS:
            return "a bias gets no gradient beside a function of the scores"
        if self.causal or self.takes not in (Takes.NOTHING, Takes.BIAS):
            return "beside a function of the scores, it takes only a mask array"
        return None

    def forward(self, x: Inputs) -> tuple[Array, Array]:
        def run(x: Inputs) -> list[Array]:
            call, documents = self._call(x)
            out, lse = call.forward()
            return [out, documents.by_token(lse) if documents else lse]

        out, lse = self._in_launches(run, self._flat(x))
        out = out[..., : self.channels].reshape(*x.q.shape[:-1], -1)
        return out, lse.reshape(dense.row_shape(x.q))

    def backward(self, x: Inputs, out: Array, lse: Array, cotangent: Array) -> list[Array]:
        def run(x: Inputs, out: Array, lse: Array, cotangent: Array) -> Sequence[Array]:
            if self.modifier:
                return self._backward_with_modifier(x, out, lse, cotangent)
            call, documents = self._call(x)
            lse = documents.by_document(lse) if documents else lse
            return call.backward(lse, out, cotangent, of_bias=self.takes is Takes.LEARNED_BIAS)

        flat = self._flat(x)
        count, length, heads, _ = flat.q.shape
        out, cotangent = (
            _widened(y.reshape(count, length, heads, -1), flat.v.shape[-1])
            for y in (out, cotangent)
        )
        lse = lse.reshape(count, heads, length)
        dq, dk, dv, *d_bias = self._in_launches(run, flat, out, lse, cotangent)
        grads = [
            grad[..., : like.shape[-1]].reshape(like.shape)
            for grad, like in ((dq, x.q), (dk, x.k), (dv, x.v))
        ]
        if x.bias is not None and d_bias:
            grads.append(_bias_gradient(d_bias[0], x.bias, x.q))
        return grads

    def _backward_with_modifier(
        self, x: Inputs, out: Array, lse: Array, cotangent: Array
    ) -> Sequence[Array]:
        """XLA finds the modifier through the forward call that made the log-sum-exp.

        So that call is repeated, and the cotangent is scaled by its share of the whole softmax.
        """
        if x.bias is not None:  # A row that sees no key would have no accurate log-sum-exp.
            is_empty = x.bias.max(-1) < masking.floor(self.dtype) / 2
            x = x._replace(bias=jnp.where(is_empty[..., None], 0, x.bias))
            lse = jnp.where(is_empty, jnp.inf, lse)
        call, _ = self._call(x)
        _, partial_lse = call.forward()
        share = jnp.swapaxes(jnp.exp(partial_lse - lse), 1, 2)[..., None]
        return call.backward(partial_lse, out, (share * cotangent).astype(out.dtype), of_bias=False)

    def _flat(self, x: Inputs) -> Inputs:
        """With one dimension of examples and one of heads, and with heads that it takes."""
        *batch, length, heads, groups, _ = x.q.shape
        count = math.prod(batch)
        features, channels = (n + -n % _HEAD_MULTIPLE for n in (self.features, self.channels))
        if self.takes is Takes.DOCUMENTS or self.modifier or not _is_recent(_UNEQUAL_HEADS_SINCE):
            features = channels = max(features, channels)
        bias = x.bias
        if bias is not None:
            shape = _bias_shape(bias, x.q)
            bias = jnp.broadcast_to(bias, shape).reshape(math.prod(shape[:-4]), -1, *shape[-2:])
        return Inputs(
            q=_widened(x.q.reshape(count, length, heads * groups, -1), features),
            k=_widened(x.k.reshape(count, *x.k.shape[-3:]), features),
            v=_widened(x.v.reshape(count, *x.v.shape[-3:]), channels),
            bias=bias,
            lengths=None if x.lengths is None else x.lengths.reshape(count, -1),
            starts=None if x.starts is None else x.starts.reshape(count, -1),
        )

    def _in_launches(
        self, run: Callable[..., Sequence[Array]], *args: Inputs | Array
    ) -> Sequence[Array]:
        """`run` on as many examples at a time as one launch takes."""
        q = jax.tree.leaves(args)[0]
        count = len(q)
        most_by_sequences = _LARGEST_BATCH // max(self.documents, 1)  # A document counts as one.
        most_by_elements = _LARGEST_ARRAY // (q.size // count)
        most = max(min(most_by_sequences, most_by_elements), 1)
        if count <= most:
            return run(*args)
        launches = math.ceil(count / most)
        size = math.ceil(count / launches)

        def launch(start: int) -> Sequence[Array]:
            # A bias that all examples share has length 1, and goes whole to each launch.
            part = jax.tree.map(lambda y: y[start : start + size] if len(y) > 1 else y, args)
            return run(*part)

        results = [launch(start) for start in range(0, count, size)]
        return [jnp.concatenate(parts) for parts in zip(*results, strict=True)]

    def _call(self, x: Inputs) -> tuple[kernels.CudnnCall, _Documents | None]:
        call = kernels.CudnnCall(x.q, x.k, x.v, self.scale, self.causal, self.window, x.bias)
        documents = None
        if x.lengths is not None:
            call = call._replace(lengths=(x.lengths[:, 0], x.lengths[:, 1]))
        if x.starts is not None:
            documents = _Documents.of(x.starts, self.documents)
            call = call._replace(lengths=(documents.lengths,) * 2, offsets=documents.offsets)
        if modifier := self.modifier:  # The kernel's own bias would go through the function.

            def score_mod(scores: Array, *biases: Array) -> Array:
                scores = modifier(scores)
                for bias in biases:
                    scores = lax.add(scores, bias.astype(jnp.float32))
                return scores

            biases = () if x.bias is None else (x.bias,)
            call = call._replace(bias=None, score_mod=score_mod, score_args=biases)
        return call, documents


class _Documents(NamedTuple):
    """cuDNN numbers a batch's documents in order, and has a row of log-sum-exps for each.

    For one sequence of 5 tokens, with room for 3 documents:

        starts      1 0 0 1 0
        offsets     0 3 -1 -1
        lengths     3 2 -1
    """

    starts: Array
    offsets: Array
    lengths: Array

    @classmethod
    def of(cls, starts: Array, most: int) -> _Documents:
        length = starts.shape[1]
        edges = jax.vmap(lambda row: jnp.nonzero(row, size=most + 1, fill_value=length)[0])(starts)
        edges = edges.astype(jnp.int32).at[:, most].set(length)
        lengths = jnp.diff(edges)
        offsets = jnp.where(edges < length, edges, -1)
        return cls(starts, offsets, jnp.where(lengths > 0, lengths, -1))

    def by_token(self, lse: Array) -> Array:
        """From `[documents, heads, T]` to `[examples, heads, T]`."""
        position = lax.broadcasted_iota(jnp.int32, self.starts.shape, 1)
        document = jnp.cumsum(self.starts.ravel(), dtype=jnp.int32).reshape(position.shape) - 1
        document_start = lax.cummax(jnp.where(self.starts, position, 0), 1)
        return jnp.swapaxes(lse.at[document, :, position - document_start].get(mode="clip"), 1, 2)

    def by_document(self, lse: Array) -> Array:
        """The reverse of `by_token`."""
        length = self.starts.shape[1]
        examples, offsets = jnp.nonzero(self.starts, size=self.lengths.size)
        tokens = jnp.minimum(offsets[:, None] + jnp.arange(length)[None], length - 1)
        return jnp.swapaxes(lse[examples[:, None], :, tokens], 1, 2)


def _is_recent(version: int) -> bool:
    """Whether the GPU is a Hopper or later, and cuDNN is at least this version or is absent."""
    if hardware.compute_capability() < hardware.HOPPER:
        return False
    installed = kernels.cudnn_version()
    return not installed or installed >= version


def _widened(x: Array, width: int) -> Array:
    return dense.resized(x, (*x.shape[:-1], width))


def _bias_shape(bias: Array, q: Array) -> tuple[int, ...]:
    """cuDNN broadcasts a bias over all the examples or none, and all the heads or none."""
    examples = bias.shape[:-4] if math.prod(bias.shape[:-4]) == 1 else q.shape[:-4]
    heads = (1, 1) if bias.shape[-4:-2] == (1, 1) else q.shape[-3:-1]
    return *examples, *heads, *bias.shape[-2:]


def _bias_gradient(d_bias: Array, bias: Array, q: Array) -> Array:
    """The cotangent of `bias`, from what the kernel gives."""
    shape = _bias_shape(bias, q)
    if d_bias.size > math.prod(shape):  # The examples share the bias, and gave several parts.
        d_bias = d_bias.reshape(-1, *shape).sum(0, jnp.float32)
    return dense.sum_to(d_bias.reshape(shape), bias)
