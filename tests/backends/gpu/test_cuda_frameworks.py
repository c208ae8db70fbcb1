"""PyTorch and CuPy on a real CUDA device. scripts/check_gpu.py runs these; without a device they skip."""

import subprocess
import sys

import numpy as np
import pytest
from backends.gpu.families import numbers

import poolkit as pk


@pytest.fixture
def torch(cuda):
    pytest.importorskip("torch.nn")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA device")
    return torch


def test_work_follows_pytorchs_current_stream_on_every_device(torch):
    for ordinal in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(ordinal)):
            x = torch.zeros(2**24, device=ordinal)
            for _ in range(50):
                x += 1  # still running when the pool is launched
            assert pk.min_pool(x, axes=0).item() == 50


def test_pytorch_reports_its_own_lack_of_memory(torch):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        pk.max_pool(torch.zeros(2, device="cuda").expand(2**38, 2), 2, axes=1)


def test_offsets_past_two_to_the_31(torch):
    x = torch.zeros(33, 1, 8192, 8192, dtype=torch.uint8, device="cuda")
    x[-1, 0, -1, -1] = 7
    pooled, indices = pk.max_pool(x, (2, 2), return_indices=True)
    assert (pooled.sum().item(), indices[-1, 0, -1, -1].item()) == (7, 2**26 - 1)


BAD_ID = """
import torch, poolkit.torch
table, ids = torch.ones(4, 4, device="cuda"), torch.tensor([4], device="cuda")
poolkit.torch.functional.embedding(ids, table)
print("queued", flush=True)
torch.cuda.synchronize()
"""


def test_a_bad_id_stops_the_device_and_says_why(torch):
    done = subprocess.run([sys.executable, "-c", BAD_ID], capture_output=True, text=True, check=False)
    assert done.returncode and "queued" in done.stdout
    assert "poolkit: an id" in done.stdout + done.stderr


def test_reduce_overhead_replays_poolkits_functions_and_converted_layers(torch):
    import poolkit.torch

    embedding = poolkit.torch.convert(torch.nn.Embedding(90, 16, device="cuda"))

    def loss(ids):
        return pk.max_pool(embedding(ids) + pk.gather(embedding.weight, ids), 2).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for _ in range(4):  # warmed up, recorded, replayed
        ids = torch.randint(90, (600,), device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        found, expected = (torch.autograd.grad(f(ids), embedding.weight)[0].clone() for f in (compiled, loss))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_cupy_runs_the_table_operations_and_captures_them(cuda):
    cupy = pytest.importorskip("cupy")
    table, ids = cupy.zeros((9, 4), "float32"), cupy.asarray([1, 1, 8])
    rows = pk.gather(table + 1, ids)
    pk.scatter(table, ids, rows)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        pk.gather(table, ids, out=rows)
        stream.begin_capture()
        pk.gather(table, ids, out=rows)
        graph = stream.end_capture()
        table += 1
        graph.launch(stream)
        assert rows.get()[:, 0].tolist() == [3, 3, 2]


def test_cupy_arrays_stay_cupys_and_use_its_stream(cuda):
    cupy = pytest.importorskip("cupy")
    host = numbers(6, 8, 10)
    with cupy.cuda.Stream(non_blocking=True):
        result = pk.max_pool(cupy.asarray(host)[::-1].transpose(2, 0, 1), (2, 2))
        assert isinstance(result, cupy.ndarray)
        assert np.array_equal(result.get(), pk.max_pool(host[::-1].transpose(2, 0, 1), (2, 2)))


def test_a_result_without_a_framework_can_be_taken_by_any(torch):
    class Interface:
        x = torch.arange(8.0, device="cuda")
        __cuda_array_interface__ = x.__cuda_array_interface__

    result = pk.max_pool(Interface(), 2)
    assert (
        torch.from_dlpack(result).tolist() == torch.as_tensor(result, device="cuda").tolist() == [1, 3, 5, 7]
    )
