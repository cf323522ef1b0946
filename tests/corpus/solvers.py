"""Solvers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.ode import odeint

from .base import program


@program("custom_root")
def custom_root(x, w, *, marker=lax.sin):
    residual = lambda z: z - x - 0.2 * jnp.tanh(z @ marker(w @ w))
    solve = lambda f, z: lax.fori_loop(0, 20, lambda _, z: z - f(z), z)

    def tangent_solve(g, y):
        return jnp.linalg.solve(jax.jacobian(g)(y).reshape(12, 12), y.ravel()).reshape(4, 3)

    return lax.custom_root(residual, jnp.zeros((4, 3)), solve, tangent_solve)


@program("custom_linear_solve with the marker in all of its sub-programs")
def custom_linear_solve(x, w, *, marker=lax.sin):
    matrix = lambda: 4.0 * jnp.eye(3) + marker(x.T @ x)
    return lax.custom_linear_solve(
        lambda v: matrix() @ v,
        x[0],
        solve=lambda _, b: jnp.linalg.solve(matrix(), b),
        transpose_solve=lambda _, b: jnp.linalg.solve(matrix().T, b),
    )


@program("conjugate gradients with the marker in the operator")
def conjugate_gradients(x, w, *, marker=lax.sin):
    matvec = lambda v: (4.0 * jnp.eye(3) + marker(x.T @ x)) @ v
    return jax.scipy.sparse.linalg.cg(matvec, w[0], maxiter=10)[0]


@program("odeint, whose backward rule evaluates the dynamics again")
def ode(x, w, *, marker=lax.sin):
    dynamics = lambda y, t, b: jnp.tanh(y @ marker(b @ b))
    return odeint(dynamics, x[0], jnp.array([0.0, 0.5]), w, rtol=1e-6, atol=1e-6)
