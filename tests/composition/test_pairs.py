import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import sparse

import jaxform as jf
from jaxform.sparse import sparsify
from tests.composition.pairs import ENTRIES, ROUNDINGS, X, oracle, refusal, transformed
from tests.helpers import primitives, relative_error


@pytest.mark.filterwarnings("ignore:autocast's force pattern")  # A sparse product is no matmul.
@pytest.mark.parametrize("inner", ENTRIES)
@pytest.mark.parametrize("outer", ENTRIES)
def test_a_pair(inner, outer):
    fn = jax.jit(transformed(inner, outer))
    if reason := refusal(inner, outer):
        with pytest.raises(jf.UnsupportedError, match=reason.message):
            fn(X)
        return
    error = relative_error(fn(X), jax.jit(oracle(inner, outer))(X))
    # Autocast must have rounded the dense matmul, if there still is one, and no more than that.
    has_product = inner not in ("sparsify", "inverse") or outer == "fused"
    rounding = next((name for name in (inner, outer)[: 1 + has_product] if name in ROUNDINGS), None)
    low, high = ROUNDINGS.get(rounding, (0, 1e-5))
    assert low <= error < high


def test_sparsify_outside_a_gradient_that_only_multiplies():
    gradient = jax.grad(lambda m, v: (m @ v).sum(), 1)
    assert sparsify(gradient)(2 * sparse.eye(4), X).tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:autocast's force pattern")
@pytest.mark.parametrize("inner", ENTRIES)
def test_autocast_twice_adds_no_code(inner):
    # The program's matmul is too small to be rounded unasked. An inverse's is in a solver.
    cast = jf.autocast(dtype=jnp.float16, force=() if inner == "inverse" else "*")
    once = cast(transformed(inner))
    assert primitives(cast(once), X) == primitives(once, X)


def test_five_stacked_transforms_each_visit_an_operation_once():
    visits = []

    class Note(jf.Transform):
        level: int

        @jf.rule(jax.lax.atan_p)
        def atan(self, op, x):
            visits.append(self.level)
            return op(x)

    fn = functools.reduce(lambda fn, level: Note(level)(fn), range(5), transformed())
    assert primitives(fn, X) == primitives(transformed(), X)
    assert visits == [0, 1, 2, 3, 4]
