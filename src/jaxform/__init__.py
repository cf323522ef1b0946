"""Write JAX transformations that reach every operation, or say that they cannot."""

from ._engine.body import Body
from ._engine.box import Box, materialize
from ._engine.construct import Construct, register_construct
from ._engine.errors import UnsupportedError
from ._engine.op import Op
from ._engine.rules import any_primitive, named, rule
from ._engine.transform import Transform
from ._engine.walk import walk

__all__ = [
    "Body",
    "Box",
    "Construct",
    "Op",
    "Transform",
    "UnsupportedError",
    "any_primitive",
    "materialize",
    "named",
    "register_construct",
    "rule",
    "walk",
]
