"""Trying each kind of kernel call once on this machine's device, before a program relies on it."""

from __future__ import annotations

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxform._common.functions import warn
from jaxform._compat import hosts

from . import hardware, masking
from .kernel import WEIGHTLESS_LSE, Inputs, Kernel, Takes

# The sizes of every trial, whatever the program's are, so that one trial serves many programs.
_QUERIES, _KEYS, _WINDOW, _DOCUMENTS = 256, 384, 100, 4
# Where the documents of each example begin, if the kernel takes documents.
_STARTS = [0, 37, 200], [0, 131]
# The share of the keys that a trial's bias hides.
_HIDDEN_SHARE = 0.3
# How many queries and keys the second example has, if the kernel takes lengths.
_FEWER_QUERIES, _FEWER_KEYS = 151, 141
# The largest relative error of a result or a gradient, in units of the dtype's epsilon.
_TOLERANCE = 4
_NAMES = (
    "result",
    "log-sum-exp",
    "gradient of the queries",
    "gradient of the keys",
    "gradient of the values",
    "gradient of the bias",
)


def fault(kernel: Kernel, platform: str) -> str | None:
    """How a kernel failed its trial. None if it passed, or if there is no device to try it on."""
    device = hardware.device(platform)
    if device is None:
        return None
    window = _WINDOW if kernel.window else None
    documents = _DOCUMENTS if kernel.documents else 0
    return _agreed_fault(dataclasses.replace(kernel, window=window, documents=documents), device)


@functools.cache
def _agreed_fault(kernel: Kernel, device: jax.Device) -> str | None:
    """The verdict of the first host to give one.

    Hosts that chose differently would compile different programs, and hang.
    """
    own = _trial(kernel, device)
    modifier = kernel.modifier and jax.make_jaxpr(kernel.modifier)(np.float32(0))
    agreed = hosts.first_said(f"{kernel} {modifier}", own or "")
    if agreed:
        message = f"jaxform will not use {kernel.name} for this kind of attention, since {agreed}"
        warn(message, RuntimeWarning)
        return agreed
    if own:
        raise RuntimeError(f"Another host is using {kernel.name}, but on this one {own}")
    return None


def _trial(kernel: Kernel, device: jax.Device) -> str | None:
    # A new thread is outside the traces, meshes and settings of the program being lowered.
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(jax.transfer_guard("allow")(_difference), kernel, device)
    error = trial.exception()
    if error is None:
        problem = trial.result()
    elif "RESOURCE_EXHAUSTED" in str(error):  # That is no fault of the kernel's.
        error.add_note(f"jaxform was trying {kernel.name} on a small input. Free some memory.")
        raise error
    else:
        first_line = str(error).strip().partition("\n")[0]
        problem = f"it raised {type(error).__name__}: {first_line}"
    if problem is None:
        return None
    return f"a trial with {kernel.takes.value} failed on {device.device_kind}: {problem}"


def _difference(kernel: Kernel, device: jax.Device) -> str | None:
    """The first of a kernel's results that is far from that of plain JAX in float32."""
    x, cotangent = jax.device_put(example(kernel), device)
    got = jax.jit(functools.partial(_both_passes, kernel))(x, cotangent)

    def widened(y: Array) -> Array:
        return y.astype(jnp.float32) if y.dtype == kernel.dtype else y

    settings = {field.name: getattr(kernel, field.name) for field in dataclasses.fields(kernel)}
    plain = Kernel(**settings)
    in_float32 = jax.tree.map(widened, (x, cotangent))
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(functools.partial(_both_passes, plain))(*in_float32)

    for name, ours, exact in zip(_NAMES, got, wanted, strict=False):
        ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
        error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
        if not error <= _TOLERANCE * jnp.finfo(kernel.dtype).eps:  # A NaN fails too.
            return f"its {name} was off by {error:.1%}"
    return None


def _both_passes(kernel: Kernel, x: Inputs, cotangent: Array) -> list[Array]:
    """The arrays of `_NAMES`. They are zero beyond the lengths, where a kernel gives anything."""
    out, lse = kernel.forward(x)
    queries, keys = x.q.shape[1], x.k.shape[1]
    lengths = jnp.int32([(queries, keys)] * 2) if x.lengths is None else x.lengths
    is_query = jnp.arange(queries)[None] < lengths[:, 0, None]
    is_key = jnp.arange(keys)[None] < lengths[:, 1, None]

    def of_real_queries(y: Array) -> Array:
        return jnp.where(is_query[..., None, None, None], y, 0)

    out = of_real_queries(out)
    lse = jnp.where(is_query[:, None, None], lse, 0)
    cotangent = of_real_queries(cotangent)
    # The backward kernel must also work for a softmax over more keys than it is given. So it gets
    # the result and the log-sum-exp of one in which a sink takes half of the weight.
    joint_lse = jnp.where(is_query[:, None, None], lse + np.log(2).item(), WEIGHTLESS_LSE)
    dq, dk, dv, *d_bias = kernel.backward(x, out / 2, joint_lse, cotangent)
    dk, dv = (jnp.where(is_key[..., None, None], grad, 0) for grad in (dk, dv))
    return [out, lse, of_real_queries(dq), dk, dv, *d_bias]


def example(kernel: Kernel) -> tuple[Inputs, Array]:
    """The inputs of a trial, and a cotangent for its result.

    They are two sequences whose scores have a spread of about two, whatever the scale.
    """
    rng = np.random.default_rng(0)
    normal = lambda *shape, spread=1.0: (spread * rng.standard_normal(shape)).astype(kernel.dtype)

    examples, heads = 2, 2
    groups = 2 if kernel.is_grouped else 1
    keys = _QUERIES if kernel.takes is Takes.DOCUMENTS else _KEYS
    # A cap has an effect only on scores that come near it.
    cap = kernel.modifier.cap if kernel.modifier else None
    score_spread = min(cap or 2, 8)
    spread = (score_spread / kernel.scale) ** 0.5 / kernel.features**0.25
    q = normal(examples, _QUERIES, heads, groups, kernel.features, spread=spread)
    k = normal(examples, keys, heads, kernel.features, spread=spread)
    v = normal(examples, keys, heads, kernel.channels)

    x = Inputs(q, k, v)
    if kernel.takes is Takes.LENGTHS:
        # Few queries see the keys on each side of the length, so those must weigh much.
        v[1, _FEWER_KEYS - 1 : _FEWER_KEYS + 1] *= 32
        x = x._replace(lengths=jnp.int32([[_QUERIES, keys], [_FEWER_QUERIES, _FEWER_KEYS]]))
    elif kernel.takes is Takes.DOCUMENTS:
        x = x._replace(starts=jnp.stack([np.isin(np.arange(_QUERIES), each) for each in _STARTS]))
    elif kernel.takes is not Takes.NOTHING:
        # Every query sees the first key, so that no row is empty.
        is_hidden = (rng.random((_QUERIES, keys)) < _HIDDEN_SHARE) & (np.arange(keys) > 0)
        bias = normal(1, heads, groups, _QUERIES, keys)
        masked = np.where(is_hidden, masking.floor(kernel.dtype), bias)
        x = x._replace(bias=masked.astype(kernel.dtype))
    return x, normal(*q.shape[:-1], kernel.channels)
