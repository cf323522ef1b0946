"""A few of the random programs in `programs.py`."""

import pytest

from tests.fuse import programs


@pytest.mark.parametrize("first", range(0, 24, 4))
def test_a_random_program_is_the_same_when_fused(first):
    were_fused = [programs.check(seed) for seed in range(first, first + 4)]
    assert any(were_fused)
