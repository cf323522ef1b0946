import runpy

import jax
import jax.numpy as jnp
import pytest

import chunks
import count_calls
import intervals
import jaxform as jf
import lora
import random_handler
from tests.helpers import assert_close, normal


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("swap", "staged: 5.0\neager: 5.0\nuntouched: 6.0"),
        ("count_calls", "sqrt(2) = 1.414 after 3 divisions"),
        ("random_handler", "["),
        ("lora", "shape (2, 64)"),
        ("intervals", "Interval(low="),
        ("chunks", "same result: True"),
        ("experts", "step 300: loss 0.2"),
    ],
)
def test_it_runs(name, text, capsys):
    runpy.run_path(f"examples/{name}.py", run_name="__main__")
    assert text in capsys.readouterr().out


def test_counts_differ_between_lanes():
    count = lambda a: count_calls.CountDivisions().with_state(count_calls.square_root)(0, a)[1]
    assert jax.vmap(count)(jnp.array([1.0, 2.0])).tolist() == [0, 3]


def test_the_handler_splits_the_key_for_each_draw():
    key, steps = jax.random.key(1), []
    path, final = random_handler.Seeded().with_state(random_handler.random_walk)(key, 0.0)
    for _ in range(4):
        key, draw = jax.random.split(key)
        steps.append(jax.random.normal(draw))
    assert_close(path, jnp.cumsum(jnp.stack(steps)))
    assert final == key


def test_lora_matches_the_dense_weight_and_never_forms_it():
    box, x = lora.LoRA(normal(0, 8, 8) / 3, normal(1, 8, 2), normal(2, 2, 8) / 9), normal(3, 5, 8)
    dense = jax.value_and_grad(lambda box: lora.model(box.materialize(), x))(box)
    assert_close(jax.value_and_grad(lora.LowRank()(lora.model))(box, x), dense)
    ops = jf.walk(
        lambda *leaves: lora.LowRank()(lora.model)(lora.LoRA(*leaves), x), *vars(box).values()
    )
    assert (8, 8) not in [t.shape for op in ops for t in op.out_types]


def test_intervals_are_tight_for_a_monotonic_loop():
    low, high = jnp.float32(1.01), jnp.float32(1.05)
    bounds = intervals.Bounds()(intervals.savings)(intervals.Interval(low, high))
    assert_close(intervals.ends(bounds), (intervals.savings(low), intervals.savings(high)))


def test_chunks_give_the_whole_calls_gradient_and_refuse_a_leak():
    w, x = normal(0, 8, 8), normal(1, 10, 8)
    gradient = lambda fn: jax.jit(jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1)))(w, x)
    assert_close(gradient(chunks.in_chunks(chunks.model, 4)), gradient(chunks.model))
    with pytest.raises(ValueError, match="reduce_sum"):
        chunks.in_chunks(lambda w, x: (x - x.mean(0)) @ w, 4)(w, x)
