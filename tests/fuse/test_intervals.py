"""Interval arithmetic, against brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from jaxform._fuse.terms import intervals
from jaxform.axes.resizing import Equation

SPECIAL = [
    0.0,
    -0.0,
    np.nan,
    np.inf,
    -np.inf,
    1,
    -1,
    3,
    9,
    1e-50,
    1e-40,
    1e-6,
    7e4,
    -1e9,
    3e38,
    1e300,
]
# Each set of values is a block, and its least and greatest are the interval.
SETS, MEMBERS = 400, 3
CASTS = jnp.bool, jnp.int8, jnp.uint8, jnp.int32, jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn

OF_FLOATS = {
    name: getattr(lax, name)
    for name in "ceil erf exp floor log log1p logistic sqrt stop_gradient tanh".split()
}
OF_NUMBERS = {
    **{name: getattr(lax, name) for name in "abs neg sign square".split()},
    **{f"power_{n}": lambda x, n=n: lax.integer_pow(x, n) for n in (0, 3, 4)},
    **{f"to_{jnp.dtype(t).name}": lambda x, t=t: x.astype(t) for t in (*CASTS, jnp.float32)},
}
OF_PAIRS = {
    name: getattr(lax, name) for name in "add div eq ge gt le lt max min mul ne rem sub".split()
}
OF_BITS = {"and": lax.bitwise_and, "or": lax.bitwise_or}
FLOATS, INTEGERS = ["float64", "float32", "bfloat16", "float16"], ["int64", "int32", "int8"]
CASES = [
    *((name, fn, [t]) for name, fn in OF_FLOATS.items() for t in FLOATS),
    *((name, fn, [t]) for name, fn in OF_NUMBERS.items() for t in FLOATS + INTEGERS),
    *((name, fn, [t, t]) for name, fn in OF_PAIRS.items() for t in [*FLOATS, *INTEGERS, "uint8"]),
    *((name, fn, [t, t]) for name, fn in OF_BITS.items() for t in ("bool", "int8")),
    *(("not", lax.bitwise_not, [t]) for t in ("bool", "int8")),
    *(("clamp", lax.clamp, [t] * 3) for t in ("float32", "int32")),
    *(("select", lax.select_n, [t, "float32", "float32"]) for t in ("bool", "int32")),
]


def draw(rng, dtype):
    """Half the sets are numbers that lie close together, and the rest have special ones."""
    near = rng.choice([0, 1, 5, -5, 120, 2**24, 2**31], (SETS, 1)) + rng.normal(
        size=(SETS, MEMBERS)
    )
    special = rng.choice(SPECIAL, (SETS, MEMBERS)) * rng.choice([1, -1], (SETS, 1))
    is_special = (rng.random((SETS, 1)) < 0.5) & (rng.random((SETS, MEMBERS)) < 0.7)
    values = jnp.asarray(np.where(is_special, special, near))
    return values > 0.5 if dtype == "bool" else values.astype(dtype)


def check(fn, dtypes, seed):
    """How many of the sets got a finite bound. Every result must lie within its bound."""
    rng = np.random.default_rng(seed)
    sets = [draw(rng, dtype) for dtype in dtypes]
    ops = jf.stage(fn, *sets).ops
    if not ops:  # It is a cast to the same dtype.
        return SETS
    (op,) = ops
    working = jnp.float64 if "float64" in dtypes else jnp.float32

    @jax.jit
    def bounds_and_results(*sets):
        operands = []
        for x in sets:
            wide = x.astype(working)
            operands.append(
                intervals.held_in(x.dtype, intervals.Interval(wide.min(1), wide.max(1)))
            )
        bounds = intervals.of_result(Equation.of(op), op.out_types[0].dtype, operands)
        choices = np.array([*itertools.product(range(MEMBERS), repeat=len(sets))]).T
        return bounds, fn(*(x[:, chosen] for x, chosen in zip(sets, choices, strict=True)))

    bounds, results = bounds_and_results(*sets)
    low, high = (np.broadcast_to(np.asarray(end, np.float64), SETS)[:, None] for end in bounds)
    results = np.asarray(results).astype(np.float64)
    is_held = (np.isnan(low) & np.isnan(high)) | ((low <= results) & (results <= high))
    wrong = np.flatnonzero(~is_held.all(1))[:1]
    assert not len(wrong), ([x[wrong] for x in sets], low[wrong], high[wrong], results[wrong])
    return np.isfinite(high).sum()


@pytest.mark.parametrize("name", dict.fromkeys(name for name, _, _ in CASES))
def test_an_interval_holds_every_result(name):
    with jax.enable_x64():
        bounded = [check(fn, dtypes, seed=0) for each, fn, dtypes in CASES if each == name]
    is_left_unknown = name in ("power_0", "to_float8_e4m3fn")
    assert is_left_unknown or max(bounded) > SETS / 10


def test_every_rule_is_checked():
    with jax.enable_x64():
        programs = (jf.stage(fn, *(jnp.ones(2, t) for t in dtypes)) for _, fn, dtypes in CASES)
        checked = {op.primitive.name for program in programs for op in program.ops}
    assert checked == set(intervals._RULES)
