"""Warning of the entries of `keep` and `force` that match nothing."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from jaxform import Body, Op
from jaxform._analysis.matmuls import is_matmul
from jaxform._common.functions import warn
from jaxform._common.globs import listing

from ..policy import unmarked
from .decisions import Decisions


def warn_of_unused_patterns(
    decisions: Decisions, paths: Sequence[str], names: Container[object]
) -> None:
    """`paths` names the function's arguments, and `names` has the matmul ids that were found."""
    policy = decisions.policy
    # Bit `i` stands for `policy.patterns[i]`, in which those of `keep` come first.
    unused = 0
    for i, pattern in enumerate(policy.patterns):
        is_found_id = i < len(policy.keep) and isinstance(pattern, str) and pattern in names
        if not is_found_id:
            unused |= 1 << i
    if not unused:
        return

    scopes: dict[str, None] = {}  # A set that keeps its order.
    for op, matched in matched_matmuls(decisions):
        unused &= ~matched
        if not unused:
            return
        scopes[unmarked(op.scope)] = None

    for i, pattern in enumerate(policy.patterns):
        if unused & (1 << i):
            option = "keep" if i < len(policy.keep) else "force"
            warn(
                f"autocast's {option} pattern {pattern!r} matches no matmul or convolution.\n"
                f"Their scopes: {listing([scope for scope in scopes if scope])}\n"
                f"The paths of the arguments: {listing(_matrices_first(paths, decisions.body))}"
            )


def _matrices_first(paths: Sequence[str], body: Body) -> list[str]:
    """The paths, starting with those that could be a matmul's weights."""
    matrices, others = [], []
    for path, var in zip(paths, body.inputs, strict=True):
        if len(getattr(var.aval, "shape", ())) >= 2:
            matrices.append(path)
        else:
            others.append(path)
    return matrices + others


def matched_matmuls(decisions: Decisions) -> Iterator[tuple[Op, int]]:
    """Each matmul here or further in, with the patterns that match it."""
    for op, inner_summary in zip(decisions.body.ops, decisions.summaries, strict=False):
        if is_matmul(op):
            yield op, decisions.matches(op)
        elif inner_summary.matmuls:
            for inner in decisions.inside(op):
                yield from matched_matmuls(inner)
