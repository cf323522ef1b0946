"""Taking a program out of Python. It needs the `export` extra."""

from ._onnx.convert import to_onnx
from .loading import load
from .saving import save

__all__ = ["load", "save", "to_onnx"]
