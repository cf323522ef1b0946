"""Automatic mixed precision. `autocast` and its companions are also in `jaxform` itself."""

from .report import explain

__all__ = ["explain"]
