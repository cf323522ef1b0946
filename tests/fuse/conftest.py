import pytest


@pytest.fixture(autouse=True)
def _always_small_blocks(small_blocks):
    pass
