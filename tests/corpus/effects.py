"""Effects and state."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify, io_callback

from .base import program, record


@program("ordered debug callbacks in scan")
def debug_callback_ordered(x, w, *, marker=lax.sin):
    def step(c, row):
        jax.debug.callback(partial(record, "before"), c, ordered=True)
        c = marker((c + row) @ w)
        jax.debug.callback(partial(record, "after"), c, ordered=True)
        return c, None

    return lax.scan(step, x[0], x)[0]


@program("pure_callback inside jit", grad=False)
def pure_callback(x, w, *, marker=lax.sin):
    @jax.jit
    def f(a):
        shape = jax.ShapeDtypeStruct(a.shape, a.dtype)
        return jax.pure_callback(np.square, shape, marker(a @ w), vmap_method="sequential")

    return f(x)


@program("ordered io_callback with no outputs in while", grad=False, vmap=False)
def io_callback_ordered(x, w, *, marker=lax.sin):
    def body(c):
        y = marker(c[1] @ w)
        io_callback(partial(record, "io"), None, y, ordered=True)
        return c[0] + 1, y

    return lax.while_loop(lambda c: c[0] < 2, body, (0, x))


@program("checkify of a scan with a check")
def checkified(x, w, *, marker=lax.sin):
    def step(c, row):
        checkify.check(jnp.all(jnp.isfinite(row)), "row is not finite")
        return marker((c + row) @ w), None

    return checkify.checkify(lambda a: lax.scan(step, a[0], a)[0])(x)[1]


@program("a Ref closed over by scan")
def ref_in_scan(x, w, *, marker=lax.sin):
    total = jax.new_ref(x[0] * 0.0)

    def step(c, row):
        total[...] += marker(row @ w)
        return c, total[...]

    ys = lax.scan(step, None, x)[1]
    return ys, jax.freeze(total)


@program("a Ref passed to a jit with no outputs and written under cond", vmap=False)
def ref_in_jit_cond(x, w, *, marker=lax.sin):
    @jax.jit
    def update(ref):
        def write():
            ref[1] = marker(ref[0] @ w)

        lax.cond(jnp.abs(x).sum() > 0, write, lambda: None)

    ref = jax.new_ref(x)
    update(ref)
    return ref[...]


@program("run_state", grad=False, vmap=False)
def run_state(x, w, *, marker=lax.sin):
    from jax.experimental import pallas as pl

    def body(refs):
        refs[0][...] = marker(refs[0][...] @ refs[1][...])

    return pl.run_state(body)((x, w))[0]


@program("pallas_call with a grid, in interpret mode", grad=False)
def pallas_call(x, w, *, marker=lax.sin):
    from jax.experimental import pallas as pl

    def kernel(a, b, out):
        out[...] = marker(a[...] @ b[...])

    rows = pl.BlockSpec((2, 3), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((4, 3), jnp.float32),
        grid=(2,),
        in_specs=[rows, pl.BlockSpec((3, 3), lambda i: (0, 0))],
        out_specs=rows,
        interpret=True,
    )(x, w)
