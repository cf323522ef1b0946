"""`simplify`: smaller programs with the same results."""

from .rewrite import simplify

__all__ = ["simplify"]
