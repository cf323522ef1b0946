"""Types and structure."""

import jax
import jax.numpy as jnp
from jax import lax

from .base import default_args, program


@program("weak types that must stay weak through jit and cond")
def weak_types(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a, scale):
        scale = lax.cond(a.sum() > 0, lambda s: s + s, lambda s: s * s, scale)
        return marker(a @ w), scale, jnp.ones(2, jnp.float16) * scale

    return f(x, 2.0)


@program("integer, boolean and complex values through jit")
def mixed_dtypes(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a):
        z = lax.complex(marker(a @ w), a) * 1j
        return z, jnp.argsort(z.imag, axis=0), z.real > 0, (10 * z.imag).astype(jnp.int8)

    return f(x)


def pytree_args():
    x, w = default_args()
    return {"x": [x, None], "empty": ((), {})}, w, {"mode": "on", "count": 2, "op": jnp.tanh}


@program("None, empty containers and non-array leaves in the inputs", args=pytree_args)
def pytrees(tree, w, options, *, marker=lax.sin):
    y = tree["x"][0]
    for _ in range(options["count"] if options["mode"] == "on" else 0):
        y = jax.jit(lambda a, nothing: options["op"](marker(a @ w)))(y, tree["empty"])
    return {"y": y, "none": None, "empty": [], "size_zero": y[:0]}


@program("linalg and fft inside jit")
def linalg_fft(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a):
        y = marker(a @ w)
        gram = y.T @ y + jnp.diag(jnp.arange(1.0, 4.0))
        factors = jnp.linalg.cholesky(gram), jnp.linalg.eigvalsh(gram), jnp.linalg.det(gram)
        return factors, jnp.linalg.solve(gram, a[0]), jnp.fft.rfft(y, axis=0)

    return f(x)


@program("bitcast inside jit")
def bitcast(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a):
        y = marker(a @ w)
        bits = lax.bitcast_convert_type(y, jnp.uint32) ^ jnp.uint32(1 << 31)
        return y * lax.bitcast_convert_type(bits, jnp.float32)

    return f(x)


@program("searchsorted and frexp, which some releases stage as hijax primitives")
def numpy_composites(x, w, *, marker=lax.sin):
    y = marker(jnp.einsum("ij,jk->ik", x, w))
    return y, jnp.searchsorted(jnp.linspace(-1, 1, 5), y), jnp.frexp(y)
