"""Autocast reaches into every construct, and keeps its rules."""

import pytest

import jaxform as jf
from tests.corpus import PROGRAMS
from tests.corpus.checks import in_contexts
from tests.helpers import every_matmul, inexact, lowered_matmuls, relative_error, types

# Every matmul here is in a solver or a kernel, is used exactly, or is hidden by a partitioner.
WIDE = {
    *("conjugate_gradients", "custom_linear_solve", "numpy_composites", "pallas_call"),
    *("partitioned", "partitioned_on_mesh"),
}
# A rounding error can carry this one across a jump.
DISCONTINUOUS = {"numpy_composites"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_close_to_float32(name):
    program = PROGRAMS[name]()
    # The corpus's matmuls contract three elements, which is too few to be rounded unasked.
    cast = jf.autocast(program.fn, force=() if name in WIDE else every_matmul)
    if name not in WIDE:
        assert "bf16" in lowered_matmuls(lambda x: cast(x, *program.args[1:]), program.args[0])
    actual, expected = (in_contexts(name, program, fn) for fn in (cast, program.fn))
    assert types(actual) == types(expected)
    for context in expected if name not in DISCONTINUOUS else ():
        assert relative_error(inexact(actual[context]), inexact(expected[context])) < 0.05
