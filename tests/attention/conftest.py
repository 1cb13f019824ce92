import pytest

from tests.attention.problems import AMPERE, CPU, HOPPER


@pytest.fixture(params=[CPU, HOPPER, AMPERE])
def backend(request):
    return request.param


@pytest.fixture(params=[HOPPER, AMPERE])
def kernel(request):
    """A backend on the GPU."""
    return request.param
