"""JAX's opt-in hijax forms of its constructs."""

import contextlib
import dataclasses
import functools

import jax
import pytest
from jax import lax

import jaxform as jf
from tests.corpus import PROGRAMS
from tests.corpus.checks import in_contexts
from tests.helpers import Count, Swap, assert_close, inexact

CASES = {
    "jax_custom_vjp3": ["custom_vjp_basic", "custom_vjp_integer", "nested_vjp_inside"],
    "jax_custom_jvp3": ["custom_jvp_basic", "custom_jvp_symbolic_zeros", "library_activations"],
    "jax_remat3": ["remat_basic", "remat_named", "nested_vjp_inside"],
    "jax_scan3": ["scan_basic", "scan_nested", "scan_reverse_unroll"],
}


# In the others, the sine is inside a hijax primitive, which cannot return a state.
COUNTED = [
    ("jax_custom_jvp3", "library_activations"),
    *(("jax_remat3", n) for n in CASES["jax_remat3"]),
]
PAIRS = [(flag, n) for flag, names in CASES.items() if flag in jax.config.values for n in names]


@contextlib.contextmanager
def turned_on(flag):
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.fixture(params=PAIRS, ids="-".join)
def name(request):
    with turned_on(request.param[0]):
        yield request.param[1]


def test_transforms_stay_right(name):
    # JAX itself cannot yet differentiate or batch its new scan.
    whole = not name.startswith("scan")
    # Nor, in 0.10, batch a checkpoint's new name.
    batchable = whole and (name != "remat_named" or jax.__version_info__ >= (0, 11))
    program = dataclasses.replace(PROGRAMS[name](), differentiable=whole, batchable=batchable)
    expected = in_contexts(name, program, functools.partial(program.fn, marker=lax.cos))
    for transform in (Swap(), Swap().eager):
        assert_close(in_contexts(name, program, transform(program.fn)), expected, 2e-4)
    rounded = jf.autocast(program.fn, force="*")  # Its matmuls are too small to be rounded unasked.
    cast, plain = (in_contexts(name, program, f) for f in (rounded, program.fn))
    assert_close(inexact(cast), inexact(plain), 0.05)


def count(name):
    program = PROGRAMS[name]()
    return Count().with_state(program.fn)(0, *program.args)[1]


@pytest.mark.parametrize(("flag", "program"), [pair for pair in PAIRS if pair in COUNTED])
def test_state_is_counted_as_it_is_without_the_flag(flag, program):
    with turned_on(flag):
        counted = count(program)
    assert counted == count(program) > 0


@pytest.mark.parametrize(("flag", "program"), [pair for pair in PAIRS if pair not in COUNTED])
def test_state_is_refused_inside_a_hijax_primitive(flag, program):
    with turned_on(flag), pytest.raises(jf.UnsupportedError, match="cannot take extra operands"):
        count(program)
