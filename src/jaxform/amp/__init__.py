"""Automatic mixed precision. `autocast` and its companions are also in `jaxform` itself."""

from .report import explain
from .tuning.tune import tune

__all__ = ["explain", "tune"]
