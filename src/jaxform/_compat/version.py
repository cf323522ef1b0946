"""Which JAX this is."""

import functools
import warnings

import jax

TESTED = ((0, 10, 2), (0, 11, 2), (0, 12, 1), (0, 12, 2))

# 0.11 merged Jaxpr with ClosedJaxpr, gave scan flat trees, and let backward rules return logs.
SINCE_0_11 = jax.__version_info__ >= (0, 11)
# 0.12 changed the CPU's bfloat16 matmuls, and let cuDNN's attention modify its scores.
SINCE_0_12 = jax.__version_info__ >= (0, 12)


def is_tested() -> bool:
    return tuple(jax.__version_info__[:3]) in TESTED


def is_supported(release: tuple[int, ...]) -> bool:
    """Whether it is a tested release, or a later patch release of one."""
    return any(release[:2] == tested[:2] and release >= tested for tested in TESTED)


@functools.cache
def warn_if_unsupported() -> None:
    """Warn once in a process."""
    if not is_supported(tuple(jax.__version_info__[:3])):
        releases = ", ".join(".".join(map(str, release)) for release in TESTED)
        warnings.warn(
            f"jaxform is tested on JAX {releases}, and this is JAX {jax.__version__}. "
            "A construct that jaxform does not recognise raises UnsupportedError.",
            stacklevel=3,
        )
