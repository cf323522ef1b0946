"""Derivatives of a `vmap` that has been staged. All sizes are equal, so no shape shows a fault."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxform as jf
from tests.helpers import normal, relative_error


def attend(q, v):
    """Keys and queries are one array, so that the values alone can be mapped."""
    weights = jax.nn.softmax(q @ q.T / 64)
    return weights @ v, weights


@jax.custom_vjp
def with_vjp(q, v):
    return attend(q, v)[0]


def forward(q, v):
    """The weights leave, so this attention is not fused, although the function's is."""
    out, weights = attend(q, v)
    return out, (q, v, weights)


def backward(saved, ct):
    q, v, weights = saved
    change = ct @ v.T
    scores = weights * (change - jnp.sum(weights * change, -1, keepdims=True)) / 64
    return (scores + scores.T) @ q, weights.T @ ct


with_vjp.defvjp(forward, backward)


@jax.custom_jvp
def with_jvp(q, v):
    return attend(q, v)[0]


@with_jvp.defjvp
def _(primals, tangents):
    (q, v), (dq, dv) = primals, tangents
    out, weights = attend(q, v)
    change = (dq @ q.T + q @ dq.T) / 64
    change = weights * (change - jnp.sum(weights * change, -1, keepdims=True))
    return out, change @ v + weights @ dv


def layer(matmul):
    return lambda a, b: jnp.tanh(matmul(a, b) / 4) @ normal(2, 8, 8)


PROGRAMS = {
    "matmul": (layer(jnp.matmul), (8, 8), {}),
    "transposed": (layer(functools.partial(jnp.einsum, "ji,jk->ik")), (8, 8), {}),
    "batched": (layer(jnp.matmul), (8, 8, 8), {}),
    "float16": (layer(jnp.matmul), (8, 8, 8), {"dtype": jnp.float16}),
    "softmax": (lambda a, b: attend(a, b)[0], (8, 8), {}),
    "custom_vjp": (with_vjp, (64, 64), {}),
    "custom_jvp": (with_jvp, (64, 64), {}),
}


def error(name, axes, **changes):
    f, shape, options = PROGRAMS[name]
    args = [normal(i, *shape, *shape[: axis is not None]) for i, axis in enumerate(axes)]

    def run(f):
        out, pull = jax.vjp(jax.jit(jax.vmap(f, axes)), *args)
        return out, *pull(normal(3, *out.shape))

    return max(map(relative_error, run(jf.autocast(f, **options | changes)), run(f)))


@pytest.mark.parametrize("axes", [(None, 0), (1, None)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_mapped_axis_stays_in_its_place(name, axes):
    assert error(name, axes) < 0.02


def test_the_mapped_axis_in_fp8():
    assert error("matmul", (None, 0), dtype=jnp.float8_e4m3fn, force="*") < 0.15
