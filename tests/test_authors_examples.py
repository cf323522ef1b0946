"""Three transforms that researchers write, against brute force."""

import jax
import jax.numpy as jnp
import pytest

import gradient_norms
import jaxform as jf
import laplacian
import norm_kernel
from tests.helpers import assert_close, normal


def test_gradient_norms():
    params, x = gradient_norms.problem()
    each = jax.vmap(jax.grad(gradient_norms.loss), (None, 0))(params, x[:, None])
    expected = {f"params[{k!r}]": jnp.sum(g.reshape(4, -1) ** 2, 1) for k, g in each.items()}
    assert_close(gradient_norms.squared_norms(gradient_norms.loss, params, x), expected)


def test_the_laplacian_and_its_gradient():
    x = jnp.array([0.3, -0.7, 1.1])
    ours = jax.value_and_grad(lambda x: laplacian.laplacian(laplacian.energy, x))
    brute = jax.value_and_grad(lambda x: jnp.trace(jax.hessian(laplacian.energy)(x)))
    assert_close(jax.jit(ours)(x), jax.jit(brute)(x), 1e-4)


def test_the_laplacian_follows_custom_derivatives():
    fn, x = lambda x: (jax.nn.softplus(x) ** 2 + jax.nn.relu(x) ** 2).sum(), jnp.zeros(2)
    assert_close(laplacian.laplacian(fn, x), jnp.trace(jax.hessian(fn)(x)))


@pytest.mark.parametrize(
    "order",
    [
        jax.grad,
        lambda fn: jax.vmap(jax.grad(fn), (None, 1)),
        lambda fn: jax.grad(lambda params, x: jax.vmap(fn, (None, 1))(params, x).sum()),
    ],
    ids=["grad", "vmap of grad", "grad of vmap"],
)
def test_both_kernels_run_in_the_place_of_flaxs_norm(order, monkeypatch):
    calls, on_rows = [], norm_kernel.on_rows
    monkeypatch.setattr(norm_kernel, "on_rows", lambda *xs: calls.append(xs[0]) or on_rows(*xs))
    x = normal(0, 2, 4, 6)
    params = norm_kernel.MODEL.init(jax.random.key(0), x)
    params = jax.tree.map(lambda w: w + normal(1, *w.shape) / 4, params)
    loss = lambda params, x: norm_kernel.MODEL.apply(params, x).sum()
    got = jax.jit(order(jf.rewrite(loss, norm_kernel.PATTERN)))(params, x)
    assert_close(got, jax.jit(order(loss))(params, x))
    assert sorted(kernel.__name__[0] for kernel in calls) == ["b", "b", "f", "f"]
