"""The trial at first use blames a kernel for its own faults, and for nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxform.amp.attention import checking
from jaxform.amp.attention.kernel import Kernel, Takes


def trial(kind, takes=Takes.LENGTHS):
    fields = np.dtype(jnp.bfloat16), 8, 8, False, 0.37, None, True, None, takes
    return checking.fault(kind(*fields), "cpu")


def test_a_transfer_guard_is_no_fault():
    class Fresh(Kernel):
        pass

    jax.config.update("jax_transfer_guard", "disallow")
    try:
        assert trial(Fresh) is None
    finally:
        jax.config.update("jax_transfer_guard", "allow")


def test_a_full_device_raises_and_is_not_remembered():
    errors = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")]

    class Once(Kernel):
        def forward(self, x):
            if errors:
                raise errors.pop()
            return super().forward(x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="Free some memory"):
        trial(Once)
    assert trial(Once) is None


@pytest.mark.parametrize("by", [-1, 1])
def test_a_length_that_is_off_by_one_is_noticed(by):
    class OffByOne(Kernel):
        def _masked(self, x, scores):
            return super()._masked(x._replace(lengths=x.lengths + jnp.int32([[0, by]])), scores)

    with pytest.warns(RuntimeWarning, match="was off by"):
        assert trial(OffByOne)


def test_a_causal_mask_from_the_wrong_corner_is_noticed():
    class BottomRight(Kernel):
        def _masked(self, x, scores):
            rows, columns = scores.shape[-2:]
            return jnp.where(jnp.tri(rows, columns, columns - rows, bool), scores, -1e30)

    with pytest.warns(RuntimeWarning, match="was off by"):
        assert trial(BottomRight, Takes.NOTHING)
