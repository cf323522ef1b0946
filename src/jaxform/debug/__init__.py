"""Debugging and inspection that see inside compiled code."""

from .axes import check_axes
from .costs import cost
from .drawing import draw
from .magnitudes import ranges
from .nans import find_nans

__all__ = ["check_axes", "cost", "draw", "find_nans", "ranges"]
