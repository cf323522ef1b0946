"""The script for a real GPU must try the kernels, and must be able to fail."""

import jax
import pytest

import confirm
import jaxform as jf

# This JAX cannot give cuDNN a function of the scores.
CAPPED = [name for name in confirm.HALF if "a cap" in name]
WITHOUT_CUDNN = "dropout", "cross-entropy", "a mixture of experts", *CAPPED


@pytest.mark.parametrize("name", confirm.HALF)
def test_each_case_reaches_its_kernel(name):
    fn, args = confirm.HALF[name]()
    assert [fusion.fused for fusion in jf.amp.explain(jf.autocast(fn), *args).fusions] == [True]
    traced = jax.jit(jax.grad(lambda *xs: jf.autocast(fn)(*xs).sum())).trace(*args)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("fmha" in text) == (name not in WITHOUT_CUDNN)


def test_a_wrong_number_fails(monkeypatch):
    assert confirm.check(confirm.CASES[:1])
    monkeypatch.setattr(jf, "autocast", lambda fn, *_, **__: lambda *xs: 1.1 * fn(*xs))
    assert not confirm.check(confirm.CASES[:1])
