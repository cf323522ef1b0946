"""Write JAX transformations that reach every operation, or say that they cannot."""

from ._engine.body import Body
from ._engine.box import Box, materialize
from ._engine.construct import Construct, register_construct
from ._engine.errors import UnsupportedError
from ._engine.op import Op
from ._engine.rules import any_primitive, named, rule
from ._engine.site import Source
from ._engine.transform import Transform
from ._engine.walk import Program, stage, walk

# isort: split
# The shipped transforms import the names above from here, as any user's would.
from . import amp
from ._simplify import simplify
from .amp.loss_scale import LossScale, all_finite
from .amp.policy import full_precision
from .amp.rewrite import autocast

__all__ = [
    "Body",
    "Box",
    "Construct",
    "LossScale",
    "Op",
    "Program",
    "Source",
    "Transform",
    "UnsupportedError",
    "all_finite",
    "amp",
    "any_primitive",
    "autocast",
    "full_precision",
    "materialize",
    "named",
    "register_construct",
    "rule",
    "simplify",
    "stage",
    "walk",
]
