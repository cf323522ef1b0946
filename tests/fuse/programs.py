"""Random programs around a matmul, drawn from every kind of operation that `fuse` can lift.

A step may act along any axis, so many programs mix their rows and must be left whole. Each must
give what plain JAX gives either way. `python -m tests.fuse.programs 0 1000` checks many seeds.
"""

import contextlib
import random
from unittest import mock

import tests.conftest  # isort: skip  # It sets XLA's flags before JAX starts.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf
from jaxform._fuse.regions import finding, masks, seeds
from tests.helpers import check_seeds, normal

BATCH, WIDTH, TABLE = 2, 4, 9


def with_backward(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


@jax.custom_vjp
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(
    lambda limit, x: (x, limit), lambda limit, g: (None, jnp.clip(g, -limit, limit))
)


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), 0.5 * ts[0]))


@jax.custom_vjp
def centred(x, scale):
    """Its rule is wrong on purpose, so that losing it changes the gradient."""
    return scale * (x - x.mean(-1, keepdims=True))


centred.defvjp(
    lambda x, scale: (centred(x, scale), x),
    lambda x, g: (2 * g - g.mean(-1, keepdims=True), jnp.sum(g * x)),
)


class Draw:
    """The choices of one program, and the arrays that its steps may read."""

    def __init__(self, seed, arrays):
        self.random, self.arrays = random.Random(seed), arrays
        self.choice = self.random.choice

    def axis(self):
        """Usually the columns, so that most programs keep their rows apart."""
        return self.choice([-1] * 7 + [-2, 0])

    def positions(self, z):
        return jnp.arange(z.shape[-2])[:, None], jnp.arange(z.shape[-1])

    def vector(self, length, name="floats"):
        return jnp.resize(self.arrays[name], length)

    def along(self, z, axis, name="floats"):
        shape = [1] * z.ndim
        shape[axis] = z.shape[axis]
        return self.vector(z.shape[axis], name).reshape(shape)

    def indices(self, shape, limit):
        count = int(np.prod(shape))
        return (self.vector(count, "ints") * 7 + jnp.arange(count)).reshape(shape) % limit

    def mask(self, z):
        i, j = self.positions(z)
        rows, columns = (self.along(z, axis, "documents") for axis in (-2, -1))
        return self.choice(
            [
                lambda: j <= i,
                lambda: jnp.abs(i - j) < 9,
                lambda: rows == columns,
                lambda: np.tri(*z.shape[-2:], dtype=bool),
                lambda: (i - j) % 31 < 3,
                lambda: lax.rem(i - j, jnp.broadcast_to(columns[0], (len(i), len(j)))) >= 0,
                lambda: (i - j) / 7.0 <= 3,
                lambda: ~(jnp.take(self.arrays["table"], jnp.abs(i - j)) < -9),
                lambda: ~(jnp.sqrt(i - j + 0.0) > 2),
                lambda: (j - i).astype(jnp.int8) * 9 < 0,
                lambda: jnp.tri(max(z.shape) + 6, dtype=bool)[3 : 3 + len(i), 5 : 5 + len(j)],
            ]
        )()


def elementwise(z, d):
    return d.choice(
        [
            jnp.tanh,
            jnp.sin,
            jax.nn.relu,
            jax.nn.softplus,
            jax.nn.gelu,
            lambda z: jnp.clip(z, -2.0, 1.5),
            lambda z: z * jax.nn.sigmoid(z) + z,
            lambda z: z - lax.stop_gradient(z) / 2,
            lambda z: jnp.where(z > 0, z, z**2 / 4),
            lambda z: (z * (1 + 2j)).imag / 2,
        ]
    )(z)


def cast(z, d):
    i, j = d.positions(z)
    dtype = d.choice([jnp.int8, jnp.uint8, jnp.bool, jnp.float16, jnp.bfloat16, jnp.int32])
    narrow = ((i - j) * 3).astype(dtype).astype(z.dtype) / 100
    bits = lax.bitcast_convert_type(i * j, jnp.uint8)[..., 0] / 100
    return z + d.choice([narrow, bits, lax.stop_gradient(z > 9).astype(z.dtype)])


