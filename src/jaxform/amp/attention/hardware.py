"""What this machine has. Without an accelerator, programs are taken to be meant for an H100."""

from __future__ import annotations

import os
import re

import jax

# Compute capabilities.
AMPERE = 8, 0
HOPPER = 9, 0
_DETERMINISTIC = re.compile(
    r"--xla_gpu_(?:deterministic_ops|exclude_nondeterministic_ops)(?:=(?:true|1))?(?!\S)", re.I
)


def platform() -> str:
    """The one whose kernels `explain` describes."""
    device = jax.local_devices()[0]
    if device.platform == "tpu":
        return "tpu"
    is_amd = device.platform == "gpu" and not _capability(device)
    return "rocm" if is_amd else "cuda"


def device(platform: str) -> jax.Device | None:
    """One of this process's devices of a platform, if it has any."""
    try:
        first = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None
    return first if isinstance(first, jax.Device) else None


def compute_capability() -> tuple[int, ...]:
    return _capability(device("cuda") or jax.local_devices()[0]) or HOPPER


def must_be_deterministic() -> bool:
    return bool(_DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")))


def _capability(device: jax.Device) -> tuple[int, ...]:
    """On ROCm it is a name, and not a number."""
    text = str(getattr(device, "compute_capability", ""))
    return tuple(map(int, text.split("."))) if re.fullmatch(r"\d+\.\d+", text) else ()
