"""Warning of the entries of `keep` and `force` that match nothing."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from jaxform import Op
from jaxform._common.functions import warn
from jaxform._common.globs import listing
from jaxform._common.products import is_product

from .decide.decisions import Decisions
from .policy import unmarked


def warn_of_idle_patterns(
    decided: Decisions, paths: Sequence[str], names: Container[object]
) -> None:
    """`names` has those of the products that `keep` names, as `tune` does."""
    policy, body = decided.policy, decided.body
    idle = sum(
        1 << i
        for i, p in enumerate(policy.patterns)
        if i >= len(policy.keep) or not (isinstance(p, str) and p in names)
    )
    scopes: dict[str, None] = {}
    for op, matched in _products(decided) if idle else ():
        idle &= ~matched
        if not idle:
            return
        scopes[unmarked(op.scope)] = None
    pairs = zip(paths, body.inputs, strict=True)
    listed = sorted(pairs, key=lambda pair: len(getattr(pair[1].aval, "shape", ())) < 2)
    for i, pattern in enumerate(policy.patterns):
        if idle >> i & 1:
            warn(
                f"autocast's {'keep' if i < len(policy.keep) else 'force'} pattern "
                f"{pattern!r} matches no matmul or convolution.\n"
                f"Their scopes: {listing([*filter(None, scopes)])}\n"
                f"The paths of the arguments: {listing([path for path, _ in listed])}"
            )


def _products(decided: Decisions) -> Iterator[tuple[Op, int]]:
    """Each product here or further in, with the patterns that match it."""
    for op, held in zip(decided.body.ops, decided.contents, strict=False):
        if is_product(op):
            yield op, decided.matches(op)
        elif held.products:
            for inner in decided.inside(op):
                yield from _products(inner)
