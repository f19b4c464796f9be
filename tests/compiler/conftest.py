import functools

import pytest

import tinygrad_mlp as tm


@pytest.fixture(params=["numpy", "native"], scope="session")
def jit(request):
    return functools.partial(tm.jit, backend=request.param)
