"""Matching a group of operations, and replacing it."""

from .pattern import Pattern
from .rewriting import rewrite

__all__ = ["Pattern", "rewrite"]
