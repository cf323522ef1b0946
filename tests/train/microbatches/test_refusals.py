"""A network that mixes its examples in the middle cannot run in microbatches."""

import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import assert_close, mesh
from tests.train.microbatches.problem import (
    BATCH,
    PARAMS,
    batch_norm,
    network,
)
from tests.train.oracle import KEY, step_of


def in_layers(p, b, key):
    def layer(x, _):
        x = x + network(p, x)[..., :3]
        return x / x.std(0), None  # This mixes the examples.

    return lax.scan(layer, b["x"], length=2)[0].max(), None


def across_examples(p, b, key):
    h = jnp.cumsum(b["x"] @ p["w"], 0)  # This mixes the examples.
    return (h @ p["v"]).var(), None


@pytest.mark.parametrize("loss", [batch_norm, in_layers, across_examples])
@pytest.mark.parametrize("options", [{}, {"mesh": mesh(2)}])
def test_mixing_in_the_middle_is_refused_with_its_line(loss, options):
    step = step_of(loss, microbatches=2, **options)
    state = step.init(PARAMS, key=KEY)
    with pytest.raises(jf.UnsupportedError, match="independent=True") as refusal:
        step(state, BATCH)
    path = pathlib.Path(loss.__code__.co_filename)
    line = int(re.search(rf"{path.name}:(\d+)", str(refusal.value))[1])
    with path.open() as source:
        assert source.readlines()[line - 1].endswith("# This mixes the examples.\n")
    assert_close(jax.device_get(state.params), PARAMS, 0)
