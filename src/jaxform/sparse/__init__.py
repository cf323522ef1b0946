"""Running functions written for dense arrays on sparse ones."""

from .transform import sparsify

__all__ = ["sparsify"]
