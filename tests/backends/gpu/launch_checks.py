"""The launch code, through the real cuda-bindings. test_cuda_on_host.py runs these on the stand-in driver."""

import contextlib
import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from backends.gpu.families import numbers, skewed_ids
from backends.gpu.host_cuda import counter

import poolkit as pk
from poolkit.api.update import update
from poolkit.arrays.cuda import driver, frameworks
from poolkit.arrays.cuda.foreign import CudaArray, adopt, driver_device
from poolkit.backends.gpu import describe_devices
from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.formulas.emitter import I64

X = numbers(5, 8)
POOLED = X.reshape(5, 4, 2).max(axis=2)
IDS = np.array([4, 0, 0, 2])


def pool(x, **options):
    return pk.max_pool(x, 2, axes=1, **options)


def new_stream(flags=1):
    with driver.on_device(0):
        return int(driver.call("cuStreamCreate", flags))


def upload(array, stream=driver.LEGACY_STREAM, ordinal=0):
    return replace(driver_device(ordinal).upload(array), stream=stream)


def download(array):
    return driver_device(array.device).download(array)


@contextlib.contextmanager
def capturing(stream):
    """Gives a function that replays the graph, once the block has ended."""
    with driver.on_device(0):
        driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(0))

    def replay():
        with driver.on_device(0):
            driver.call("cuGraphLaunch", int(graph), stream)

    try:
        yield replay
    finally:
        with driver.on_device(0):
            graph = driver.call("cuStreamEndCapture", stream)


def test_devices_are_listed():
    assert describe_devices()["cuda"] == ["Host 0 (sm_90, 8 GiB)", "Host 1 (sm_90, 8 GiB)"]


def test_work_goes_to_the_arrays_device_and_the_current_one_is_restored(stand_in):
    x = upload(X, ordinal=1)
    with driver.on_device(0):
        result = pool(x)
        assert driver.current_device() == 0
    assert counter("last_device").value == result.device == 1
    assert np.array_equal(download(result), POOLED)
    assert int(driver.call("cuCtxGetCurrent")) == 0


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="CUDA device 1"):
        pk.gather(upload(X), upload(IDS, ordinal=1))


def test_work_runs_on_the_arrays_stream_without_waiting(stand_in):
    stream = new_stream()
    x, ids, waits = upload(X, stream), upload(IDS), counter("waits").value
    result = pk.gather(pool(x), ids, invalid="skip")
    pool(x)
    assert (counter("last_stream").value, counter("waits").value) == (stream, waits)
    assert np.array_equal(download(result), POOLED[IDS])  # read on another stream than the first kernel's


def test_a_bad_id_is_reported_before_the_table_changes_and_later_calls_work():
    table, rows = upload(X), upload(X[:4])
    with pytest.raises(IndexError, match=r"ids\[1\] is 5"):
        pk.scatter(table, upload(np.array([0, 5, 1, 1])), rows)
    assert np.array_equal(download(table), X)
    expected = X.copy()
    np.add.at(expected, IDS, X[:4])
    assert pk.scatter(table, upload(IDS), rows) is table
    assert np.array_equal(download(table), expected)


def test_a_graph_replays_with_new_data_and_a_bad_id_then_stops_the_device(stand_in):
    stream = new_stream()
    x, ids, offsets, out = (upload(a, stream) for a in (X, IDS, np.array([0, 1, 4]), np.zeros((2, 8), "f4")))
    with capturing(stream) as replay:
        pk.gather_pool(x, ids, offsets, out=out)
    assert not download(out).any()
    driver_device(0).write(x, (2 * X).view(np.uint8))
    replay()
    assert np.array_equal(download(out), 2 * np.stack([X[4], X[IDS[1:]].sum(axis=0)]))
    driver_device(0).write(ids, (IDS + 1).view(np.uint8))
    replay()
    with pytest.raises(driver.CudaError, match="assertion has stopped"):
        download(out)


def test_a_captured_optimiser_reads_its_rate_at_each_replay():
    stream, rate = new_stream(), np.full((5, 1), 0.5, "f4")
    table, total, ids, grads, rate = (
        upload(a, stream) for a in (X, np.zeros((5, 1), "f4"), IDS, X[:4], rate)
    )
    step = functools.partial(
        update, "rowwise_adagrad", table, [total], (ids, grads, None, None), "skip", rate, 0.1
    )
    step()
    waits = counter("waits").value
    with capturing(stream) as replay:
        step()
    assert counter("waits").value == waits
    pk.scatter(rate, upload(np.arange(5), stream), upload(np.ones((5, 1), "f4"), stream))
    replay()
    expected = pk.optim.Adagrad(X.copy(), 0.5, 0.1, rowwise=True)
    for expected.lr in (0.5, 1.5):
        expected.step(IDS, X[:4])
    np.testing.assert_allclose(download(table), expected.table, 1e-6, 1e-6)


def test_adam_keeps_its_state_on_the_device_and_refuses_a_capture():
    table, ids, grads = (upload(a, stream) for stream in [new_stream()] for a in (X, IDS, X[:4]))
    ours, expected = pk.optim.Adam(table), pk.optim.Adam(X.copy())
    ours.step(ids, grads)
    expected.step(IDS, X[:4])
    np.testing.assert_allclose(download(ours.state["exp_avg"]), expected.state["exp_avg"], 1e-6)
    with capturing(table.stream), pytest.raises(RuntimeError, match="bias correction"):
        ours.step(ids, grads)


def test_a_capture_cannot_have_a_result_from_the_driver():
    x = upload(X, stream := new_stream())
    with capturing(stream), pytest.raises(driver.CudaError, match="need `out`"):
        pool(x)


