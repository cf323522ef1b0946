"""A body's values with their producers and readers, and replacing any set of its operations.

`jaxform.Pattern` and autocast's fusions are written with these.
"""

from ._engine.run.graph import Graph
from ._engine.run.nodes import Node, Replacement, Value

__all__ = ["Graph", "Node", "Replacement", "Value"]
