"""Once it is fused, attention does no work for the queries that `unpad` has found dead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxform as jf
from jaxform.amp.attention.kernel import Kernel, Takes
from tests.amp.attention import masks, spellings
from tests.amp.attention.checks import assert_right, use
from tests.amp.attention.spellings import B, H, N, T, attend, causal, qkv, valid
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("small_blocks")
W = normal(9, N * H, 4) / 4
AT_THE_END, AT_THE_START = valid(30, 9)[:, 0, 0], valid(30, 9, left=True)[:, 0, 0]


def with_a_head(attention, args, is_read):
    """The plain function that reads some of attention's rows, and the same unpadded."""

    def fn(*args):
        rows = attention(*args).reshape(B, T, -1)
        return jnp.where(is_read[..., None], rows @ W, 0)

    return fn, jf.unpad(fn, jf.live_rows(fn, *args))


def gradients(fn, args):
    return jax.jit(jax.value_and_grad(lambda qkv: jnp.sin(fn(*qkv, *args[3:])).sum()))(args[:3])


def test_each_example_skips_the_cells_of_its_own_dead_queries(visits):
    args = qkv()
    fn, unpadded = with_a_head(attend(causal), args, AT_THE_END)
    got = jax.block_until_ready(gradients(jf.fuse(unpadded), args))
    # In blocks of 11, the examples need triangles of 3 by 3 and 1 by 1 cells, in both passes.
    assert len(visits) == 2 * (6 + 1)
    assert_close(got, gradients(fn, args))


def test_a_row_whose_largest_score_is_read_is_not_skipped():
    def fn(q, k, v):
        scores = causal(spellings.scores_of(q, k))
        rows = spellings.mix(jax.nn.softmax(scores), v).reshape(B, T, -1)
        return jnp.where(AT_THE_END[..., None], rows @ W, 0) + scores.max(-1).mean()

    args = qkv()
    unpadded = jf.unpad(fn, jf.live_rows(fn, *args))
    assert_close(gradients(jf.fuse(unpadded), args), gradients(fn, args))


def keys_hidden(flags):
    return attend(lambda s, m: jnp.where(m, causal(s), -1e9)), (*qkv(), flags)


KERNEL_CASES = {
    "causal": lambda: (attend(causal), qkv(), AT_THE_END, (30, 30)),
    "unmasked": lambda: (attend(), qkv(), AT_THE_END, (30, T)),
    "padded_at_the_end": lambda: (*keys_hidden(valid(40, 9)), AT_THE_END, (30, 30)),
    "padded_at_the_start": lambda: (*keys_hidden(valid(30, 9, left=True)), AT_THE_START, (30, 30)),
}


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_a_kernel_is_given_the_lengths_of_the_live_rows(name, monkeypatch):
    attention, args, is_read, longest = KERNEL_CASES[name]()

    class Strict(Kernel):
        """It gives NaN beyond the lengths, and everywhere if those are not the expected ones."""

        def forward(self, x):
            out, lse = super().forward(x)
            if self.takes is not Takes.LENGTHS:
                return out * jnp.nan, lse
            is_within = jnp.arange(out.shape[1]) < x.lengths[:, :1]
            is_right = is_within & (x.lengths[0] == np.array(longest)).all()
            return jnp.where(is_right[..., None, None, None], out, jnp.nan), lse

    use(monkeypatch, Strict)
    fn, unpadded = with_a_head(attention, args, is_read)
    assert_close(gradients(jf.autocast(unpadded, jnp.float16), args), gradients(fn, args), 5e-3)


@pytest.mark.parametrize("name", ["sink_and_bias", "packed_window_padded"])
@pytest.mark.parametrize("has_kernel", [False, True], ids=["tiles", "kernel"])
def test_dead_queries_beside_other_masks(name, has_kernel, monkeypatch):
    if has_kernel:
        use(monkeypatch, Kernel)
    attention, args = masks.CASES[name][0]()
    _, unpadded = with_a_head(attention, args, np.roll(AT_THE_END, 11, 1))
    assert_right(unpadded, args)
