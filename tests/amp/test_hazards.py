import jax
import jax.numpy as jnp
import pytest

import jaxform as jf
from tests.amp.hazards import HAZARDS
from tests.helpers import assert_close, lowered_matmuls, normal


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    case = HAZARDS[name]()

    def run(fn):
        def both(x, *rest):
            out, backward = jax.vjp(lambda x: fn(x, *rest), x)
            return (out, backward(normal(0, *out.shape))) if case.check_grad else (out,)

        return jax.jit(both)(*case.args)

    expected = run(case.fn)
    for label, dtype in (("bf16", jnp.bfloat16), ("f16", jnp.float16)):
        cast = jf.autocast(case.fn, dtype)
        assert label in lowered_matmuls(cast, *case.args)
        for got, want in zip(run(cast), expected, strict=True):
            assert_close(got, want, case.tolerance)
