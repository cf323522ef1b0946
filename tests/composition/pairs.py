"""Each transform, with its oracle: the same program, rewritten by hand and wrapped in plain JAX."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify, sparse
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import harvest, invert
from jaxform.sparse import sparsify
from tests.helpers import Halves, mesh, normal

X = jnp.array([0.2, -0.15, 0.1, 0.25])
W = jnp.eye(4) + normal(0, 4, 4) / 8
TOKENS, WORDS = normal(1, 64, 4) / 2, normal(2, 4, 256)
STAGES = {"atan": lax.atan, "asinh": lax.asinh, "atanh": lax.atanh, "erf": lax.erf}


def program(x, shifts, atan, asinh, atanh, erf):
    """It is invertible, keeps zeros until its matmul, and has a primitive for each user's rule."""
    h = lax.scan(lambda h, _: (asinh(atan(h)), None), x, length=2)[0] @ W
    return jax.jit(lambda h: erf(atanh(h)) + shifts())(h)


def sown():
    return sum(harvest.sow(jnp.float32(0), tag=tag, name="shift") for tag in (0, 1))


def scaling(*primitives):
    """A transform that scales a primitive, and its inverse, by its gain."""

    class Scale(jf.Transform):
        gain: float

        @jf.rule(*primitives)
        def scale(self, op, x):
            return self.gain * op(x)

    return Scale


class Stateful(jf.Transform):
    @jf.rule(lax.atanh_p, lax.tanh_p)
    def scale(self, op, x):
        op.state = {**op.state, "calls": op.state["calls"] + 1}
        return op.state["gain"] * op(x)

    def merge_shards(self, before, after, axes):
        return {**after, "calls": lax.pmax(after["calls"], axes)}


def stateful(fn, _):
    def run(x):
        y, state = Stateful().with_state(fn)({"gain": 1.125, "calls": 0}, x)
        return y * state["calls"]  # It must be 1.

    return run


class Boxed(jf.Transform):
    @jf.rule(lax.erf_p, lax.erf_inv_p)
    def scale(self, op, x):
        half = 0.625 * op(x)
        return Halves(half, half)


def planting(fn, position):
    return functools.partial(harvest.plant(fn, tag=position), {"shift": 0.05})


def on_sparse_input(fn, _):
    def run(x):
        return sparse.todense(run.on_sparse(sparse.BCOO((x, jnp.arange(4)[:, None]), shape=(4,))))

    run.on_sparse = sparsify(getattr(fn, "on_sparse", fn))
    return run


def on_shards(fn, _):
    sharded = functools.partial(jax.shard_map, in_specs=P(), out_specs=P())
    if hasattr(fn, "on_shard"):  # Each of two needs an axis of its own.
        grid = jax.make_mesh((2, 2), ("i", "j"), (jax.sharding.AxisType.Auto,) * 2)
        return sharded(sharded(fn.on_shard, axis_names={"j"}), mesh=grid, axis_names={"i"})
    run = sharded(fn, mesh=mesh(2))
    run.on_shard = fn
    return run


def rewriting(fn, _):
    patterns = [jf.Pattern(f, X, replace=lambda x, f=f: 1.0625 * f(x)) for f in (lax.atan, lax.tan)]
    return jf.rewrite(fn, *(pattern for pattern in patterns if pattern.find(fn, X)))


def attending(fn):
    """The result goes on through attention and a cross-entropy, for autocast to fuse."""

    def run(x):
        h = TOKENS + (y := fn(x))
        h = jax.nn.softmax(h @ h.T) @ h
        return y + (h[0] - jax.nn.log_softmax(h @ WORDS)[jnp.arange(64), jnp.arange(64)].mean() / 8)

    return run


def by_newton(fn):
    def improve(y, x):
        return x - jnp.linalg.solve(jax.jacfwd(fn)(x), fn(x) - y)

    def undo(y):
        x = lax.stop_gradient(lax.fori_loop(0, 8, lambda _, x: improve(y, x), 0 * y))
        return improve(y, x)

    return undo


@dataclasses.dataclass(frozen=True)
class Entry:
    """`apply(fn, position)` transforms. The oracle scales a stage, adds a shift, and `wrap`s."""

    apply: Callable
    wrap: Callable = lambda fn: fn
    stage: str | None = None
    gain: float = 1.0
    shift: float = 0.0


def of(transform, **oracle):
    return Entry(lambda fn, _: transform(fn), **oracle)


def plain(transform):
    return of(transform, wrap=transform)


