"""Comparing a fused function with the plain one."""

import math
import re

import jax
import numpy as np

import jaxform as jf
from tests.amp.attention.checks import derivatives
from tests.helpers import types


def assert_rows_close(actual, expected, tolerance=1e-5):
    """A norm over a whole array would hide one wrong row."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = (np.atleast_1d(np.asarray(x, np.float64)) for x in (ours, theirs))
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        error, size = (np.linalg.norm(np.nan_to_num(x), axis=-1) for x in (ours - theirs, theirs))
        np.testing.assert_array_less(error, tolerance * (size + size.mean()) + 1e-30)


def assert_same_function(fn, args, tolerance=1e-5):
    """In its value, a gradient and a tangent. Arguments that are not floats come last."""
    assert {f.fused for f in fusions(fn, *args)} == {True}
    program, want = jf.stage(fn, *args), derivatives(fn, args)
    replayed = lambda *xs: program.unflatten(program(*jax.tree.leaves(xs)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = derivatives(jf.fuse(replayed), args)
    assert types(got) == types(want)
    assert_rows_close(got, want, tolerance)


def fusions(fn, *args):
    return jf.amp.explain(jf.fuse(fn), *args, trainable=()).fusions


def largest_array(fn, *args):
    """The most elements in any array of the function and its gradient, as a CPU compiles them."""
    text = jax.jit(jax.grad(fn)).lower(*args).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return max(math.prod(map(int, shape[:-1].split("x"))) for shape in shapes)
