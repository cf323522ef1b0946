"""Comparing a function's derivatives with and without autocast."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxform as jf
from jaxform.amp.attention import hardware, routes
from tests.helpers import inexact, relative_error, types


def derivatives(fn, args):
    """The value, a gradient and a tangent. Arguments that are not floats come last."""
    count = sum(bool(inexact(arg)) for arg in args)

    def wave(x):
        return jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)

    def everything(floats, others):
        call = lambda *floats: fn(*floats, *others)
        out, pull = jax.vjp(call, *floats)
        tangent = jax.jvp(call, floats, jax.tree.map(wave, floats))[1]
        return out, pull(jax.tree.map(wave, out)), tangent

    return jax.jit(everything)(tuple(args[:count]), args[count:])


def assert_like_float32(fn, args, tolerance=0.02, **options):
    got, want = derivatives(jf.autocast(fn, **options), args), derivatives(fn, args)
    assert types(got) == types(want)
    assert relative_error(got[0], want[0]) < tolerance
    assert relative_error(got[2], want[2]) < tolerance
    for ours, theirs in zip(got[1], want[1], strict=True):
        assert relative_error(ours, theirs) < tolerance
    assert any(np.any(x) for x in jax.tree.leaves(want[1]))


def fusions(fn, args, **options):
    return jf.amp.explain(jf.autocast(fn, **options), *args).fusions


def gradients(fn, args):
    count = sum(bool(inexact(arg)) for arg in args)

    def both(floats, others):
        out, vjp = jax.vjp(lambda *floats: fn(*floats, *others), *floats)
        return out, *vjp(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    return jax.jit(both)(args[:count], args[count:])


def assert_right(fn, args, dtype=jnp.float16, tolerance=5e-3):
    pairs = zip(gradients(jf.autocast(fn, dtype), args), gradients(fn, args), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < tolerance


def use(monkeypatch, kernel):
    """Take the path of an accelerator with this kernel, and skip its trial."""
    monkeypatch.setattr(routes, "kernel_for", lambda platform: kernel)
    monkeypatch.setattr(hardware, "device", lambda platform: None)
