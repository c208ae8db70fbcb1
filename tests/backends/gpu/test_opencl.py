"""pyopencl arrays, and what an OpenCL device may lack."""

from types import SimpleNamespace

import numpy as np
import pytest
from backends.gpu.families import numbers

import poolkit as pk
from poolkit.arrays.opencl import OpenClDevice
from poolkit.backends.gpu.program import Limits
from poolkit.backends.gpu.runtime import opencl
from poolkit.backends.gpu.runtime.runner import GroupTooLarge
from poolkit.dispatch.cache import forget_plans

cl = pytest.importorskip("pyopencl")
to_device = pytest.importorskip("pyopencl.array").to_device

X = numbers(6, 8)
POOLED = X.reshape(6, 4, 2).max(axis=2)


@pytest.fixture
def runtime(queue):
    forget_plans()
    yield opencl.runtime_for((queue.context, queue.device))
    forget_plans()


def test_a_result_is_a_pyopencl_array_on_the_same_queue(queue):
    own = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    gate, x = cl.UserEvent(queue.context), to_device(own, 0 * X)
    x.add_event(cl.enqueue_copy(own, x.data, X, is_blocking=False, wait_for=[gate]))
    result = pk.max_pool(x, 2, axes=1)  # must neither wait for the gate nor run before it opens
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert (type(result), result.queue) == (type(x), own)
    assert np.array_equal(result.get(), POOLED)


def test_views_are_read_and_written_in_place_even_where_they_overlap(queue):
    x, expected = to_device(queue, X), X.copy()
    expected[:5, 1:4] = X[:0:-1, 1:7].reshape(5, 3, 2).max(axis=2)
    out = x[:5, 1:4]
    assert pk.max_pool(x[:0:-1, 1:7], 2, axes=1, out=out) is out
    out.finish()
    assert np.array_equal(x.get(), expected)


def test_a_gather_into_its_own_table_copies_only_the_result(queue, monkeypatch):
    table, shapes, empty = to_device(queue, X), [], OpenClDevice.empty
    monkeypatch.setattr(OpenClDevice, "empty", lambda *given: shapes.append(given[1]) or empty(*given))
    pk.gather(table, to_device(queue, np.array([5, 4])), out=table[4:]).finish()
    assert np.array_equal(table.get(), X[[0, 1, 2, 3, 5, 4]])
    assert X.shape not in shapes


def test_a_bad_id_in_device_memory_is_named(queue):
    with pytest.raises(IndexError, match=r"ids\[1\] is 6"):
        pk.gather(to_device(queue, X), to_device(queue, np.array([0, 0, 6, 1]))[1:])


def test_arrays_from_elsewhere_are_refused(queue):
    x, other = to_device(queue, X), cl.CommandQueue(cl.Context([queue.device]))
    with pytest.raises(ValueError, match="one device and framework"):
        pk.gather(x, to_device(other, np.arange(2)))
    with pytest.raises(ValueError, match="host memory"):
        pk.max_pool(x, 2, axes=1, out=POOLED.copy())
    with pytest.raises(ValueError, match="with_queue"):
        pk.max_pool(x.with_queue(None), 2, axes=1)


def test_explain_follows_the_array(queue):
    explanation = pk.explain(pk.max_pool, to_device(queue, X), 2, axes=1)
    assert explanation.backend == "opencl" and "__kernel" in explanation.source


def test_float64_is_refused_where_the_device_lacks_it(queue, runtime, monkeypatch):
    monkeypatch.setattr(runtime, "has_float64", False)
    with pytest.raises(TypeError, match="has no float64"):
        pk.max_pool(to_device(queue, X.astype(np.float64)), 2, axes=1)
    assert np.array_equal(pk.max_pool(to_device(queue, X), 2, axes=1).get(), POOLED)


def test_an_allocation_past_the_devices_limit_is_refused(queue):
    with pytest.raises(MemoryError, match="in one buffer"):
        OpenClDevice(queue).empty((queue.device.max_mem_alloc_size + 1,), (1,), np.dtype(np.uint8))


def test_limits_come_from_the_device():
    device = SimpleNamespace(max_work_group_size=192, max_work_item_sizes=[192, 1, 1], local_mem_size=16384)
    assert opencl.limits_of(device) == Limits(128, 16384 - opencl.RESERVED_LOCAL_BYTES, 0)


def test_a_block_shrinks_until_the_devices_compiler_accepts_it(queue, runtime, monkeypatch):
    build, tried = runtime.kernel, []

    def kernel(launch):
        tried.append(launch.threads)
        if launch.threads > 64:
            raise GroupTooLarge
        return build(launch)

    monkeypatch.setattr(runtime, "kernel", kernel)
    assert np.array_equal(pk.max_pool(to_device(queue, X), 2, axes=1).get(), POOLED)
    assert tried == [256, 128, 64]
