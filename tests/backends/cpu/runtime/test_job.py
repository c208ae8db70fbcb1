import ctypes
import gc
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.runtime import probes
from backends.cpu.runtime.probes import HALVED, SCRATCH, STATUS, THREAD, VISITS, logging_job, threads_used
from safety.processes import needs_proc, run_python

from poolkit.backends.cpu.program import JobStep, Varying, as_word, link
from poolkit.backends.cpu.runtime import (
    MAX_OPERANDS,
    Job,
    caller_limit,
    foreign,
    native_entry,
)
from poolkit.backends.cpu.runtime.job import native
from poolkit.system import threads


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(threads.limit, "value", threads.get_num_threads())
    threads.set_num_threads(4)


def echo(*operands):
    def copy_operands(p, words, parameters, *_):
        with p.loop(0, parameters[0]) as i:
            words[0][i] = words[i + 1]

    seen = np.zeros(len(operands), np.int64)
    probes.launch(Job(probes.compiled(copy_operands), [len(operands)], 1, cost=1), seen, *operands)
    return seen.tolist()


def test_wrong_offsets_are_noticed(monkeypatch):
    monkeypatch.setattr(foreign, "PAYLOAD_OFFSET", foreign.TYPE_OFFSET)
    with pytest.raises(RuntimeError, match="CPython"):
        foreign.check_layouts()


def test_parameters_and_tasks_follow_the_arguments():
    def note(p, operands, parameters, begin, end, _):
        operands[0][0], operands[0][1], operands[0][2] = parameters[0], parameters[1], end

    parameters = [Varying(103, "rows", 10), Varying(as_word(0.5), "scale")]
    job, seen = Job(probes.compiled(note), parameters, Varying(20, "rows", 2), cost=1), np.zeros(3, np.int64)
    link({"rows": 10, "scale": 0.5}, 1, JobStep(job, [0])).launch(9, -1.25, seen)
    assert (seen[0], seen.view(float)[1], seen[2]) == (93, -1.25, 18)


def test_operands_arrive_as_words():
    arrays = [np.ones(4, ml_dtypes.bfloat16)[::-1], np.broadcast_to(1.0, 3), np.ma.ones(2), np.array(7)]
    assert echo(*arrays) == [array.ctypes.data for array in arrays]
    assert echo(0.0, -1, 2**64 - 2, 5e-324, True) == [0, -1, -2, 1, 1]
    assert echo(*range(MAX_OPERANDS - 1)) == list(range(MAX_OPERANDS - 1))


@pytest.mark.parametrize("operands", [[None], ["1"], [[1]], range(MAX_OPERANDS)])
def test_other_operands_are_refused(operands):
    with pytest.raises((TypeError, AttributeError)):
        echo(*operands)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 64])
def test_every_task_runs_once(count):
    threads.set_num_threads(count)
    for tasks in (0, 1, 2, 63, 64, 65, 10007):
        for cost in (1, 1 << 20, 1 << 40):
            job, log = logging_job(tasks, cost=cost)
            assert [job.launch(log) for _ in range(5)] == [0] * 5
            assert (log[:, VISITS] == 5).all()


