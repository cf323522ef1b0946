"""`python -m tests.unpad.networks` checks more seeds than these."""

import pytest

from . import networks


@pytest.mark.parametrize("seed", range(6))
def test_a_random_network_keeps_its_results_and_gradients(seed):
    was_unpadded = networks.check(seed)
    assert was_unpadded
