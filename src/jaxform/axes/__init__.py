"""Following an axis through a program, and running the program on a selection of it."""

from .calls import signature
from .locations import Location
from .reports import Report, follow
from .restricting import restrict
from .scheduling import Exchange
from .selections import Block, Indices, Selection
from .signatures import Signature

__all__ = [
    "Block",
    "Exchange",
    "Indices",
    "Location",
    "Report",
    "Selection",
    "Signature",
    "follow",
    "restrict",
    "signature",
]