def hide(z, d):
    fill, mask = d.choice([-1e9, -1e4, -3.0, -200.0]), d.mask(z)
    return d.choice([jnp.where(mask, z, fill), z + fill * (1 - mask.astype(z.dtype))])


def bias(z, d):
    i, j = d.positions(z)
    table, distance = d.arrays["table"], jnp.abs(i - j)
    bucket = jnp.clip(i - j, -4, 4) + 4
    of_rows = d.vector(z.shape[-2] * TABLE).reshape(-1, TABLE)
    return (
        z
        + d.choice(
            [
                lambda: d.along(z, d.choice([0, -1, -2])),
                lambda: table[bucket],
                lambda: jnp.nan_to_num(jnp.take(table - 300, distance)),
                lambda: table.at[distance].get(mode="fill", fill_value=-300),
                lambda: of_rows[i, bucket],
                lambda: jnp.take_along_axis(of_rows, bucket, 1),
                lambda: of_rows[i[::-1], bucket],
                lambda: of_rows[i, j % TABLE],
                lambda: jnp.resize(of_rows, (z.shape[-1], TABLE))[j, bucket],
                lambda: jnp.cumsum(d.mask(z) * jnp.ones(z.shape), d.axis()) / 30,
                lambda: jax.random.normal(jax.random.key(3), z.shape),
                lambda: d.mask(z).any(-1, keepdims=True),
            ]
        )()
    )


def mix(z, d):
    axis = d.axis() % z.ndim
    window = [3 if dim == axis else 1 for dim in range(z.ndim)]
    return d.choice(
        [
            lambda: jnp.cumsum(z, axis) / 20,
            lambda: lax.cummax(jnp.sin(z) + d.along(z, axis), axis),
            lambda: jnp.flip(z, axis),
            lambda: z + jnp.roll(z, 2, axis),
            lambda: lax.reduce_window(z, 0.0, lax.add, window, [1] * z.ndim, "SAME") / 3,
            lambda: jnp.fft.fft(z, axis=axis).real / 20,
            lambda: jnp.take(z, d.indices((z.shape[axis],), z.shape[axis]), axis),
            lambda: z - z.mean(axis, keepdims=True),
            lambda: z / (1 + jnp.abs(z).max(axis, keepdims=True)),
            lambda: jax.nn.log_softmax(z, axis),
            lambda: z - jnp.sin(z).mean(),
            lambda: z + z.sum(-1)[..., :1, None] / 50,
        ]
    )()


def resize(z, d):
    axis = d.choice([-1, -1, -2]) % z.ndim
    length, before = z.shape[axis], (slice(None),) * axis
    pads = [(1, 2) if dim == axis else (0, 0) for dim in range(z.ndim)]
    extra = jnp.broadcast_to(d.along(z, 0), (*z.shape[:axis], 1, *z.shape[axis + 1 :]))
    return d.choice(
        [
            lambda: z[*before, 1:],
            lambda: z[*before, :-2],
            lambda: jnp.repeat(z[*before, ::2], 2, axis),
            lambda: jnp.pad(z, pads),
            lambda: jnp.concatenate([extra, z], axis),
            lambda: jnp.concatenate([z, extra], axis)[*before, :-1],
            lambda: jnp.concatenate([z[*before, :3], z[*before, length:], z[*before, 3:]], axis),
            lambda: jnp.concatenate(jnp.split(z, [5], axis)[::-1], axis),
            lambda: jnp.tile(z, [2 if dim == axis else 1 for dim in range(z.ndim)]),
            lambda: lax.dynamic_slice_in_dim(z, d.arrays["ints"][0] % 2, length - 1, axis),
        ]
    )()


def update(z, d):
    rows, where = jnp.arange(z.shape[-2]), d.indices(z.shape[-2:-1], z.shape[-1])
    return d.choice(
        [
            lambda: z.at[..., 0].set(0.5),
            lambda: z.at[:, 0].set(0.5),
            lambda: z.at[..., 2:5].add(d.vector(3)),
            lambda: z.at[:, rows, where].set(d.vector(len(rows))),
            lambda: z.at[:, rows, where].add(-1.0),
            lambda: z.at[:, rows[::-1], where].max(0.3),
            lambda: lax.dynamic_update_slice(z, jnp.ones((*z.shape[:-1], 2)), (0, 0, 1)),
        ]
    )()


