import pytest

from tests.support.kernels import library_for, sets_under_test


@pytest.fixture(scope="session", params=sets_under_test())
def library(request):
    return library_for(request.param)


@pytest.fixture(scope="session", params=[name for name in sets_under_test() if name != "neon"])
def multiplier(request):
    """Arm keeps llama.cpp's matrix kernels."""
    return library_for(request.param)
