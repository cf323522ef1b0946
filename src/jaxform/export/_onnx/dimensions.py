"""Finding the input size from which each symbolic dimension can be worked out."""

from __future__ import annotations

import ast
from collections.abc import Iterable


def parsed(size: str) -> ast.expr:
    return ast.parse(size.replace("^", "**"), mode="eval").body


def sources(sizes: Iterable[str]) -> dict[str, str]:
    """For each variable, a size that is linear in it and has only earlier variables besides."""
    solved: dict[str, str] = {}
    pending = sorted(sizes, key=len)
    while True:
        unknowns = {size: _variables(parsed(size)) - solved.keys() for size in pending}
        ready = (
            (name, size)
            for size, names in unknowns.items()
            for name in names
            if len(names) == 1 and _degree(parsed(size), name) == 1
        )
        if (pair := next(ready, None)) is None:
            return solved
        solved[pair[0]] = pair[1]


def _variables(e: ast.expr) -> set[str]:
    functions = [x.func for x in ast.walk(e) if isinstance(x, ast.Call)]
    return {x.id for x in ast.walk(e) if isinstance(x, ast.Name) and x not in functions}


def _degree(e: ast.expr, name: str) -> int:
    """That of a polynomial in one variable. Anything else that has the variable counts as 2."""
    if isinstance(e, ast.Name):
        return int(e.id == name)
    if isinstance(e, ast.UnaryOp):
        return _degree(e.operand, name)
    if isinstance(e, ast.BinOp) and not isinstance(e.op, ast.Pow):
        degrees = _degree(e.left, name), _degree(e.right, name)
        return sum(degrees) if isinstance(e.op, ast.Mult) else max(degrees)
    return 2 * (name in _variables(e))
