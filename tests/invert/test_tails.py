"""Log-determinants over each function's whole range, against its own slope in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from jaxform import invert

POSITIVE = np.geomspace(1e-30, 1e30, 41)
REAL = np.concatenate([-POSITIVE, POSITIVE])
UNIT = np.concatenate([np.geomspace(1e-30, 0.5, 20), 1 - np.geomspace(1e-7, 0.4, 20)])
SIGNED = np.concatenate([-UNIT, UNIT])
MODERATE = np.linspace(-300, 300, 31) + 0.5
log, softplus = np.log, lambda y: np.logaddexp(0, y)
log_cosh = lambda y: np.logaddexp(y, -y) - log(2)

# The function, its results, and the logarithm of its inverse's slope there.
CASES = {
    "exp": (jnp.exp, POSITIVE, lambda y: -log(y)),
    "log": (jnp.log, MODERATE, lambda y: y),
    "exp2": (jnp.exp2, POSITIVE, lambda y: -log(y * log(2))),
    "log2": (jnp.log2, MODERATE, lambda y: log(2**y * log(2))),
    "expm1": (jnp.expm1, [*POSITIVE, *-UNIT], lambda y: -log(1 + y)),
    "log1p": (jnp.log1p, MODERATE, lambda y: y),
    "sin": (jnp.sin, SIGNED, lambda y: -log(1 - y**2) / 2),
    "cos": (jnp.cos, SIGNED, lambda y: -log(1 - y**2) / 2),
    "asin": (jnp.arcsin, 1.57 * SIGNED, lambda y: log(np.cos(y))),
    "acos": (jnp.arccos, 3.14 * UNIT, lambda y: log(np.sin(y))),
    "tan": (jnp.tan, REAL, lambda y: -log(1 + y**2)),
    "atan": (jnp.arctan, 1.57 * SIGNED, lambda y: -2 * log(np.cos(y))),
    "sinh": (jnp.sinh, REAL, lambda y: -log(1 + y**2) / 2),
    "asinh": (jnp.arcsinh, MODERATE, log_cosh),
    "cosh": (jnp.cosh, 1 + POSITIVE[17:], lambda y: -log(y**2 - 1) / 2),
    "acosh": (jnp.arccosh, [*UNIT, *abs(MODERATE)], lambda y: log(np.sinh(y))),
    "tanh": (jnp.tanh, SIGNED, lambda y: -log(1 - y**2)),
    "atanh": (jnp.arctanh, MODERATE, lambda y: -2 * log_cosh(y)),
    "erf_inv": (lax.erf_inv, MODERATE, lambda y: log(2 / np.pi**0.5) - y**2),
    "square": (jnp.square, POSITIVE, lambda y: -log(2 * y**0.5)),
    "sqrt": (jnp.sqrt, POSITIVE, lambda y: log(2 * y)),
    "rsqrt": (lax.rsqrt, POSITIVE, lambda y: log(2 / y**3)),
    "cbrt": (jnp.cbrt, REAL, lambda y: log(3 * y**2)),
    "reciprocal": (lambda x: 1 / x, REAL, lambda y: -log(y**2)),
    "inverse_cube": (lambda x: x**-3, REAL, lambda y: log(abs(y) ** (-4 / 3) / 3)),
    "power": (lambda x: x**0.25, POSITIVE, lambda y: log(4 * y**3)),
    "exponent": (lambda x: 3.0**x, POSITIVE, lambda y: -log(y * log(3))),
    "sigmoid": (jax.nn.sigmoid, UNIT, lambda y: -log(y * (1 - y))),
    "logit": (special.logit, MODERATE, lambda y: -softplus(y) - softplus(-y)),
    "softplus": (jax.nn.softplus, POSITIVE, lambda y: -log(-np.expm1(-y))),
    "elu": (jax.nn.elu, SIGNED, lambda y: -log(1 + np.minimum(y, 0))),
}


@pytest.mark.parametrize("name", CASES)
def test_over_the_whole_range(name):
    fn, results, exact = CASES[name]
    y = np.float32(results)
    found = invert.ildj(fn, reduce_ildj=False)(y)
    np.testing.assert_allclose(found, exact(np.float64(y)), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("fn", "y"), [(lax.erf, SIGNED), (lax.erfc, UNIT)])
def test_the_error_functions(fn, y):
    x, found = invert.inverse_and_ildj(fn, reduce_ildj=False)(np.float32(y))
    np.testing.assert_allclose(found, np.float64(x) ** 2 - log(2 / np.pi**0.5), 1e-5, 1e-6)
