"""Following an axis through a program, and running the program on a selection of it.

A *selection* is some of the positions along an axis, and an array's *piece* is its part at those.
An operation *mixes* the axis if the pieces of its operands are not enough for those of its results.

The `Signature` of each operation says which of its dimensions run together. `follow` takes an axis
from one signature to the next, and reports what mixes it. `restrict` decides which values exist as
pieces, works back from the results to what is needed whole, and then runs the program so.
"""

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
