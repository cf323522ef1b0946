"""The real model, against float32 and the errors that torch.autocast 2.13 makes on these tokens."""

import jax
import jax.numpy as jnp
import pytest

import gpt2
import jaxform as jf
from tests.helpers import relative_error


@pytest.mark.download
def test_no_less_accurate_than_torch(distilgpt2):
    params, tokens = distilgpt2

    def run(wrap):
        def loss(params):
            logits = wrap(gpt2.forward)(params, tokens)
            return 1024 * gpt2.cross_entropy(logits, tokens), logits

        return jax.jit(jax.grad(loss, has_aux=True))(params)[::-1]

    expected = run(lambda f: f)
    for dtype, limits in ((jnp.bfloat16, (2.8e-3, 4.0e-2)), (jnp.float16, (3.3e-4, 4.2e-3))):
        for got, want, limit in zip(run(jf.autocast(dtype=dtype)), expected, limits, strict=True):
            assert relative_error(got, want) <= 1.05 * limit  # The limits have two digits.
