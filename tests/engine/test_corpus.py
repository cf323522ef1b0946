"""Every construct, against the program that was rewritten by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxform as jf
from tests.corpus import EVENTS, PROGRAMS
from tests.corpus.checks import SEALED, in_contexts
from tests.helpers import Count, Swap, SwapBoxed, assert_close

TOLERANCE = 2e-4


@pytest.mark.parametrize("name", PROGRAMS)
def test_sin_becomes_cos(name):
    program = PROGRAMS[name]()
    expected = in_contexts(name, program, functools.partial(program.fn, marker=lax.cos))
    for transformed in (Swap()(program.fn), Swap().eager(program.fn), SwapBoxed()(program.fn)):
        for context, actual in in_contexts(name, program, transformed).items():
            assert_close(actual, expected[context], TOLERANCE)
    assert_close(Swap().eager(program.fn)(*program.args), expected["value"], TOLERANCE)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in SEALED])
def test_state_counts_what_really_ran(name):
    program, sizes = PROGRAMS[name](), []

    def marker(x):
        jax.debug.callback(lambda value: sizes.append(np.size(value)), x)
        return lax.sin(x)

    expected = jax.block_until_ready(program.fn(*program.args, marker=marker))
    jax.effects_barrier()
    for eager in (False, True):
        out, count = Count().with_state(program.fn, eager=eager)(jnp.int32(0), *program.args)
        assert count == sum(sizes)
        assert_close(out, expected, TOLERANCE)


@pytest.mark.parametrize(
    "name", [name for name in PROGRAMS if name.startswith(("custom_jvp", "custom_vjp", "nested"))]
)
def test_state_leaves_custom_derivatives_intact(name):
    program = PROGRAMS[name]()
    counted = Count().with_state(program.fn)
    actual = in_contexts(name, program, lambda *args: counted(0, *args)[0])
    assert_close(actual, in_contexts(name, program, program.fn), TOLERANCE)


@pytest.mark.parametrize("name", sorted(SEALED))
def test_a_sealed_body_refuses_state_that_changes(name):
    program = PROGRAMS[name]()
    with pytest.raises(jf.UnsupportedError, match="cannot take extra operands or results"):
        jax.eval_shape(lambda: Count().with_state(program.fn)(0, *program.args))


@pytest.mark.parametrize("name", ["debug_callback_ordered", "io_callback_ordered"])
@pytest.mark.parametrize("transform", [Swap(), Swap().eager])
def test_effects_happen_once_and_in_order(name, transform):
    def events(fn):
        EVENTS.clear()
        jax.block_until_ready(fn(*program.args))
        jax.effects_barrier()
        return [*zip(*EVENTS, strict=True)]

    program = PROGRAMS[name]()
    labels, values = events(functools.partial(program.fn, marker=lax.cos))
    assert events(transform(program.fn)) == [labels, pytest.approx(values)]
