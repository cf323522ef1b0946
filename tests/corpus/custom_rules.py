"""Custom derivative and batching rules."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, linear_call
from jax.experimental import hijax

from .base import program, with_wrong_jvp, with_wrong_vjp


@program("custom_jvp whose rule calls the function again")
def custom_jvp_basic(x, w, *, marker=lax.sin):
    return with_wrong_jvp(lambda a, b: marker(a @ b))(x, w)


@program("custom_jvp with nondiff_argnums and an integer output")
def custom_jvp_nondiff(x, w, *, marker=lax.sin):
    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def f(op, a, b):
        return op(a @ b), jnp.argmax(a)

    @f.defjvp
    def rule(op, xs, ts):
        return f(op, *xs), (5.0 * ts[0], np.zeros((), jax.dtypes.float0))

    return f(marker, x, w)


@program("custom_jvp whose rule depends on which tangents are symbolic zeros")
def custom_jvp_symbolic_zeros(x, w, *, marker=lax.sin):
    f = jax.custom_jvp(lambda a, b: marker(a @ b))

    def rule(xs, ts):
        return f(*xs), (2.0 if isinstance(ts[1], SymbolicZero) else 7.0) * ts[0]

    f.defjvp(rule, symbolic_zeros=True)
    return f(x, w)


@program("custom_jvp closing over a tracer; plain JAX cannot take grad of jit of it")
def custom_jvp_closure(x, w, *, marker=lax.sin):
    f = jax.custom_jvp(lambda a: marker(a @ w))
    f.defjvp(lambda xs, ts: (f(*xs), 4.0 * ts[0]))
    return f(x)


@program("library functions that are custom_jvp or jit underneath")
def library_activations(x, w, *, marker=lax.sin):
    y = marker(x @ w)
    return jax.nn.softplus(y) + jax.nn.relu(x - lax.stop_gradient(x))


@program("custom_vjp whose residuals are its inputs")
def custom_vjp_basic(x, w, *, marker=lax.sin):
    return with_wrong_vjp(lambda a, b: marker(a @ b))(x, w)


@program("custom_vjp with nondiff_argnums and no residuals")
def custom_vjp_nondiff(x, w, *, marker=lax.sin):
    @partial(jax.custom_vjp, nondiff_argnums=(0, 2))
    def f(op, a, scale, b):
        return scale * op(a @ b)

    f.defvjp(
        lambda op, a, scale, b: (f(op, a, scale, b), None),
        lambda op, scale, _, ct: (3.0 * scale * ct, None),
    )
    return f(marker, x, 2.0, w)


@program("custom_vjp with an integer argument and an integer residual")
def custom_vjp_integer(x, w, *, marker=lax.sin):
    f = jax.custom_vjp(lambda a, i, b: (marker(a[i] @ b), i + 1))
    f.defvjp(
        lambda a, i, b: (f(a, i, b), i),
        lambda i, ct: (jnp.zeros((4, 3)).at[i].set(6.0 * ct[0]), None, None),
    )
    return f(x, jnp.int32(2), w)


@program("custom_vjp whose rules depend on symbolic zeros")
def custom_vjp_symbolic_zeros(x, w, *, marker=lax.sin):
    f = jax.custom_vjp(lambda a, b: (marker(a @ b), a + 1.0))

    def fwd(a, b):
        return f(a.value, b.value), jnp.float32(9.0 if b.perturbed else 2.0)

    def bwd(scale, cts):
        extra = 1.0 if isinstance(cts[1], SymbolicZero) else 5.0
        return scale * extra * cts[0], None

    f.defvjp(fwd, bwd, symbolic_zeros=True)
    return f(x, w)[0]


@program("custom_vjp with optimize_remat, under remat")
def custom_vjp_optimize_remat(x, w, *, marker=lax.sin):
    f = jax.custom_vjp(lambda a, b: marker(a @ b))
    f.defvjp(
        lambda a, b: (marker(a @ b), a * a),
        lambda res, ct: (ct * (2.0 + res), None),
        optimize_remat=True,
    )
    return jax.checkpoint(f)(x, w)


@program("custom_vjp closing over a tracer; plain JAX cannot take grad of jit of it")
def custom_vjp_closure(x, w, *, marker=lax.sin):
    f = jax.custom_vjp(lambda a: marker(a @ w))
    f.defvjp(lambda a: (f(a), None), lambda _, ct: (4.0 * ct,))
    return f(x)


@program("custom_gradient, whose residuals hold a jaxpr")
def custom_gradient(x, w, *, marker=lax.sin):
    @jax.custom_gradient
    def f(a, b):
        return marker(a @ b), lambda ct: (ct * (2.0 + a), jnp.zeros((3, 3)))

    return f(x, w)


@program("custom_vmap with a rule that differs from plain batching", grad=False)
def custom_vmap(x, w, *, marker=lax.sin):
    f = jax.custom_batching.custom_vmap(lambda a, b: marker(a @ b))
    f.def_vmap(lambda size, batched, a, b: (marker(a @ b) + 10.0, True))
    return f(x, w)


@program("linear_call with a custom transpose", vmap=False)
def custom_transpose(x, w, *, marker=lax.sin):
    apply = lambda b, a: a @ marker(b @ b)
    return linear_call(apply, lambda b, ct: 3.0 * ct, w, x)


@program("a user-defined hijax primitive")
def hijax_primitive(x, w, *, marker=lax.sin):
    class Layer(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, a, b):
            self.in_avals = (jax.typeof(a), jax.typeof(b))
            self.out_aval = jax.typeof(a)
            self.params = {}
            super().__init__()

        def expand(self, a, b):
            return marker(a @ b)

        def vjp_fwd(self, nonzeros, a, b):
            return self(a, b), None

        def vjp_bwd_retval(self, res, ct):
            return 3.0 * ct, jnp.zeros((3, 3))

        def batch(self, axis_data, args, dims):
            return Layer(*args)(*args), dims[0]

    return Layer(x, w)(x, w)
