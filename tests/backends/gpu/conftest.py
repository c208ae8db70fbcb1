import pytest
from backends.gpu.host_cuda import counter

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
    """host_cuda's driver, which is set going again after a test that has stopped it."""
    if not hasattr(request.config, "host_cuda"):
        pytest.skip("test_cuda_on_host.py runs this, in a process with the stand-in driver")
    yield request.config.host_cuda
    counter("is_stopped").value = 0


@pytest.fixture
def device(request, cuda):
    """The name of PyTorch's device for tensors that take the CUDA path, on a GPU or on the stand-in."""
    pytest.importorskip("torch.nn")
    import torch

    if hasattr(request.config, "host_cuda"):
        from backends.gpu.host_cuda.tensors import cpu_tensors_as_cuda

        with cpu_tensors_as_cuda():
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("this build of PyTorch has no CUDA device")
