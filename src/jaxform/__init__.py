"""Write JAX transformations that reach every operation, or say that they cannot."""

import importlib
import typing

from . import graph, markers
from ._engine.constructs.fused import Fused
from ._engine.frontend.transform import Transform
from ._engine.frontend.walk import Program, stage, walk
from ._engine.model.box import Box, materialize
from ._engine.model.construct import Construct, register_construct
from ._engine.model.errors import UnsupportedError
from ._engine.model.program import Body, Op
from ._engine.model.rules import any_primitive, named, rule
from ._engine.model.site import Source

__version__ = "0.3.0"

if typing.TYPE_CHECKING:
    from . import amp
    from ._fuse.transform import fuse
    from ._incremental.decoder import incremental
    from ._patterns import Pattern, rewrite
    from ._simplify import simplify
    from ._unpad.counting import live_rows
    from ._unpad.transform import unpad
    from .amp.autocast import autocast
    from .amp.loss_scale import LossScale, all_finite
    from .amp.policy import full_precision
else:
    # The shipped transforms load on first use, so that the engine's users do not wait for them.
    _SHIPPED = {
        "LossScale": ".amp.loss_scale",
        "Pattern": "._patterns",
        "all_finite": ".amp.loss_scale",
        "amp": ".amp",
        "autocast": ".amp.autocast",
        "full_precision": ".amp.policy",
        "fuse": "._fuse.transform",
        "incremental": "._incremental.decoder",
        "live_rows": "._unpad.counting",
        "rewrite": "._patterns",
        "simplify": "._simplify",
        "unpad": "._unpad.transform",
    }

    def __getattr__(name: str) -> object:
        if name not in _SHIPPED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(_SHIPPED[name], __name__)
        globals()[name] = module if name == "amp" else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SHIPPED})


__all__ = [
    "Body",
    "Box",
    "Construct",
    "Fused",
    "LossScale",
    "Op",
    "Pattern",
    "Program",
    "Source",
    "Transform",
    "UnsupportedError",
    "all_finite",
    "amp",
    "any_primitive",
    "autocast",
    "full_precision",
    "fuse",
    "graph",
    "incremental",
    "live_rows",
    "markers",
    "materialize",
    "named",
    "register_construct",
    "rewrite",
    "rule",
    "simplify",
    "stage",
    "unpad",
    "walk",
]