def rearrange(z, d):
    batch, rows, columns = z.shape
    return d.choice(
        [
            lambda: jnp.tanh(z.reshape(-1, columns)).reshape(z.shape),
            lambda: jnp.tanh(z.reshape(batch, -1)).reshape(z.shape),
            lambda: z.reshape(batch, columns, rows),
            lambda: z.mT,
            lambda: jnp.sin(z.mT).mT,
            lambda: z + z.mT if rows == columns else z,
            lambda: jnp.stack([z, jnp.sin(z)], d.choice([0, 1, 2])).reshape(2, *z.shape).sum(0),
            lambda: jax.nn.logsumexp(jnp.stack([z, jnp.sin(z)]), 0),
            lambda: jnp.stack(jnp.unstack(z)[::-1]),
            lambda: jnp.einsum("bij,bc->cij", z, d.vector(batch * batch).reshape(batch, batch)),
            lambda: jax.jit(jnp.cos)(z),
        ]
    )()


def custom(z, d):
    return d.choice(
        [
            straight_through,
            with_backward(lambda x, g: 3 * g),
            with_backward(lambda x, g: jnp.clip(g, -0.01, 0.01)),
            with_backward(lambda x, g: g + 0.01 * jnp.tanh(x)),
            with_backward(lambda x, g: g / (0.1 + jnp.abs(g).sum(-1, keepdims=True))),
            with_backward(lambda x, g: g / (0.1 + jnp.abs(g).sum())),
            with_backward(lambda x, g: g * jnp.arange(x.shape[-2])[:, None] / 50),
            with_backward(lambda x, g: g - g.mean(-2, keepdims=True)),
            lambda z: clip_gradient(0.01 + 0 * d.arrays["floats"][0], z),
            lambda z: centred(z, d.arrays["floats"][0]),
            lambda z: z + with_backward(lambda x, g: jnp.tanh(g))(jnp.broadcast_to(z[:1], z.shape)),
        ]
    )(z)


STEPS = elementwise, cast, hide, hide, bias, bias, mix, resize, update, rearrange, custom, custom


def attend(z, d):
    values = d.vector(z.shape[-1] * 3).reshape(-1, 3)
    terms = jnp.exp(z - lax.stop_gradient(z).max(-1, keepdims=True))
    is_kept = jax.random.bernoulli(jax.random.key(1), 0.8, z.shape)
    return d.choice(
        [
            lambda: jax.nn.softmax(z) @ values,
            lambda: terms @ values / terms.sum(-1, keepdims=True),
            lambda: jnp.where(is_kept, jax.nn.softmax(z), 0) @ values,
            lambda: (jax.nn.softmax(z) * d.mask(z)) @ values,
            lambda: jnp.where(d.mask(z), jax.nn.softmax(z), 0) @ values,
            lambda: jnp.where(d.mask(z).all(-1, keepdims=True), 0, jax.nn.softmax(z) @ values),
            lambda: custom(jax.nn.softmax(z), d) @ values,
            lambda: jax.nn.softmax(z).mT @ d.vector(z.shape[-2] * 3).reshape(-1, 3),
        ]
    )()


def pick(z, d):
    (batch, rows, columns), logp = z.shape, jax.nn.log_softmax(jnp.maximum(z, -30))
    b, i = jnp.arange(batch)[:, None], jnp.arange(rows)
    labels, top = d.indices((batch, rows), columns), d.indices((batch, rows, 3), columns)
    return d.choice(
        [
            lambda: jnp.take_along_axis(logp, labels[..., None], -1).mean(),
            lambda: jnp.take_along_axis(logp, top, -1),
            lambda: logp[b, i, labels],
            lambda: logp[b[..., None], i[:, None], top],
            lambda: logp[0][i[:, None], top[0]].mean(),
            lambda: logp[:, i, labels[0]],
            lambda: logp[:, i[:-1], labels[0, 1:]],
            lambda: logp[:, i[::-1], labels[0]],
            lambda: logp[:, i % columns % rows, i % columns],
            lambda: logp.reshape(-1, columns)[jnp.arange(batch * rows), labels.ravel()].sum() / 99,
            lambda: logp.at[b, i, labels + 9].get(mode=d.choice(["clip", "fill"]), fill_value=1.0),
            lambda: (logp * jax.nn.one_hot(labels, columns)).sum(-1),
        ]
    )()


