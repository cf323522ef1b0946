"""A step under a memory budget."""

import jax
import optax
import pytest

import jaxform as jf
from jaxform.train import TrainStep, memory
from tests.amp.test_budget import stored, unrolled
from tests.helpers import assert_close, normal

MESH = jax.sharding.Mesh(jax.devices(), ("data",))
LOSS, (PARAMS, _) = unrolled(4)
BATCH = normal(0, 2048, 16)


def lowered(**options):
    step = TrainStep(LOSS, optax.sgd(1e-3), **options)
    return step, step.lower(step.init(PARAMS), BATCH)


def matmuls(program):
    return program.as_text().count("dot_general")


@pytest.mark.parametrize(
    "options",
    [{"mesh": MESH}, {"mesh": MESH, "sharding": "fsdp"}, {"microbatches": 2}],
    ids=["mesh", "fsdp", "microbatches"],
)
def test_a_budget_changes_no_update(options):
    budget = stored(jf.autocast(LOSS), (PARAMS, BATCH)) // 4
    (plain, before), (step, after) = lowered(**options), lowered(**options, memory=budget)
    assert matmuls(after) > matmuls(before)
    assert_close(*(each(each.init(PARAMS), BATCH)[0].params for each in (step, plain)), 1e-6)


def test_the_least_budget_is_for_all_the_devices():
    with pytest.raises(ValueError, match="The least that can") as caught:
        lowered(mesh=MESH, memory=1)
    lowered(mesh=MESH, memory=caught.value.least)
    with pytest.raises(ValueError, match="The least that can"):
        lowered(mesh=MESH, memory=caught.value.least - 1)


def total(program):
    plan = program.compile().memory_analysis()
    arrays = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return arrays + plan.temp_size_in_bytes


def test_auto_fits_the_device(monkeypatch):
    _, before = lowered()
    monkeypatch.setattr(memory, "_limit", lambda device: 2 * total(before))
    assert matmuls(lowered(memory="auto")[1]) == matmuls(before)
    monkeypatch.setattr(memory, "_limit", lambda device: 1000)
    with pytest.raises(ValueError, match="the state and the batch alone"):
        lowered(memory="auto")


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Its CPU compiler undoes checkpoints.")
def test_auto_lowers_the_budget_until_the_step_fits(monkeypatch):
    plain, before = lowered()
    monkeypatch.setattr(memory, "_limit", lambda device: total(before))
    step, after = lowered(memory="auto")
    assert total(after) <= 0.9 * total(before)
    got, want = jax.jit(step)(step.init(PARAMS), BATCH), plain(plain.init(PARAMS), BATCH)
    assert_close(got[0].params, want[0].params, 1e-6)


def test_auto_with_no_known_limit():
    with pytest.raises(ValueError, match="reports none"):
        TrainStep(LOSS, optax.sgd(1e-3), memory="auto")
