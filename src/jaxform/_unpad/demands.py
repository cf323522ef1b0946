"""`Demand`: the elements of a value that some result depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from jaxform import Op
from jaxform._zeros.masks import Mask, either


@dataclasses.dataclass(frozen=True)
class Demand:
    """An element is live if it is in both masks. None stands for a mask that has everything.

    Attributes:
        rows: Which rows are live.
        pairs: For scores, which keys each query sees. It is kept apart from `rows`, so that nothing
            of its size is computed for the queries.
        cause: The last operation that made more rows live, if one did.
    """

    rows: Mask | None = None
    pairs: Mask | None = None
    cause: Op | None = None

    def __or__(self, other: Demand) -> Demand:
        has_same_pairs = self.pairs and other.pairs and self.pairs.contains(other.pairs)
        wider = min(self, other, key=lambda demand: len(demand.rows.dims) if demand.rows else 0)
        pairs = self.pairs if has_same_pairs else None
        return Demand(either(self.rows, other.rows), pairs, wider.cause)

    def merged(self) -> Demand:
        """With one mask. A key is then live wherever some live query sees it."""
        if self.pairs is None:
            return self
        rows = self.rows & self.pairs if self.rows else self.pairs
        return Demand(rows.spread(), None, self.cause)

    def renamed(self, names: Mapping[Hashable, Hashable], op: Op) -> Demand:
        """On an array that `op` relates to this one, which has only the dimensions in `names`."""
        demand, own = self, set(self.rows.dims if self.rows else ())
        if self.pairs and not names.keys() >= set(self.pairs.dims):
            # The queries are live as they were, whichever keys they see.
            is_of_queries = names.keys() & set(self.pairs.dims) <= own <= names.keys()
            demand = Demand(self.rows, None, self.cause) if is_of_queries else self.merged()
        elif self.rows and not names.keys() >= own:
            demand = Demand(self.rows.spread(), self.pairs, op)
        rows = demand.rows.renamed(names) if demand.rows else None
        pairs = demand.pairs.renamed(names) if demand.pairs else None
        return Demand(rows if rows and rows.dims else None, pairs, demand.cause)


def union(first: Demand | None, second: Demand | None) -> Demand | None:
    """Here None stands for a value that is not needed at all."""
    return first | second if first and second else first or second
