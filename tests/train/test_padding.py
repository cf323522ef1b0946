"""`TrainStep` counts each batch's live rows, and skips the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from jaxform.train import TrainStep
from jaxform.train.padding import sizing
from jaxform.train.padding.layers import Layers
from tests.helpers import assert_close, mesh, normal

LENGTH, WIDTH, WORDS = 32, 16, 24
PARAMS = {
    "embed": normal(0, WORDS, WIDTH),
    "layer": normal(1, WIDTH, WIDTH) / 4,
    "head": normal(2, WIDTH, WORDS) / 4,
}
xent = optax.softmax_cross_entropy_with_integer_labels


def batch_of(*lengths):
    positions, lengths = np.arange(LENGTH), np.array(lengths)[:, None]
    tokens = np.random.default_rng(lengths.sum()).integers(0, WORDS, (len(lengths), LENGTH))
    is_label = (positions < lengths) & (positions >= lengths // 3)
    return {"tokens": np.int32(tokens), "weight": np.float32(is_label)}


BATCH = batch_of(3, 9, 5, 2, 14, 12, 1, 6)


def loss(params, batch, key=None):
    x = jnp.tanh(params["embed"][batch["tokens"]] @ params["layer"])
    if key is not None:
        x = jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0)
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), x @ x.mT, -jnp.inf)
    logits = (jax.nn.softmax(scores) @ x) @ params["head"]
    weight = batch["weight"]
    is_right = (logits.argmax(-1) == batch["tokens"]) & (weight > 0)
    return (xent(logits, batch["tokens"]) * weight).sum() / weight.sum(), is_right.sum()


def make(fn=loss, **options):
    return TrainStep(fn, optax.sgd(1.0), **{"dtype": jnp.float32, "has_aux": True} | options)


def head_rows(lowered):
    """The most rows that any array of logits has."""
    types = {word.split(">")[0] for word in lowered.as_text().split("tensor<")[1:]}
    shapes = [x.split("x")[:-1] for x in types if x.endswith(f"x{WORDS}xf32")]
    return max(np.prod([*map(int, shape[:-1])]) for shape in shapes)


OPTIONS = {
    "alone": lambda: {},
    "microbatches": lambda: {"microbatches": 2},
    "independent": lambda: {"microbatches": 2, "independent": True},
    "each_device": lambda: {"mesh": mesh(2), "microbatches": 2},
    "fsdp": lambda: {"mesh": mesh(2, AxisType.Explicit), "sharding": "fsdp"},
    "fsdp_independent": lambda: {"mesh": mesh(2), "sharding": "fsdp", "independent": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_step_is_the_padded_one_on_fewer_rows(name):
    outcomes, rows = [], []
    for unpad in (True, False):
        step = make(unpad=unpad, **OPTIONS[name]())
        state = step.init(PARAMS, key=jax.random.key(0))
        rows.append(head_rows(step.lower(state, BATCH)))
        state, metrics = step(state, BATCH)
        outcomes.append((state.params, metrics.loss, metrics.aux))
    assert_close(*outcomes)
    assert rows[0] <= rows[1] / 2


def test_evaluate_skips_padding_too():
    """The embedding of a dead token is NaN, which plain JAX would give as the loss."""
    tokens = np.where(np.arange(LENGTH) < 14, BATCH["tokens"] % 9, 9)
    batch, step = BATCH | {"tokens": tokens}, make(unpad=True)
    state = step.init(PARAMS | {"embed": PARAMS["embed"].at[9].set(jnp.nan)})
    assert_close(tuple(step.evaluate(state, batch)), loss(PARAMS, batch))


def test_no_activation_crosses_devices():
    step = make(unpad=True, mesh=mesh(2), sharding="given")
    text = step.lower(step.init(PARAMS), BATCH).compile().as_text()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in text


def test_a_batch_with_no_padding_runs_the_padded_program():
    full = BATCH | {"weight": np.ones_like(BATCH["weight"])}
    steps = make(unpad=True), make(unpad=False)
    first, second = (step.lower(step.init(PARAMS), full).as_text() for step in steps)
    assert first == second


def test_by_default_only_a_large_model_is_unpadded():
    step = make()
    assert head_rows(step.lower(step.init(PARAMS), BATCH)) == BATCH["tokens"].size
    shapes = {"embed": (WORDS, 2048), "layer": (2048, 2048), "head": (2048, WORDS)}
    large = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    dots = step.lower(step.init(large), BATCH).as_text()
    assert "tensor<64x2048xf32>, tensor<2048x2048xf32>" in dots


def test_under_jit_the_step_stays_padded():
    step = make(unpad=True)
    state, metrics = jax.jit(step)(step.init(PARAMS), BATCH)
    assert_close(metrics.loss, loss(PARAMS, BATCH)[0])
    assert_close(
        jax.jit(lambda state: step(state, BATCH))(state)[1].loss, step(state, BATCH)[1].loss
    )


def test_a_step_does_not_depend_on_the_batches_before_it():
    longer, unbroken = batch_of(*[12] * 8), make(unpad=True)
    state, _ = unbroken(unbroken.init(PARAMS), longer)
    resumed, _ = make(unpad=True)(jax.tree.map(jnp.copy, state), BATCH)
    state, metrics = unbroken(state, BATCH)
    assert not metrics.skipped
    jax.tree.map(np.testing.assert_array_equal, resumed.params, state.params)


def test_an_nnx_model_keeps_its_state_in_half_precision():
    def fn(model, batch):
        x = model(jax.nn.one_hot(batch["tokens"], WORDS))
        return (xent(x, batch["tokens"]) * batch["weight"]).sum() / batch["weight"].sum()

    def run(unpad):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(WORDS, 32, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.LoRALinear(32, WORDS, lora_rank=2, rngs=rngs))
        step = make(fn, unpad=unpad, has_aux=False, dtype=jnp.bfloat16)
        state, first = step(step.init(model), BATCH)
        return first.loss, first.grad_norm, step(state, BATCH)[1].loss

    assert_close(run(True), run(False), 1e-3)


def test_unpad_must_be_a_flag():
    with pytest.raises(TypeError, match="unpad"):
        make(unpad="yes")


@pytest.mark.parametrize("labelled", [1, 0.6])
@pytest.mark.parametrize("head_work", [10, 25, 45])
def test_log_normal_lengths_need_few_programs_and_waste_little(labelled, head_work):
    group = functools.partial(Layers, source="", length=4096, runs=1, has_mask=True, is_fixed=False)
    body, head = group(0, work=100 - head_work), group(1, work=head_work)
    rng, programs, computed, live = np.random.default_rng(0), set(), 0, 0
    for _ in range(200):
        tokens = int(rng.lognormal(np.log(160), 0.6, 8).clip(4, 512).sum())
        counts = {body: tokens, head: int(labelled * tokens)}
        sizes = sizing.sizes(counts, 100)
        programs.add(sizes)
        for layers, count in counts.items():
            rows = dict(sizes).get(layers, layers.length)
            assert rows >= count
            computed, live = computed + layers.work * rows, live + layers.work * count
    assert len(programs) <= 6
    assert computed <= 1.2 * live
