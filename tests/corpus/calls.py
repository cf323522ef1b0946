"""Calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import closed_call_p
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from .base import make_mesh, program


@program("no higher-order primitive")
def flat(x, w, *, marker=lax.sin):
    return marker(x @ w)


@program("jit inside jit")
def jit_nested(x, w, *, marker=lax.sin):
    inner = jax.jit(lambda a, b: marker(a @ b))
    return jax.jit(lambda a, b: inner(a, b) + a)(x, w)


@program("one jitted function called at two shapes")
def jit_reused(x, w, *, marker=lax.sin):
    f = jax.jit(lambda a, b: marker(a @ b))
    return f(f(x, w), w), f(x[0], w)


@program("jit with static and keyword arguments")
def jit_static(x, w, *, marker=lax.sin):
    @partial(jax.jit, static_argnums=1, static_argnames="mode")
    def f(a, power, *, b, mode):
        return marker(a @ b) ** power if mode == "on" else a

    return f(x, 3, b=w, mode="on")


@program("jit with a donated argument")
def jit_donated(x, w, *, marker=lax.sin):
    return jax.jit(lambda a, b: marker(a @ b), donate_argnums=0)(x + 1.0, w)


@program("jit with in_shardings, out_shardings and a constraint")
def jit_sharded(x, w, *, marker=lax.sin):
    rows, whole = (NamedSharding(make_mesh(), spec) for spec in (P("i"), P()))

    @partial(jax.jit, in_shardings=(rows, whole), out_shardings=rows)
    def f(a, b):
        return lax.with_sharding_constraint(marker(a @ b), rows)

    return f(x, w)


@program("jit with unused, forwarded, repeated and literal outputs")
def jit_forwarding(x, w, *, marker=lax.sin):
    def f(a, unused, b):
        y = marker(a @ b)
        return y, a, y, 2.0

    return jax.jit(f, keep_unused=True)(x, x, w)


@program("jit with no arguments, closing over tracers")
def jit_closure_tracer(x, w, *, marker=lax.sin):
    return jax.jit(lambda: marker(x @ w))()


@program("marker applied only to constants, inside jit")
def jit_closure_constant(x, w, *, marker=lax.sin):
    table = np.linspace(-1, 1, 9, dtype=np.float32).reshape(3, 3)
    return x @ jax.jit(lambda: marker(jnp.matmul(table, table)))()


@program("lax.composite", grad=False, vmap=False)
def composite(x, w, *, marker=lax.sin):
    def decomposition(a, b, *, scale):
        return scale * marker(a @ b)

    return lax.composite(decomposition, name="corpus.layer")(x, w, scale=2.0)


@program("xla_metadata_call")
def metadata_call(x, w, *, marker=lax.sin):
    from jax.experimental.scheduling_groups import xla_metadata_call

    return xla_metadata_call(lambda a, b: marker(a @ b), tag="corpus")(x, w)


@program("closed_call, which newer releases name eval_jaxpr")
def closed_call(x, w, *, marker=lax.sin):
    body = jax.make_jaxpr(lambda a, b: marker(a @ b))(x, w)
    return closed_call_p.bind(x, w, **closed_call_p.get_bind_params({"call_jaxpr": body}))[0]


@program("the forward and backward scans left by an inner grad")
def scan_transposed(x, w, *, marker=lax.sin):
    def loss(scale):
        step = lambda c, row: (c * scale + marker(row @ w), None)
        return lax.scan(step, jnp.ones(3), x)[0].sum()

    return jax.grad(loss)(jnp.full(3, 0.5))