ENTRIES = {
    "staged": of(scaling(lax.atan_p, lax.tan_p)(1.125), stage="atan", gain=1.125),
    "eager": of(scaling(lax.asinh_p, lax.sinh_p)(0.875).eager, stage="asinh", gain=0.875),
    "stateful": Entry(stateful, stage="atanh", gain=1.125),
    "boxed": of(Boxed(), stage="erf", gain=1.25),
    "autocast": of(jf.autocast(dtype=jnp.float16, force="*")),
    "fused": of(lambda fn: jf.autocast(attending(fn), jnp.float16, force="*"), wrap=attending),
    "FP8": of(jf.autocast(dtype=jnp.float8_e4m3fn, force="*")),
    "rewrite": Entry(rewriting, stage="atan", gain=1.0625),
    "simplify": of(jf.simplify),
    "harvest": Entry(planting, shift=0.05),
    "sparsify": Entry(on_sparse_input),
    "inverse": of(invert.inverse, wrap=by_newton),
    "jit": plain(jax.jit),
    "vmap": plain(lambda f: lambda x: jax.vmap(f)(x[None])[0]),
    "grad": plain(lambda f: jax.grad(lambda x: jnp.sum(f(x) ** 2) / 2)),
    "jvp": plain(lambda f: lambda x: jax.jvp(f, (x,), (x,))[1]),
    "checkpoint": plain(jax.checkpoint),
    "shard_map": Entry(on_shards),
    "checkify": of(lambda f: lambda x: checkify.checkify(f, checkify.float_checks)(x)[1]),
}
# The least and the greatest error of those that round the matmul.
ROUNDINGS = {"autocast": (1e-5, 2e-3), "fused": (1e-5, 2e-3), "FP8": (2e-3, 0.1)}
INSPECTIONS = ("walk", "explain", "cost", "draw", "ranges", "find_nans", "save", "to_onnx")


def transformed(*names):
    """The program under these transforms, from the innermost out."""
    fn = lambda x: program(x, sown, **STAGES)
    for position, name in enumerate(names):
        fn = ENTRIES[name].apply(fn, position)
    return fn


def scaled(stage, gain, inner):
    """A rule sees the program that the transform inside it made."""
    if inner in ("grad", "jvp"):  # The derivative's formula does not hold the primitive.
        return lambda x: stage(x) + lax.stop_gradient((gain - 1) * stage(x))
    if inner == "inverse":  # To scale the inverse's result is to divide the argument.
        return lambda x: stage(x / gain)
    return lambda x: gain * stage(x)


def oracle(*names):
    stages, entries = dict(STAGES), [ENTRIES[name] for name in names]
    for entry, inner in zip(entries, (None, *names), strict=False):
        if entry.stage:
            stages[entry.stage] = scaled(stages[entry.stage], entry.gain, inner)
    fn = lambda x: program(x, lambda: sum(entry.shift for entry in entries), **stages)
    return functools.reduce(lambda fn, entry: entry.wrap(fn), entries, fn)


@dataclasses.dataclass(frozen=True)
class Reason:
    outer: str
    inners: tuple[str, ...]
    message: str
    why: str


REASONS = (
    Reason(
        "sparsify",
        ("FP8", "inverse", "grad", "jvp", "checkify"),
        "would fill in the zeros",
        "These do arithmetic that can fill in the zeros of a sparse array, such as `1 + x * x`. "
        "Put `sparsify` inside. Where they only multiply, as in the gradient of `m @ v`, it works.",
    ),
    Reason(
        "inverse",
        ("fused", "FP8", "grad", "jvp"),
        "of its operands are unknown",
        "These multiply terms that each depend on the unknown argument, and `inverse` "
        "does not solve equations. Give the function a `custom_inverse`.",
    ),
    Reason(
        "inverse",
        ("sparsify", "shard_map"),
        r"(?s)it cannot be undone.*pairs\.py",
        "JAX's sparse operations and `shard_map` have no inverse rule. Invert first, and transform "
        "the result.",
    ),
    Reason(
        "to_onnx",
        ("FP8", "sparsify", "inverse", "shard_map"),
        r"cannot be converted to ONNX:\n.*(float8|bcoo_|lu at|shard_map at)",
        "ONNX has no sparse or FP8 arithmetic, no device mesh, and no linear solve, which this "
        "inverse needs. An inverse made of supported primitives converts.",
    ),
)


def refusal(inner, outer):
    return next((r for r in REASONS if r.outer == outer and inner in r.inners), None)
