"""Deep nestings."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from .base import program, shard, with_wrong_jvp, with_wrong_vjp


@program("scan in cond in remat in custom_vjp in jit")
def nested_vjp_outside(x, w, *, marker=lax.sin):
    def loop(a, b):
        return lax.scan(lambda c, row: (row, marker((c + row) @ b)), a[0], a)[1]

    branch = lambda a, b: lax.cond(jnp.abs(a).sum() > 0, loop, lambda a, b: a, a, b)
    return jax.jit(with_wrong_vjp(jax.checkpoint(branch)))(x, w)


@program("custom_vjp in jit in remat in cond in scan")
def nested_vjp_inside(x, w, *, marker=lax.sin):
    f = jax.checkpoint(jax.jit(with_wrong_vjp(lambda a, b: marker(a @ b))))

    def step(c, i):
        return lax.cond(i % 2 == 0, f, lambda a, b: 0.5 * a, c, w), None

    return lax.scan(step, x, jnp.arange(3))[0]


@program("custom_jvp in scan in remat in shard_map in jit")
def nested_sharded(x, w, *, marker=lax.sin):
    layer = with_wrong_jvp(lambda a, b: marker(a @ b))
    loop = lambda a, b: lax.scan(lambda c, _: (layer(c, b), None), a, length=2)[0]
    return jax.jit(shard(jax.checkpoint(loop), P("i")))(x, w)


@program("switch in while in custom_jvp in vmap")
def nested_while(x, w, *, marker=lax.sin):
    def loop(row, b):
        branches = [jnp.tanh, lambda a: marker(a @ b)]
        body = lambda c: (c[0] + 1, lax.switch(c[0] % 2, branches, c[1]))
        return lax.while_loop(lambda c: c[0] < 4, body, (0, row))[1]

    return jax.vmap(with_wrong_jvp(loop), (0, None))(x, w)
