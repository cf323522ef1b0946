"""`explain`, which reads autocast's decisions back from the program that it made."""

from .explanation import Explanation, Fusion, Product, Recomputed, Stored

__all__ = ["Explanation", "Fusion", "Product", "Recomputed", "Stored"]
