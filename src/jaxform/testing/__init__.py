"""Checks for the author of a transform."""

from .check import check_transform

__all__ = ["check_transform"]
