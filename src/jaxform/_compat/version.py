"""Which JAX this is."""

import functools
import warnings

import jax

TESTED = ((0, 10, 2), (0, 11, 2), (0, 12, 1))

# 0.11 merged Jaxpr with ClosedJaxpr, gave scan flat trees, and let backward rules return logs.
SINCE_0_11 = jax.__version_info__ >= (0, 11)


def is_tested() -> bool:
    return tuple(jax.__version_info__[:3]) in TESTED


@functools.cache
def warn_if_untested() -> None:
    """Warn, once in a process, if jaxform's tests have not run on this JAX release."""
    if not is_tested():
        releases = ", ".join(".".join(map(str, release)) for release in TESTED)
        warnings.warn(
            f"jaxform is tested on JAX {releases}, and this is JAX {jax.__version__}. "
            "A construct that jaxform does not recognise raises UnsupportedError.",
            stacklevel=3,
        )
