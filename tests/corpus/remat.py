"""Rematerialisation."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .base import program


@program("remat")
def remat_basic(x, w, *, marker=lax.sin):
    return jax.checkpoint(lambda a, b: marker(a @ b))(x, w)


@program("remat with a policy and checkpoint_name")
def remat_named(x, w, *, marker=lax.sin):
    policy = jax.checkpoint_policies.save_only_these_names("hidden")
    f = lambda a: jnp.tanh(checkpoint_name(marker(a @ w), "hidden"))
    return jax.checkpoint(f, policy=policy)(x)


@program("remat with a dot policy and a static argument, inside scan")
def remat_in_scan(x, w, *, marker=lax.sin):
    f = jax.checkpoint(
        lambda a, n: marker(a @ w) ** n,
        policy=jax.checkpoint_policies.dots_saveable,
        prevent_cse=False,
        static_argnums=(1,),
    )
    return lax.scan(lambda c, row: (f(c + row, 2), c), x[0], x)
