"""Naming values inside a function, so that they can be read or replaced from outside."""

from .api import call_and_reap, harvest, nest, plant, reap
from .sowing import sow, sow_cond

__all__ = ["call_and_reap", "harvest", "nest", "plant", "reap", "sow", "sow_cond"]
