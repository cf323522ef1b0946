"""Automatic mixed precision. `autocast` and its companions are also in `jaxform` itself."""

from .casts.arguments import round_arguments
from .report.explain import explain
from .tuning.tune import tune

__all__ = ["explain", "round_arguments", "tune"]
