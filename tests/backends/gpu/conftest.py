import pytest

import poolkit as pk


def require(backend):
    try:
        with pk.use_backend(backend):
            return backend
    except RuntimeError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request):
    """The name of each GPU back end that can run here."""
    return require(request.param)


@pytest.fixture
def queue():
    require("opencl")
    from poolkit.arrays.opencl import default_device

    return default_device().queue


@pytest.fixture
def cuda():
    """Skips without a driver, real or not."""
    require("cuda")


@pytest.fixture
def stand_in(request):
    """The counters of host_cuda's driver."""
    if not hasattr(request.config, "host_cuda"):
        pytest.skip("test_cuda_on_host.py runs this, in a process with the stand-in driver")
    return request.config.host_cuda
