"""A mesh changes how a step is computed, and never what it gives."""

import jax
import pytest
from jax import lax

from tests.helpers import assert_close, mesh
from tests.train.microbatches.problem import (
    BATCH,
    PARAMS,
    batch_norm,
    batch_of,
    contrastive,
    masked,
    of_logits,
    of_tokens,
    with_dropout,
    with_metrics,
)
from tests.train.oracle import KEY, check, step_of


@pytest.mark.parametrize("loss", [with_metrics, with_dropout, contrastive, batch_norm])
@pytest.mark.parametrize("size", [3, 16])
def test_a_mesh_alone(loss, size):
    check(loss, PARAMS, batch_of(size), mesh=mesh())


@pytest.mark.parametrize("loss", [with_metrics, with_dropout, contrastive])
def test_ragged_microbatches_with_split_weights(loss):
    check(loss, PARAMS, batch_of(13), mesh=mesh(2), sharding="fsdp", microbatches=2)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loss_with_a_named_sharding(microbatches):
    rows = jax.sharding.NamedSharding(mesh(2), jax.P("i"))
    loss = of_logits(lambda z, b: lax.with_sharding_constraint(z, rows).var())
    check(loss, PARAMS, BATCH, mesh=mesh(2), microbatches=microbatches)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"sharding": "fsdp"}])
def test_a_loss_that_names_the_meshs_axis(options):
    def mean(each, mask):
        assert lax.axis_size("i") == 1
        everyones = lax.all_gather(each * mask, "i", tiled=True)
        return (everyones.sum() + lax.axis_index("i")) / lax.psum(mask.sum(), "i")

    step = step_of(of_tokens(mean), mesh=mesh(2), **options)
    _, metrics = step(step.init(PARAMS, key=KEY), BATCH)
    assert_close(metrics.loss, of_tokens(masked)(PARAMS, BATCH, None)[0])
