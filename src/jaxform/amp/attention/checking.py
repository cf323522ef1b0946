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
from .kernel import Inputs, Kernel, Takes

_LENGTH, _KEYS, _WINDOW, _DOCUMENTS = 256, 384, 100, 4
# How many queries and keys the second example has, if the kernel takes lengths.
_SHORTER = 151, 141
# The largest relative error of a result or a gradient, in units of the dtype's epsilon.
_TOLERANCE = 4
_NAMES = (
    "result",
    "log-sum-exp",
    *(f"gradient of the {x}" for x in ("queries", "keys", "values", "bias")),
)


def fault(kernel: Kernel, platform: str) -> str | None:
    """How a kernel failed its trial. None if it passed, or if there is no device to try it on."""
    device = hardware.device(platform)
    window, documents = kernel.window and _WINDOW, kernel.documents and _DOCUMENTS
    return device and _fault(
        dataclasses.replace(kernel, window=window, documents=documents), device
    )


@functools.cache
def _fault(kernel: Kernel, device: jax.Device) -> str | None:
    own = _trial(kernel, device)
    # Hosts that chose differently would compile different programs, and hang.
    modifier = kernel.modifier and jax.make_jaxpr(kernel.modifier)(np.float32(0))
    text = hosts.first_said(f"{kernel} {modifier}", own or "") or None
    if own and not text:
        raise RuntimeError(f"Another host is using {kernel.name}, but on this one {own}")
    if text:
        message = f"jaxform will not use {kernel.name} for this kind of attention, since {text}"
        warn(message, RuntimeWarning)
    return text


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
    return (
        problem and f"a trial with {kernel.takes.value} failed on {device.device_kind}: {problem}"
    )


def _difference(kernel: Kernel, device: jax.Device) -> str | None:
    x, cotangent = jax.device_put(example(kernel), device)
    got = jax.jit(functools.partial(_both_passes, kernel))(x, cotangent)
    plain = Kernel(
        **{field.name: getattr(kernel, field.name) for field in dataclasses.fields(kernel)}
    )
    in_float32 = jax.tree.map(
        lambda y: y.astype(jnp.float32) if y.dtype == kernel.dtype else y, (x, cotangent)
    )
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(functools.partial(_both_passes, plain))(*in_float32)
    for name, ours, exact in zip(_NAMES, got, wanted, strict=False):
        ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
        error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
        if not error <= _TOLERANCE * jnp.finfo(kernel.dtype).eps:
            return f"its {name} was off by {error:.1%}"
    return None


def _both_passes(kernel: Kernel, x: Inputs, cotangent: Array) -> list[Array]:
    """The backward kernel gets the result and log-sum-exp of a softmax with a sink."""
    out, lse = kernel.forward(x)
    sizes = x.q.shape[1], x.k.shape[1]
    lengths = jnp.int32([sizes] * 2) if x.lengths is None else x.lengths
    is_query, is_key = (jnp.arange(n)[None] < lengths[:, i, None] for i, n in enumerate(sizes))
    out, lse = (
        jnp.where(is_query[..., None, None, None], out, 0),
        jnp.where(is_query[:, None, None], lse, 0),
    )
    cotangent = jnp.where(is_query[..., None, None, None], cotangent, 0)
    joint = jnp.where(is_query[:, None, None], lse + np.log(2).item(), 2.0**100)
    dq, dk, dv, *d_bias = kernel.backward(x, out / 2, joint, cotangent)
    dk, dv = (jnp.where(is_key[..., None, None], grad, 0) for grad in (dk, dv))
    return [out, lse, jnp.where(is_query[..., None, None, None], dq, 0), dk, dv, *d_bias]


def example(kernel: Kernel) -> tuple[Inputs, Array]:
    """Two sequences whose scores have a spread of about two, whatever the scale."""
    rng, groups = np.random.default_rng(0), 1 + kernel.is_grouped
    normal = lambda *shape, size=1.0: (size * rng.standard_normal(shape)).astype(kernel.dtype)
    cap = kernel.modifier and kernel.modifier.cap
    size = (min(cap or 2, 8) / kernel.scale) ** 0.5 / kernel.features**0.25
    q = normal(2, _LENGTH, 2, groups, kernel.features, size=size)
    keys = _LENGTH if kernel.takes is Takes.DOCUMENTS else _KEYS
    k, v = normal(2, keys, 2, kernel.features, size=size), normal(2, keys, 2, kernel.channels)
    x, positions = Inputs(q, k, v), np.arange(_LENGTH)
    if kernel.takes is Takes.LENGTHS:
        # Few queries see the keys on each side of the length, so those must weigh much.
        v[1, _SHORTER[1] - 1 : _SHORTER[1] + 1] *= 32
        x = x._replace(lengths=jnp.int32([[_LENGTH, keys], _SHORTER]))
    elif kernel.takes is Takes.DOCUMENTS:
        x = x._replace(
            starts=jnp.stack([np.isin(positions, each) for each in ([0, 37, 200], [0, 131])])
        )
    elif kernel.takes is not Takes.NOTHING:
        is_hidden = (rng.random((_LENGTH, keys)) < 0.3) & (np.arange(keys) > 0)
        bias = np.where(is_hidden, masking.floor(kernel.dtype), normal(1, 2, groups, _LENGTH, keys))
        x = x._replace(bias=bias.astype(kernel.dtype))
    return x, normal(*q.shape[:-1], kernel.channels)
