"""Each kind of causal layer gives the whole call's results, from a cache of the least size."""

import jax
import jax.numpy as jnp
import pytest

import jaxform as jf
from jaxform import debug
from tests.incremental import stacks
from tests.incremental.stacks import BATCH, IN_AXES, LENGTH, MIXERS, WIDTH, attention, network


def together(mixers):
    """One program for several mixers compiles sooner than one for each."""
    return network(lambda x, c: jnp.concatenate([mixer(x, c) for mixer in mixers], -1))


def test_masks():
    stacks.assert_same(together([attention(mask) for mask in stacks.MASKS]))


@pytest.mark.parametrize("mask", ["tri", "documents_window"])
def test_weights(mask):
    stacks.assert_same(together([attention(mask, weights) for weights in stacks.WEIGHTS]))


def test_groupings():
    stacks.assert_same(together([attention(grouping=name) for name in stacks.GROUPINGS]))


def test_other_mixers():
    stacks.assert_same(together(MIXERS.values()))


def test_a_cumulative_sum_in_half_keeps_growing():
    decoder, ones = jf.incremental(jnp.cumsum), jnp.ones((512, 1), jnp.bfloat16)
    _, sums = jax.lax.scan(lambda *args: decoder(*args)[::-1], decoder.init(ones[:, 0]), ones)
    assert sums[-1] == 512


def test_a_sink_after_a_shift():
    stacks.assert_same(network(MIXERS["start_token"], attention(weights="sink_first")))


@pytest.mark.parametrize("seed", range(4))
def test_random_stacks(seed):
    stacks.check(seed)


@pytest.mark.parametrize(
    ("mixer", "rows"),
    [
        (attention(), 2 * LENGTH),
        (attention(grouping="repeated"), LENGTH),
        (attention(grouping="tiled"), LENGTH),
        (attention(grouping="shared"), LENGTH / 2),
        (attention("window", "sink"), 2 * 4),
        (attention("numpy_window", "added"), 2 * 7),
        (lambda x, c: attention()(attention("window")(x, c), c), 2 * 4 + 2 * LENGTH),
        (MIXERS["library"], 6 / 2),
        (MIXERS["cross_attention"], 2 * 5),
        (MIXERS["dilated"], 6),
        (MIXERS["taps"], 3),
        (MIXERS["cumsum"], 1),
    ],
)
def test_the_cache_holds_what_one_written_by_hand_would(mixer, rows):
    cache = jax.eval_shape(jf.incremental(network(mixer), IN_AXES, 1).init, *stacks.arguments())
    assert sum(x.size for x in cache.arrays) == rows * BATCH * WIDTH


def one_step(fn, length):
    w, x, documents, source = stacks.arguments()
    longer = lambda x, n: jax.ShapeDtypeStruct((BATCH, n, *x.shape[2:]), x.dtype)
    decoder = jf.incremental(fn, IN_AXES, 1)
    cache = jax.eval_shape(decoder.init, w, longer(x, length), longer(documents, length), source)
    return decoder, cache, w, longer(x, 1), longer(documents, 1), source


def test_an_encoder_runs_only_in_init():
    flops = debug.cost(*one_step(network(MIXERS["cross_attention"]), LENGTH)).matmul_flops
    assert flops == 2 * 2 * BATCH * 5 * WIDTH


@pytest.mark.parametrize("mask", ["sliced", "documents_window"])
def test_no_mask_or_table_is_made_whole_at_any_length(mask):
    length = 2**20
    ops = jf.walk(*one_step(network(attention(mask, "alibi")), length))
    largest = max(type_.size for op in ops for type_ in op.out_types)
    assert largest <= BATCH * WIDTH * (length if mask == "sliced" else 5)
