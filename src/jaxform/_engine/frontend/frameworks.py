"""Advice for the errors that come of transforming code that has side effects on a module."""

import contextlib
import sys
from collections.abc import Iterator

import jax

from jaxform._compat import values

from ..model import errors

_FLAX_ADVICE = {
    "TraceContextError": (
        "A transformed function changed a Flax NNX module that it closes over. Pass the module "
        "as an argument, or transform the module itself: then the update reaches the caller."
    ),
    "JaxTransformError": (
        "A transformed function used the variables of a Flax Linen module from inside init or "
        "apply. Transform model.apply, or the loss function that calls it."
    ),
}


def _haiku_values() -> list[object]:
    """The parameters, state and keys of the enclosing `hk.transform`, if there is one."""
    haiku = sys.modules.get("haiku")
    if haiku is None:
        return []
    try:
        held = haiku.get_params(), haiku.get_current_state(), haiku.maybe_get_rng_sequence_state()
    except ValueError:  # Haiku's way to say that no transform is running.
        return []
    return jax.tree.leaves(held)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Run the user's function, in the trace that a transform has opened for it."""
    try:
        yield
    except Exception as error:
        kind = type(error)
        if kind.__module__.startswith("flax") and kind.__name__ in _FLAX_ADVICE:
            errors.locate(error, lambda: _FLAX_ADVICE[kind.__name__])
        raise
    # Haiku would put its own advice, which does not apply, in place of an UnexpectedTracerError.
    if any(map(values.is_of_current_trace, _haiku_values())):
        raise errors.UnsupportedError(
            "A transformed function created or changed Haiku parameters, state or random keys "
            "from inside hk.transform, which fails as it does under jax.jit. Transform the pure "
            "function instead: hk.transform(f).apply, or the loss function that calls it."
        )
