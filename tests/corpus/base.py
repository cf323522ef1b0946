"""The registry of programs, and the pieces that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P


@dataclass(frozen=True)
class Program:
    """A function, its inputs, and what plain JAX can do with it."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    differentiable: bool  # reverse mode with respect to args[0]
    batchable: bool  # jax.vmap over args[0]
    feature: str


PROGRAMS: dict[str, Callable[[], Program]] = {}
EVENTS: list[tuple[str, float]] = []


def array(seed, *shape):
    values = np.random.default_rng(seed).uniform(-0.8, 0.8, shape)
    return jnp.asarray(values, jnp.float32)


def default_args():
    return array(0, 4, 3), array(1, 3, 3)


def make_mesh(shape=(4,), names=("i",), kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def record(label, value):
    EVENTS.append((label, float(np.sum(value))))


def program(feature, *, args=default_args, grad=True, vmap=True):
    def decorate(fn):
        PROGRAMS[fn.__name__] = lambda: Program(fn, args(), grad, vmap, feature)
        return fn

    return decorate


def with_wrong_vjp(f):
    """Give ``f(x, w)``, shaped like ``x``, a reverse rule that is not its derivative."""
    g = jax.custom_vjp(f)
    g.defvjp(
        lambda x, w: (f(x, w), (x, w)),
        lambda res, ct: (3.0 * ct + ct * res[0], jnp.zeros_like(res[1])),
    )
    return g


def with_wrong_jvp(f):
    """Give ``f(x, w)``, shaped like ``x``, a forward rule that is not its derivative."""
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (g(*xs), (2.0 + xs[0]) * ts[0]))
    return g


def shard(f, out_specs, **options):
    specs = {"in_specs": (P("i"), P()), "out_specs": out_specs}
    return jax.shard_map(f, mesh=make_mesh(), **specs, **options)
