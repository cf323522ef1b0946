"""Inverting functions, and the engine that propagates what is known through a program."""

from .api import ildj, inverse, inverse_and_ildj
from .cells import NonInvertibleError
from .custom import custom_inverse
from .propagation import propagate

__all__ = [
    "NonInvertibleError",
    "custom_inverse",
    "ildj",
    "inverse",
    "inverse_and_ildj",
    "propagate",
]
