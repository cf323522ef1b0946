"""Random steps from one array to another, for each primitive that a rewrite has a rule for."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

MESH = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def noise(rng, *shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


def axis_of(rng, x):
    """An axis that is long enough to cut."""
    return pick(rng, [d for d, n in enumerate(x.shape) if n > 3] or [int(np.argmax(x.shape))])


def partial_shape(rng, x):
    """A shape that broadcasts to that of `x`."""
    return [n if rng.random() < 0.5 else 1 for n in x.shape]


def reshape(rng, x):
    if x.ndim > 2 or x.shape[axis := axis_of(rng, x)] % 2:
        start = rng.integers(x.ndim - 1)
        return lax.collapse(x, start, start + 2) if x.ndim > 2 else x.reshape(x.shape[::-1])
    if rng.random() < 0.3:
        return lax.reshape(x, x.shape[::-1], pick(rng, [(0, 1), (1, 0)]))
    return x.reshape(*x.shape[:axis], 2, -1, *x.shape[axis + 1 :])


def broadcast(rng, x):
    axis = rng.integers(x.ndim + 1)
    shape = *x.shape[:axis], pick(rng, [1, 1, 2]), *x.shape[axis:]
    return lax.broadcast_in_dim(x, shape, [d for d in range(x.ndim + 1) if d != axis])


def dynamic_slice(rng, x):
    """A start may be negative, or out of bounds."""
    starts = [jnp.int32(rng.integers(-3, 9)) + 0 for _ in x.shape]
    sizes = [max(n - rng.integers(3), 1) for n in x.shape]
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=bool(rng.integers(2)))


def gather(rng, x):
    axis = axis_of(rng, x)
    indices = rng.integers(0, x.shape[axis] + 1, x.shape[axis])
    return jnp.take(x, indices, axis, fill_value=0.1)


def on_shards(fn, rng, x):
    """`fn` gets half of an even axis."""
    even = [d for d, n in enumerate(x.shape) if n % 2 == 0]
    if not even:
        return x
    axis = pick(rng, even)
    spec = jax.P(*[None] * axis, "i")
    return jax.shard_map(lambda x: fn(x, axis), mesh=MESH, in_specs=spec, out_specs=spec)(x)


def like(rng, x, *shape):
    return jnp.asarray(noise(rng, *(shape or x.shape)), x.dtype)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, ct: (2 * ct,))

# These choose among elements.
SELECTIONS = {
    "all_gather": lambda rng, x: on_shards(
        lambda x, axis: lax.all_gather(x, "i", axis=axis, tiled=True), rng, x
    ),
    "broadcast_in_dim": broadcast,
    "concatenate": lambda rng, x: lax.concatenate([x, like(rng, x)], axis_of(rng, x)),
    "copy": lambda rng, x: jnp.copy(x),
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": lambda rng, x: lax.dynamic_update_slice(
        x, like(rng, x, *partial_shape(rng, x)), [1] * x.ndim
    ),
    "gather": gather,
    "name": lambda rng, x: checkpoint_name(x, "named"),
    "pad": lambda rng, x: lax.pad(x, x.dtype.type(0.3), [(rng.integers(2), 1, 0)] * x.ndim),
    "ppermute": lambda rng, x: on_shards(
        lambda x, _: lax.ppermute(x, "i", [(0, 1), (1, 0)]), rng, x
    ),
    "reshape": reshape,
    "rev": lambda rng, x: lax.rev(x, [axis_of(rng, x)]),
    "scatter": lambda rng, x: x.at[jnp.array([0])].set(0.7),
    "select_n": lambda rng, x: jnp.where(noise(rng, *x.shape) > 0, x, 0.1),
    "sharding_constraint": lambda rng, x: lax.with_sharding_constraint(
        x, jax.NamedSharding(MESH, jax.P())
    ),
    "slice": lambda rng, x: lax.slice_in_dim(
        x, rng.integers(2), None, pick(rng, [1, 1, 2]), axis_of(rng, x)
    ),
    "split": lambda rng, x: pick(rng, jnp.array_split(x, 2, axis_of(rng, x))),
    "squeeze": lambda rng, x: lax.squeeze(x[:, None], [1]),
    "stack": lambda rng, x: jnp.stack([x, like(rng, x)], rng.integers(x.ndim)),
    "stop_gradient": lambda rng, x: lax.stop_gradient(x),
    "tile": lambda rng, x: jnp.tile(x, 2),
    "transpose": lambda rng, x: x.transpose(rng.permutation(x.ndim)),
    "unstack": lambda rng, x: pick(rng, jnp.unstack(jnp.stack([x, x[::-1]]))),
}
CASTS = bool, jnp.int8, jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
ARITHMETIC = {
    "add": lambda rng, x: x + noise(rng, *partial_shape(rng, x)),
    "convert_element_type": lambda rng, x: x.astype(pick(rng, CASTS)).astype(jnp.float32),
    "div": lambda rng, x: x / (1 + abs(noise(rng, *partial_shape(rng, x)))),
    "mul": lambda rng, x: noise(rng, *partial_shape(rng, x)) * x,
    "neg": lambda rng, x: -x,
    "reduce_sum": lambda rng, x: jnp.stack([x, x[::-1]]).sum(0),
    "scatter-add": lambda rng, x: x.at[jnp.array([0, 0])].add(0.5 * x[-1]),
    "sub": lambda rng, x: noise(rng, *x.shape) - x,
    "a scalar": lambda rng, x: pick(rng, [x * 0.3, x / 3]),
    "a divisor": lambda rng, x: 2 / (x + 99),
    "a square": lambda rng, x: x * x,
    "a sum with itself": lambda rng, x: pick(rng, [x + x, x - 0.5 * x]),
    "a norm": lambda rng, x: x / jnp.sqrt(1 + jnp.sum(x * x, axis_of(rng, x), keepdims=True)),
    "a custom derivative": lambda rng, x: doubled_gradient(x),
    "a rounding": lambda rng, x: lax.reduce_precision(x, 5, 4),
}
# Python reads the dtype in these.
BY_DTYPE = {
    "an epsilon": lambda x, y: y + float(jnp.finfo(x.dtype).eps),
    "an array of them": lambda x, y: y + np.full(y.shape, jnp.finfo(x.dtype).eps, np.float32),
    "a parameter": lambda x, y: y ** (2 if x.dtype.itemsize == 4 else 3),
    "an order": lambda x, y: y - 2 * y[::-1] if x.dtype.itemsize == 4 else 2 * y[::-1] - y,
    "a rearrangement": lambda x, y: jnp.roll(y, x.dtype.itemsize, -1),
    "a cast": lambda x, y: y.astype(x.dtype).astype(y.dtype),
    "a trip count": lambda x, y: lax.fori_loop(0, x.dtype.itemsize, lambda _, y: y + 1, y),
    "a first carry": lambda x, y: lax.while_loop(
        lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] + 1), (x.dtype.itemsize, y)
    )[1],
    "a branch": lambda x, y: lax.cond(x.dtype.itemsize == 4, jnp.tanh, jnp.arctan, y),
}

CONSTRUCTS = {
    "jit": lambda fn, *xs: jax.jit(fn)(*xs),
    "checkpoint": lambda fn, *xs: jax.checkpoint(fn)(*xs),
    "cond": lambda fn, *xs: lax.cond(jnp.ones(2).sum() > 0, fn, lambda *xs: fn(*xs), *xs),
    "closed over": lambda fn, *xs: lax.map(lambda _: fn(*xs), jnp.arange(2))[1],
    "scanned": lambda fn, *xs: lax.map(lambda xs: fn(*xs), [x[None] for x in xs])[0],
    "vmap": lambda fn, *xs: jax.vmap(fn)(*(x[None] for x in xs))[0],
}
# Larger arrays would only make the tests slow.
_MOST_ELEMENTS = 8192


def drawn(rng, table):
    """A function that takes up to three steps, perhaps in a construct. Each call takes the same."""
    names = [pick(rng, table) for _ in range(rng.integers(4))]
    seed = rng.integers(2**32)

    def steps(x):
        own = np.random.default_rng(seed)
        for name in names:
            if math.prod(x.shape) < _MOST_ELEMENTS and max(x.shape) > 3:
                x = table[name](own, x)
        return x

    return perhaps_nested(rng, steps)


def perhaps_nested(rng, fn):
    construct = pick(rng, CONSTRUCTS.values())
    return (lambda *xs: construct(fn, *xs)) if rng.random() < 0.3 else fn