@pytest.mark.parametrize("tasks", [64, 65, 127, 2048, 10**6 + 3, 2**62 + 1])
def test_shares_for_64_threads_are_contiguous_and_even(tasks):
    share_begin = native().function("share_begin", 3)
    bounds = [share_begin(tasks, 64, thread) for thread in range(65)]
    assert (bounds[0], bounds[-1]) == (0, tasks)
    assert set(np.diff(bounds).tolist()) <= {tasks // 64, -(-tasks // 64)}


def test_large_jobs_use_every_thread_and_the_caller_starts_at_the_front():
    job, log = logging_job(128, sleep_us=2000)
    job.launch(log)
    assert len(set(log[:, THREAD])) == 4
    assert log[0, THREAD] == threading.get_ident()


def test_small_jobs_stay_on_the_caller():
    job, log = logging_job(32, sleep_us=200, cost=100_000)
    job.launch(log)
    assert set(log[:, THREAD]) == {threading.get_ident()}


def test_a_callers_own_limit_binds_only_that_thread_and_only_for_a_while():
    elsewhere = []
    with caller_limit(1):
        assert threads_used() == {threading.get_ident()}
        other = threading.Thread(target=lambda: elsewhere.extend(threads_used()))
        other.start()
        other.join()
    assert len(elsewhere) > 1
    assert len(threads_used()) > 1


def test_a_job_releases_the_gil_and_a_second_caller_works_alone():
    gate = np.zeros(2, np.int64)

    def wait_at_the_gate(p, operands, *_):
        operands[0].atomic(0).set(1)
        with p.forever():
            p.break_if(operands[0].atomic(1).get())
            p.system.sleep(1000)

    first = threading.Thread(
        target=probes.launch, args=[Job(probes.compiled(wait_at_the_gate), [], 4, cost=1 << 30), gate]
    )
    first.start()
    try:
        while not gate[0]:
            first.join(0.001)
        assert threads_used() == {threading.get_ident()}
    finally:
        gate[1] = 1
        first.join()


def test_the_smallest_status_wins_and_stops_nothing():
    job, log = logging_job(1000)
    log[[3, 400, 777, 999], STATUS] = [9, 5, 4, 2**40]
    assert job.launch(log) == 4
    assert (log[:, VISITS] == 1).all()


def test_scratch_is_aligned_private_and_reused():
    job, log = logging_job(64, sleep_us=500, scratch_bytes=100_000)
    owners = set()
    for _ in range(3):
        job.launch(log)
        owners |= set(map(tuple, log[:, [THREAD, SCRATCH]].tolist()))
    blocks = sorted(address for _, address in owners)
    assert len(blocks) == len(dict(owners)) > 1
    assert all(address % 64 == 0 for address in blocks)
    assert min(np.diff(blocks)) >= 100_000


def test_scratch_that_cannot_be_had_raises_before_any_task():
    job, log = logging_job(64, scratch_bytes=1 << 60)
    with pytest.raises(MemoryError):
        job.launch(log)
    assert not log.any()


def test_launch_alone_keeps_its_job_alive_and_leaks_nothing():
    job, log = logging_job(8, cost=1)
    launch = job.launch
    del job
    gc.collect()
    references = sys.getrefcount(log)
    launch(log)
    assert (log[:, VISITS] == 1).all()
    assert sys.getrefcount(log) == references


def test_native_entry_runs_a_job():
    job, log = logging_job(100)
    log[50, STATUS] = 3
    run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(native_entry())
    assert run(job.address, (ctypes.c_int64 * 1)(log.ctypes.data), None) == 3
    assert (log[:, VISITS] == 1).all()


def test_denormals_are_kept_on_threads_that_were_born_flushing_them():
    pytest.importorskip("torch.nn")
    script = f"""
        import torch
        from backends.cpu.runtime.probes import logging_job
        pk.set_num_threads(3)
        job, log = logging_job(60, sleep_us=1000)
        log[:, {HALVED}] = 4  # the bits of a denormal
        tiny = np.array([4]).view(float)
        assert torch.set_flush_denormal(True)
        job.launch(log)
        print(set(log[:, {HALVED}].tolist()), (tiny * 0.5).view(int))
    """
    assert run_python(script) == "{2} [0]"


@needs_proc
def test_jobs_borrow_pytorchs_threads_and_in_a_forked_child_still_keep_to_its_count():
    pytest.importorskip("torch.nn")
    script = """
        import torch
        from backends.cpu.runtime.probes import threads_used
        from poolkit.backends.cpu.runtime import openmp_caller
        pk.set_num_threads(4)
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        call = openmp_caller(torch._C.__file__, torch.get_num_threads)
        before = os.listdir("/proc/self/task")
        borrowed = threads_used(call)
        assert len(borrowed) == 2 and os.listdir("/proc/self/task") == before
        assert threads_used() & borrowed == {threading.get_ident()}
        torch.set_num_threads(1)
        fresh = threading.Thread(target=lambda: print(len(threads_used(call)), end=" "))
        fresh.start()  # OpenMP's own count is per thread, and knows nothing of PyTorch's here
        fresh.join()
        sys.stdout.flush()
        if not os.fork():
            calls, counts = (call, openmp_caller(torch._C.__file__, torch.get_num_threads)), []
            for count in (1, 3):
                torch.set_num_threads(count)
                counts += [len(threads_used(each)) for each in calls]
            os._exit(counts != [1, 1, 3, 3])
        print(os.wait()[1])
    """
    assert run_python(script) == "1 0"


def test_a_library_without_openmp_leaves_jobs_on_our_pool_at_its_count():
    script = """
        from backends.cpu.runtime.probes import threads_used
        from poolkit.backends.cpu.runtime import openmp_caller
        pk.set_num_threads(4)
        print(*(len(threads_used(openmp_caller("no such library", lambda: count))) for count in (1, 3)))
    """
    assert run_python(script) == "1 3"
