import pytest

from jaxform.amp.attention import masked, native
from jaxform.amp.attention.kernel import Kernel
from tests.amp.attention.checks import use


@pytest.fixture
def plain_kernel(monkeypatch):
    """Take the path of a GPU, with the kernel's maths in plain JAX in the place of cuDNN."""
    use(monkeypatch, Kernel)


@pytest.fixture(params=["tiles", "kernel"])
def either_kernel(request):
    if request.param == "kernel":
        request.getfixturevalue("plain_kernel")


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(masked, "_LARGEST_BIAS", 0)
    monkeypatch.setattr(masked, "_SHORTEST_SIDE", 26)
    monkeypatch.setattr(native, "_LARGEST_TESTED", 2000)
