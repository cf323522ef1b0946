import pytest

from jaxform.amp.attention import operations, reference


@pytest.fixture
def plain_kernel(monkeypatch):
    """Take the path of a GPU, with the kernel's maths in plain JAX in the place of cuDNN."""
    monkeypatch.setattr(operations, "kernel_for", lambda platform: reference.Kernel)


@pytest.fixture(params=["tiles", "kernel"])
def either_kernel(request):
    if request.param == "kernel":
        request.getfixturevalue("plain_kernel")
