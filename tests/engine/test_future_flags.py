"""JAX's opt-in hijax forms of its constructs: each case is right or refused."""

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


@pytest.fixture(
    params=[(flag, n) for flag, names in CASES.items() if flag in jax.config.values for n in names],
    ids="-".join,
)
def name(request):
    flag, name = request.param
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    yield name
    jax.config.update(flag, before)


def test_transforms_stay_right(name):
    # JAX itself cannot yet differentiate or batch its new scan.
    whole = not name.startswith("scan")
    # Nor, in 0.10, batch a checkpoint's new name.
    batchable = whole and (name != "remat_named" or jax.__version_info__ >= (0, 11))
    program = dataclasses.replace(PROGRAMS[name](), differentiable=whole, batchable=batchable)
    expected = in_contexts(name, program, functools.partial(program.fn, marker=lax.cos))
    for transform in (Swap(), Swap().eager):
        assert_close(in_contexts(name, program, transform(program.fn)), expected, 2e-4)
    cast, plain = (in_contexts(name, program, f) for f in (jf.autocast(program.fn), program.fn))
    assert_close(inexact(cast), inexact(plain), 0.05)


def test_state_is_counted_or_refused(name):
    program = PROGRAMS[name]()
    try:
        outcome = Count().with_state(program.fn)(0, *program.args)[1] > 0
    except jf.UnsupportedError as error:
        outcome = "no room" in str(error)
    assert outcome
