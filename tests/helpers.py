"""Transforms and measures that many tests use."""

import inspect
import math
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxform as jf


class Swap(jf.Transform):
    """`sin` becomes `cos`."""

    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        return lax.cos(x)


class Count(jf.Transform):
    """Counts the elements that `sin` is applied to."""

    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        op.state = op.state + x.size
        return op(x)

    def merge_shards(self, before, after, axes):
        return before + lax.psum(after - before, axes)


class Halves(jf.Box):
    left: jax.Array
    right: jax.Array

    def materialize(self):
        return self.left + self.right


class SwapBoxed(jf.Transform):
    """`sin` becomes `cos`, in a box."""

    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        half = 0.5 * lax.cos(jf.materialize(x))
        return Halves(half, half)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def every_matmul(op):
    """For `force`, in a test of rounding whose matmuls are too small to be rounded unasked."""
    return True


def mesh(size=4, kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((size,), ("i",), axis_types=(kind,), devices=jax.devices()[:size])


def here():
    """The number of the calling line."""
    return inspect.currentframe().f_back.f_lineno


def types(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(x), jnp.result_type(x)) for x in leaves]


def inexact(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]


def relative_error(actual, expected):
    """The relative L2 error over all leaves. It is infinite if anything is not finite."""
    error = size = 0.0
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = (np.asarray(x, complex if np.iscomplexobj(x) else float) for x in pair)
        if not np.isfinite(got).all():
            return math.inf
        error, size = error + np.sum(np.abs(got - want) ** 2), size + np.sum(np.abs(want) ** 2)
    return math.sqrt(error / max(size, 1e-60))


def assert_close(actual, expected, tolerance=1e-5):
    assert types(actual) == types(expected)
    assert relative_error(actual, expected) <= tolerance


_FUNCTION = re.compile(r"func\.func \w+ @(\"[^\"]*\"|[\w.]+)")
_CALL = re.compile(r"(?:(?<!custom_)call|decomposition =) @(\"[^\"]*\"|[\w.]+)")
_MATMUL = re.compile(
    r"(?:stablehlo\.dot_general|stablehlo\.convolution|chlo\.ragged_dot).*"
    r": \(tensor<([^>]*)>, tensor<([^>]*)>"
)


def lowered_matmuls(fn, *args):
    """The operand dtype of each matmul that `fn` lowers to, such as "bf16", or "bf16/f32"."""
    _, *named = _FUNCTION.split(jax.jit(fn).lower(*args).as_text())
    functions = dict(zip(named[::2], named[1::2], strict=True))

    def in_function(name):
        """A function that is called twice counts twice."""
        for line in functions[name].splitlines():
            if call := _CALL.search(line):
                yield from in_function(call[1])
            elif matmul := _MATMUL.search(line):
                yield "/".join(dict.fromkeys(x.rpartition("x")[2] for x in matmul.groups()))

    return [*in_function("main")]


def primitives(fn, *args):
    return [op.primitive.name for op in jf.walk(fn, *args)]


def check_seeds(check, rewritten):
    """Check the command line's range of seeds. `check` says if a seed's program was `rewritten`."""
    outcomes = []
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes.append(check(seed))
        except Exception:
            outcomes.append(None)
            print(f"Seed {seed} failed.\n{traceback.format_exc(-4)}", flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    print(f"{outcomes.count(True)} {rewritten}, {outcomes.count(False)} left as written, ", end="")
    print(f"{outcomes.count(None)} failed")
    sys.exit(None in outcomes)
