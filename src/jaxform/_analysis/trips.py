"""How many steps of a loop to count, when its work is added up."""

from __future__ import annotations

from jaxform import Body, Op

# The scope of a loop whose length is only a bound on how many of its steps do any work.
MOSTLY_SKIPPED = "mostly_skipped"


def counted(op: Op, body: Body) -> int:
    """A body that runs as often as the data says is counted once."""
    if body.trips is None or op.local_scope.endswith(MOSTLY_SKIPPED):
        return 1
    return body.trips
