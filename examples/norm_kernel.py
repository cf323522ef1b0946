"""A Pallas kernel, with its backward kernel, in the place of every RMS norm in a Flax model."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.experimental import pallas as pl

import jaxform as jf

EPSILON = 1e-6


def rms_norm(x, w):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + EPSILON) * w


def forward_kernel(x, w, out):
    out[...] = rms_norm(x[...], w[...])


def backward_kernel(x, w, cotangent, dx, dw):
    inverse = jax.lax.rsqrt(jnp.mean(x[...] ** 2) + EPSILON)
    unit, scaled = x[...] * inverse, cotangent[...] * w[...]
    dx[...] = inverse * (scaled - unit * jnp.mean(scaled * unit))
    dw[...] = cotangent[...] * unit


def on_rows(kernel, platform, outputs, x, w, *others):
    """One program for each row. A CPU interprets it."""
    rows = x.reshape(-1, w.size)
    row, whole = (
        pl.BlockSpec((1, w.size), lambda i: (i, 0)),
        pl.BlockSpec((1, w.size), lambda i: (0, 0)),
    )
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(rows.shape, x.dtype)] * outputs,
        grid=len(rows),
        in_specs=[row, whole, *[row] * len(others)],
        out_specs=[row] * outputs,
        interpret=platform == "cpu",
    )
    return call(rows, w[None], *(y.reshape(rows.shape) for y in others))


class Norm(jf.Fused):
    def formula(self, x, w):
        return [rms_norm(x, w)]

    def lower(self, platform, x, w):
        return [on_rows(forward_kernel, platform, 1, x, w)[0].reshape(x.shape)]

    def backward(self, platform, args, results, cotangents):
        dx, dw = on_rows(backward_kernel, platform, 2, *args, *cotangents)
        return [dx.reshape(args[0].shape), dw.sum(0)]


PATTERN = jf.Pattern(rms_norm, jnp.ones((3, 7)), jnp.ones(7), replace=Norm())
MODEL = nn.Sequential([nn.Dense(8), nn.RMSNorm(), nn.gelu, nn.Dense(16), nn.RMSNorm(), jnp.sin])

if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (2, 4, 6))
    params = MODEL.init(jax.random.key(1), x)
    print(len(PATTERN.find(MODEL.apply, params, x)), "norms run in the kernel")
    jax.grad(lambda params: jf.rewrite(MODEL.apply, PATTERN)(params, x).sum())(params)
