"""The code that takes a mixture's place, and the size of its first round."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxform._common.meshes import device_count
from jaxform.graph import Node, Replacement

from ..loops import mixtures
from ..regions.choices import CannotTile
from ..regions.replacing import on_auto_axes
from ..terms import build
from ..terms.named_axes import size
from ..terms.plans import RoutedPlan, Runner
from .plans import Merged
from .spellings import SpelledMixture

# With fewer tokens than this for each expert, many have none, and their weights are best not read.
_FEWEST_IN_A_ROUND = 2
# The first round has room for this many times an expert's mean load, and for its random spread.
_SLACK = 1.125
_MULTIPLE = 8
# With a first round of more than this share of the tokens, the gathers cost more than they save.
_MOST_CHOSEN = 0.75


def replacement(
    mixture: SpelledMixture, at: Node, runner: Callable[[RoutedPlan], Runner]
) -> Replacement | None:
    """None if the sum holds no expert's matmul. It raises `CannotTile` if routing would not pay."""
    choice, tokens = mixture.choice, size(mixture.region.tokens)
    mean = (choice.share or 0) * tokens
    has_few_tokens = choice.share is not None and mean < _FEWEST_IN_A_ROUND
    merged = Merged(mixture, prepares_inside=has_few_tokens)
    if not merged.matmuls:
        return None
    if mixture.is_dense and not has_few_tokens and _capacity(mean) > _MOST_CHOSEN * tokens:
        raise CannotTile(
            f"each is chosen by about {mean:.0f} of {tokens} tokens, so little is saved"
        )

    def replace(*arrays: Array) -> Array:
        chosen = choice.chosen(*arrays[: len(choice.sources)])
        operands = merged.arrays(arrays[len(choice.sources) :])
        devices = device_count(arrays)
        runs = devices if tokens % devices == 0 else 1
        capacity = 0 if has_few_tokens else min(_capacity(mean / runs), tokens // runs)
        plan = _plan(merged, capacity, runs, devices)
        # Only its dtype is read. Autocast rounds it, to say in what precision the matmuls run.
        precision = jnp.zeros((), plan.operands[0].dtype)
        pairs = chosen.reshape([axis.size for axis in plan.chosen.axes])
        (total,) = runner(plan)(precision, *operands, pairs)
        if choice.fill is not None:
            total = jnp.where(mixtures.by_token(plan, chosen.any(0)), total, choice.fill)
        return merged.result(total).astype(mixture.value.type.dtype)

    operands = [*choice.sources, *merged.values]
    run = on_auto_axes(lambda *arrays: [replace(*arrays)], [mixture.value])
    return Replacement([mixture.value], operands, run, at)


def _capacity(mean: float) -> int:
    """How many tokens each expert takes in the first round."""
    return _MULTIPLE * math.ceil((_SLACK * mean + math.sqrt(mean)) / _MULTIPLE)


def _plan(merged: Merged, capacity: int, runs: int, devices: int) -> RoutedPlan:
    """Its first operand gives the precision, and its last the pairs."""
    count, token = len(merged.operands), merged.token
    precision = build.operand(count, (), merged.matmuls[0].inputs[0].dtype)
    chosen = build.operand(count + 1, (*merged.expert, token), jnp.bool)
    plan = RoutedPlan(
        (merged.summand,),
        (),
        token,
        merged.expert,
        token.size,
        chosen,
        capacity=capacity,
        runs=runs,
        may_be_split=devices > 1,
    )
    return plan.with_operands([precision, *merged.operands, chosen])