def statistic(z, d):
    axis, z = d.axis(), jnp.maximum(z, -30)
    # A ramp breaks the ties that masks make, where any one of them could get the gradient.
    i, j = d.positions(z)
    untied = z + 1e-3 * (j + i * 0.37)
    return d.choice(
        [
            lambda: jax.nn.logsumexp(z, axis),
            lambda: jax.nn.logsumexp(z, (-2, -1)),
            lambda: z.max(axis),
            lambda: z.max(),
            lambda: z.min((0, 2)),
            lambda: untied.argmax(axis).astype(z.dtype),
            lambda: lax.top_k(untied, 2)[0],
            lambda: jnp.sort(untied, axis).take(jnp.array([1]), axis),
            lambda: z.std(axis),
            lambda: (1 + z / 300).prod(axis),
            lambda: (z > -20).all(axis).astype(z.dtype),
            lambda: z[:, -1].mean(-1),
            lambda: z[:, :0].sum() + z[..., 3],
        ]
    )()


def random_program(seed):
    """A function of a dict of floats and a dict of integers, and those arguments."""
    sizes = random.Random(seed)
    rows, columns = sizes.choice([(67, 67), (64, 64), (71, 66), (66, 72)])

    def fn(floats, integers):
        d = Draw(seed, floats | integers)
        z = floats["q"] @ floats["k"].mT / 2
        earlier = [z]
        for _ in range(d.random.randrange(4)):
            z = d.choice(STEPS)(z, d)
            earlier.append(z)
        results = [d.choice([attend, pick])(z, d)]
        for _ in range(d.choice([0, 0, 1, 2])):
            results.append(d.choice([attend, pick, statistic, statistic])(d.choice(earlier), d))
        return results

    rng = np.random.default_rng(seed)
    floats = {
        "q": normal(seed, BATCH, rows, WIDTH),
        "k": normal(seed + 1, BATCH, columns, WIDTH),
        "floats": normal(seed + 2, 97),
        "table": normal(seed + 3, TABLE),
    }
    integers = {
        "ints": rng.integers(0, 1000, 97, np.int32),
        "documents": np.cumsum(rng.random(200) < 0.05, dtype=np.int32),
    }
    return fn, (floats, integers)


@contextlib.contextmanager
def small_thresholds():
    """Arrays of a few thousand elements count as large, and span several ragged blocks."""
    with tests.conftest.smaller_blocks(), contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(finding, "FEWEST_CLASSES", 32))
        for module in (finding, masks, seeds):
            stack.enter_context(mock.patch.object(module, "LARGE", 2**11))
        yield


def results_and_gradients(fn, floats, integers):
    results, backward = jax.vjp(lambda floats: fn(floats, integers), floats)
    waves = [jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape) for x in results]
    return results, backward(waves)


def check(seed, make=random_program):
    """Compare the fused program with the plain one, and say whether anything was fused."""
    fn, args = make(seed)
    with small_thresholds():
        fused = jf.stage(jf.fuse(fn), *args)
        if not any(op.primitive.name == "fused_operation" for op in fused.ops):
            return False
        replayed = lambda *args: fused(*jax.tree.leaves(args))
        # With no optimisation at all, as in the other tests, XLA 0.12.1 miscompiles some of these.
        options = {"xla_backend_optimization_level": 1}
        run = jax.jit(results_and_gradients, static_argnums=0, compiler_options=options)
        got, want = run(replayed, *args), run(fn, *args)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        scale = float(np.abs(theirs).max(initial=0, where=np.isfinite(theirs)))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * scale + 1e-5)
    return True


if __name__ == "__main__":
    check_seeds(check, "fused")