@pytest.mark.parametrize("flags", [0, 1], ids=["blocking", "non-blocking"])
def test_freeing_neither_waits_nor_disturbs_a_capture(stand_in, flags):
    def counts():
        return counter("waits").value, counter("broken_captures").value

    x = upload(X)
    gc.collect()
    download(x)
    live, result, before = stand_in.fake_live_allocations(), pool(x), counts()
    with capturing(new_stream(flags)):
        del result
        gc.collect()
    pool(x)
    gc.collect()
    assert counts() == before
    download(x)
    assert stand_in.fake_live_allocations() == live


def test_temporaries_outlive_their_kernels_and_are_then_freed(stand_in):
    ids = skewed_ids(300, 500)
    table, device_ids, rows = upload(np.zeros((500, 8), "f4")), upload(ids), upload(numbers(300, 8))
    gc.collect()
    download(table)
    live = stand_in.fake_live_allocations()
    pk.scatter(table, device_ids, rows, invalid="skip")  # nothing has run when this returns
    assert download(table).sum() == numbers(300, 8).sum()
    assert stand_in.fake_live_allocations() == live


def test_running_out_of_memory_is_a_memory_error_and_does_no_harm():
    huge = replace(upload(X), shape=(2**32, 8), strides=(0, 4))
    with pytest.raises(MemoryError, match="out of memory"):
        pool(huge)
    assert np.array_equal(download(pool(upload(X))), POOLED)


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="blocks"):
        Builder("kernel", 256, I64, {}).launch_items(256 * 2**31)


@pytest.mark.parametrize("shift", [1, 4, 8])
def test_a_misaligned_array_gets_narrower_loads(shift):
    memory = upload(np.frombuffer(bytes(shift) + X.tobytes(), np.uint8))
    x = replace(memory, pointer=memory.pointer + shift, shape=X.shape, strides=X.strides, dtype=X.dtype)
    assert np.array_equal(download(pool(x)), POOLED)


def test_out_may_overlap_the_input():
    x = upload(X)
    out = replace(x, pointer=x.pointer + 16, shape=(5, 4), strides=(16, 4))
    assert np.array_equal(download(pool(x, out=out)), POOLED)


def test_host_operands_are_sent_along_and_a_scalar_needs_no_wait(stand_in):
    x, waits = upload(X), counter("waits").value
    result = pool(x, post=[pk.post.add(1.5)])
    assert counter("waits").value == waits
    assert np.array_equal(download(result), POOLED + 1.5)
    assert np.array_equal(download(pk.gather(x, IDS.tolist())), X[IDS])


def test_another_back_end_can_be_chosen_for_device_arrays(stand_in):
    launches = counter("launches").value
    with pk.use_backend("reference"):
        result = pool(upload(X))
    assert counter("launches").value == launches
    assert np.array_equal(download(result), POOLED)


def test_threads_do_not_mix_up_their_arguments():
    def many(shift):
        x = upload(X + shift)
        return all(np.array_equal(download(pool(x)), POOLED + shift) for _ in range(20))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(many, range(8)))


class Interface:
    """Offers the CUDA array interface and nothing else."""

    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class Packed:
    """Offers DLPack and nothing else, as a library with `from_dlpack` would."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Packed)


def test_the_cuda_array_interface_is_taken_and_offered():
    result = pool(Interface(upload(X, ordinal=1), strides=None, stream=None))
    assert isinstance(result, CudaArray)
    assert np.array_equal(download(adopt(Interface(result))), POOLED)
    out = Interface(upload(POOLED * 0))
    assert pool(upload(X), out=out) is out
    with pytest.raises(ValueError, match="read-only"):
        pool(upload(X), out=Interface(replace(out.array, writable=False)))


def test_dlpack_arrays_come_back_as_their_own_kind():
    result = pool(Packed(upload(X.T.astype(ml_dtypes.bfloat16).copy().T)))
    assert isinstance(result, Packed)
    taken = adopt(result)
    del result
    gc.collect()  # the capsule alone now keeps the memory
    assert download(taken).dtype == ml_dtypes.bfloat16
    assert np.array_equal(download(taken).astype("f4"), POOLED)


def test_an_owner_on_an_unknown_stream_may_read_its_array_straight_away():
    out = upload(POOLED * 0, new_stream())
    pool(upload(X, new_stream()), out=Packed(out))
    assert np.array_equal(download(out), POOLED)


@pytest.mark.parametrize("wrap", [Interface, Packed])
def test_gradients_work_through_either_protocol(wrap):
    result, backward = pk.vjp(pk.max_pool, wrap(upload(X)), 2, axes=1)
    expected = pk.vjp(pk.max_pool, X, 2, axes=1)[1](POOLED)
    assert np.array_equal(download(adopt(backward(result))), expected)


def test_cupy_arrays_use_its_allocator_and_current_stream(stand_in, monkeypatch):
    """CuPy cannot start on the stand-in driver, so this has the shape of the parts that are used."""
    stream = new_stream()

    def alloc(size):
        memory = driver_device(0).empty((size,), (1,), np.dtype("u1"))
        return SimpleNamespace(ptr=memory.pointer, device_id=0, memory=memory)

    class ndarray:
        __module__ = "cupy"

        def __init__(self, shape, dtype, memptr, strides):
            self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, strides

    cuda = SimpleNamespace(
        alloc=alloc,
        runtime=SimpleNamespace(getDevice=lambda: 0),
        get_current_stream=lambda ordinal: SimpleNamespace(ptr=stream),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=ndarray, cuda=cuda))
    device = frameworks.cupy_device(0)
    result, backward = pk.vjp(pk.sum_pool, device.upload(X), 2, axes=1)
    assert (type(result), counter("last_stream").value) == (ndarray, stream)
    assert np.array_equal(device.download(backward(result)), np.repeat(X[:, ::2] + X[:, 1::2], 2, axis=1))
