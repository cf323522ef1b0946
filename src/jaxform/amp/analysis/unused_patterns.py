"""Warning of the entries of `keep` and `force` that match nothing."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from jaxform import Op
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import warn
from jaxform._common.globs import listing

from ..policy import unmarked
from .decisions import Decisions


def warn_of_unused_patterns(
    decisions: Decisions, paths: Sequence[str], names: Container[object]
) -> None:
    """`paths` names the function's arguments, and `names` has the matmul ids that were found."""
    policy, body = decisions.policy, decisions.body
    unused = sum(
        1 << i
        for i, p in enumerate(policy.patterns)
        if i >= len(policy.keep) or not (isinstance(p, str) and p in names)
    )
    scopes: dict[str, None] = {}
    for op, matched in matched_matmuls(decisions) if unused else ():
        unused &= ~matched
        if not unused:
            return
        scopes[unmarked(op.scope)] = None
    pairs = zip(paths, body.inputs, strict=True)
    listed = sorted(pairs, key=lambda pair: len(getattr(pair[1].aval, "shape", ())) < 2)
    for i, pattern in enumerate(policy.patterns):
        if unused >> i & 1:
            warn(
                f"autocast's {'keep' if i < len(policy.keep) else 'force'} pattern "
                f"{pattern!r} matches no matmul or convolution.\n"
                f"Their scopes: {listing([*filter(None, scopes)])}\n"
                f"The paths of the arguments: {listing([path for path, _ in listed])}"
            )


def matched_matmuls(decisions: Decisions) -> Iterator[tuple[Op, int]]:
    """Each matmul here or further in, with the patterns that match it."""
    for op, inner_summary in zip(decisions.body.ops, decisions.summaries, strict=False):
        if is_matmul(op):
            yield op, decisions.matches(op)
        elif inner_summary.matmuls:
            for inner in decisions.inside(op):
                yield from matched_matmuls(inner)
