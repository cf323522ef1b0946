"""Primitives that only mark values, for a transform or a checkpoint to find."""

from ._compat.markers import lanes_first, marker, stand_in

__all__ = ["lanes_first", "marker", "stand_in"]
