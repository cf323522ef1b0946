"""Which rows `live_rows` finds, against counts that are made by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxform as jf
from tests.fuse.programs import with_backward
from tests.helpers import here, normal

LENGTH = 64
W, X = normal(0, 8, 8) / 3, normal(1, 2, LENGTH, 8)
POSITIONS = np.arange(LENGTH)
# Each example has labels at 8 positions, the last of which is its 16th.
IS_LABEL = np.tile((POSITIONS >= 8) & (POSITIONS < 16), (2, 1))


def computed(fn, *args):
    return [size.computed for size in jf.live_rows(fn, *args).sizes]


def attention_model(sees, fill=-1e9):
    def loss(w, x, is_label):
        hidden = x @ w
        scores = jnp.where(sees, hidden @ hidden.mT, fill)
        logits = jax.nn.softmax(scores) @ hidden @ w
        return logits.sum(where=is_label[..., None])

    return loss


@pytest.mark.parametrize(
    "read",
    [
        lambda y, m: (y * m).sum(),
        lambda y, m: (y * m.astype(jnp.int32)).sum(),
        lambda y, m: jnp.where(m, y, 7).sum(),
        lambda y, m: jnp.where(~m, 0, y),
        lambda y, m: y.mean(where=m),
        lambda y, m: y[:, 3:11],
    ],
)
def test_each_way_of_reading_some_rows(read):
    fn = lambda w, x, m: read(jnp.tanh(x @ w).sum(-1), m)
    assert computed(fn, W, X, IS_LABEL) == [16]


def test_a_weight_may_be_one_of_a_stack():
    fn = lambda ws, x, m: sum(x @ w for w in (*ws, ws[0])).sum(where=m[..., None])
    assert computed(fn, jnp.stack([W, W]), X, IS_LABEL) == [16]


def test_a_causal_mask_keeps_the_rows_up_to_the_last_label():
    assert computed(attention_model(np.tri(LENGTH, dtype=bool)), W, X, IS_LABEL) == [32, 16]


def test_a_window_keeps_only_the_rows_that_a_label_sees():
    distance = POSITIONS[:, None] - POSITIONS
    assert computed(attention_model((distance >= 0) & (distance < 5)), W, X, IS_LABEL) == [24, 16]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(attention_model(np.tri(LENGTH, dtype=bool), -5.0), id="a small fill"),
        pytest.param(attention_model(np.tri(LENGTH, k=-9, dtype=bool)), id="a query sees no key"),
    ],
)
def test_keys_that_only_look_hidden_are_computed(model):
    assert computed(model, W, X, IS_LABEL) == [2 * LENGTH, 16]


def test_a_backward_rule_that_is_not_linear_keeps_its_rows():
    penalised = with_backward(lambda y, g: g + y)
    fn = lambda w, x, m: penalised(x @ w).sum(where=m[..., None])
    assert computed(fn, W, X, IS_LABEL) == [2 * LENGTH]


def test_the_report_names_the_line_that_keeps_the_rows_alive():
    line = here() + 4

    def fn(w, x, m):
        hidden = x @ w
        hidden = hidden - hidden.mean((0, 1))
        return hidden.sum(where=m[..., None])

    assert f"reduce_sum at test_counting.py:{line}" in str(jf.live_rows(fn, W, X, IS_LABEL))


def test_only_the_masks_need_values():
    fn = attention_model(np.tri(LENGTH, dtype=bool))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (W, X)]
    assert computed(fn, *types, IS_LABEL) == [32, 16]


def test_similar_batches_give_equal_rows_from_one_trace():
    traces = []

    def fn(w, x, m):
        traces.append(None)
        return (x @ w).sum(where=m[..., None])

    rows = [jf.live_rows(fn, W, X, np.tile(n > POSITIONS, (2, 1))) for n in (13, 16, 17)]
    assert len({*rows}) == 2 and rows[0] == rows[1]
    assert len(traces) == 1


def test_traced_arguments_are_refused():
    fn = lambda w, x, m: (x @ w).sum(where=m[..., None])
    with pytest.raises(TypeError, match="Call it outside jit"):
        jax.jit(lambda m: jf.live_rows(fn, W, X, m))(IS_LABEL)
