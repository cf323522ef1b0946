"""Walking and rewriting terms. A term may be read many times, so each is visited only once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax.numpy as jnp

from .model import Term


def in_order(results: Iterable[Term], stop: Callable[[Term], bool] | None = None) -> list[Term]:
    """The terms that some results need, each after its inputs.

    A term for which `stop` holds is listed, but its inputs are not followed.
    """
    done: dict[Term, None] = {}
    pending = [(x, False) for x in reversed(list(results))]
    while pending:
        x, has_inputs_listed = pending.pop()
        if x in done:
            continue
        if has_inputs_listed or (stop is not None and stop(x)):
            done[x] = None
        else:
            pending.append((x, True))
            pending.extend((y, False) for y in reversed(x.inputs))
    return list(done)


def rewrite(results: Sequence[Term], fn: Callable[[Term, Term], Term]) -> list[Term]:
    """Replace each term by `fn(term, the term with its inputs replaced)`."""
    new: dict[Term, Term] = {}
    for x in in_order(results):
        inputs = tuple(new[y] for y in x.inputs)
        new[x] = fn(x, x if inputs == x.inputs else x.but(inputs=inputs))
    return [new[x] for x in results]


def substitute(results: Sequence[Term], replacements: Mapping[Term, Term]) -> list[Term]:
    return rewrite(results, lambda old, new: replacements.get(old, new))


def dependents(results: Sequence[Term], sources: Iterable[Term], *, smooth: bool) -> set[Term]:
    """The terms that depend on some sources. With `smooth`, only those that get a derivative."""
    reached = set(sources)
    for x in in_order(results):
        has_derivative = jnp.issubdtype(x.dtype, jnp.inexact) and x.name != "stop_gradient"
        if (has_derivative or not smooth) and not reached.isdisjoint(x.inputs):
            reached.add(x)
    return reached
