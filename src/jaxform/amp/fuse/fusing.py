"""The transform that replaces each attention and each cross-entropy by one operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxform import Body, Op, Transform
from jaxform._common.functions import is_jaxs, unchanged
from jaxform._common.tables import place
from jaxform.graph import Graph, Node, Replacement

from .. import contents
from ..kernels import fused
from ..policy import Policy
from . import attention, cross_entropy, sites
from .constants import Constants, Expression
from .following import Match, Miss, Objection

# A value with a name that starts so, and that nothing reads, tells `explain` of a near miss.
MISS = "not fused: "
ATTENTION, CROSS_ENTROPY = fused.ATTENTION.name, fused.CROSS_ENTROPY.name


def may_fuse(held: contents.Contents) -> bool:
    return held.undecided and held.exponential


class Fuse(Transform):
    """The fused operations have float32 operands, which the later passes narrow.

    Attributes:
        policy: What the user asked for.
        operands: What is known of each operand of the construct that holds the body.
    """

    traces_floats: ClassVar[bool] = False
    accepts_boxes: ClassVar[bool] = False

    policy: Policy
    operands: tuple[Expression | None, ...] = ()

    def evaluate(self, body: Body, *args: Array) -> Sequence[Array]:
        if not may_fuse(contents.of_body(body)):
            return body.run(*args, rules={op: unchanged for op in body.ops if _has_code(op)})
        graph = Graph(body, through=lambda op: op.kind == "call" or is_jaxs(op))
        constants = Constants(dict(zip(graph.inputs, self._inputs(body), strict=True)))
        matches: list[Match] = []
        misses: dict[Node, str] = {}
        taken: set[Node] = set()
        for site in sites.find(graph):
            if not taken.isdisjoint([site.total, *site.products[:1]]):
                continue
            found = _first_match(site, constants, self._objection)
            if isinstance(found, str):
                if not _in_one_call([site.products[0], site.total, site.mixer or site.total]):
                    misses.setdefault(site.products[0], found)
            elif taken.isdisjoint(found.nodes):
                taken.update(found.nodes)
                if not _is_left_to_its_call(found):
                    matches.append(found)
        if matches and not graph.can_run(_replacements(matches)):
            matches, candidates = [], matches
            for match in candidates:
                if graph.can_run(_replacements([*matches, match])):
                    matches.append(match)
                else:
                    misses[match.nodes[0]] = f"{match.kind}: an operand has to wait for a result"
        rules: dict[Node, Callable[..., Array | Sequence[Array]]] = {
            node: functools.partial(self._enter, [*node.inputs], constants)
            for node in (*graph.nodes, *graph.calls)
            if _has_code(node.op)
        }
        for product, text in misses.items():
            node = (*product.calls, product)[0]
            rules[node] = functools.partial(_noted, MISS + text, product.op, rules.get(node))
        return graph.run(*args, replace=_replacements(matches), rules=rules)

    def _objection(self, op: Op) -> str | None:
        if reason := self.policy.written_reason(op, is_half=contents.is_half(op)):
            return f"the product at {place(op.source)} stays in float32: {reason.value}"
        if not contents.is_undecided(op):
            return f"the product at {place(op.source)} is neither float32 nor half"
        return None

    def _inputs(self, body: Body) -> Iterator[Expression | None]:
        for index, (var, operand) in enumerate(zip(body.inputs, body.operands, strict=True)):
            is_fixed = self.operands and index not in body.carries
            known = self.operands[operand] if is_fixed and operand is not None else None
            yield known if known and known.shape == var.aval.shape else None

    def _enter(
        self, inputs: Sequence, constants: Constants, op: Op, *args: Array
    ) -> Array | Sequence[Array]:
        is_closed = op.kind in ("solver", "kernel")
        if is_closed or not any(may_fuse(contents.of_body(body)) for body in contents.code_of(op)):
            return unchanged(op, *args)
        return op.using(Fuse(self.policy, tuple(map(constants.portable, inputs))))(*args)


def _replacements(matches: Sequence[Match]) -> list[Replacement]:
    return [_on_auto_axes(each) for match in matches for each in match.replacements]


def _has_code(op: Op) -> bool:
    return bool(op.bodies) or op.has_lazy_rules


def _noted(
    text: str,
    product: Op,
    rule: Callable[..., Array | Sequence[Array]] | None,
    op: Op,
    *args: Array,
) -> Array | Sequence[Array]:
    with product.at_source():
        checkpoint_name(jnp.zeros((), jnp.float32), text)
    return rule(op, *args) if rule else op(*args)


def _first_match(site: sites.Site, constants: Constants, objection: Objection) -> Match | str:
    """The match, or else what it looked like and why the likeliest reading of it failed."""
    attempts: list[tuple[str, Callable[..., Match]]] = []
    for product in site.products:
        attempts.append((ATTENTION, functools.partial(attention.match, product)))
        summed = [site.total.inputs[0].type.shape[d] for d in site.total.op.params["axes"]]
        sides = sorted((1, 0), key=lambda i: not set(summed) & set(product.inputs[i].type.shape))
        attempts += [
            (CROSS_ENTROPY, functools.partial(cross_entropy.match, product, i)) for i in sides
        ]
    is_attention = site.mixer is not None or site.products[0].op.params["dimension_numbers"][1][0]
    likeliest, reasons = ATTENTION if is_attention else CROSS_ENTROPY, []
    for what, attempt in sorted(attempts, key=lambda pair: pair[0] != likeliest):
        try:
            return attempt(constants, objection)
        except Miss as miss:
            reasons.append(f"{what}: {miss}")
    return reasons[0]


def _in_one_call(nodes: Sequence[Node]) -> bool:
    outermost = {node.calls[0] if node.calls else None for node in nodes}
    return len(outermost) == 1 and None not in outermost


def _is_left_to_its_call(match: Match) -> bool:
    """A match inside one `jit` is found again there, and the function is then compiled once."""
    return _in_one_call(match.nodes) and set(match.nodes[0].calls[0].outputs).isdisjoint(
        match.skipped
    )


def _on_auto_axes(replacement: Replacement) -> Replacement:
    """On an Explicit mesh, leave the sharding of the new code to the compiler."""
    sharding = replacement.results[0].type.sharding
    if not sharding.mesh.explicit_axes:
        return replacement
    fn = jax.sharding.auto_axes(
        replacement.fn, axes=sharding.mesh.explicit_axes, out_sharding=sharding
    )
    return replacement._replace(fn=fn)
