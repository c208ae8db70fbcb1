"""What real programs do to a library: threads, forks, signals, exits, and running out of things."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safety.processes import needs_posix, needs_proc, output_of, run_python, start_python
from safety.workload import image, is_pooled, pooled

import poolkit as pk

PRELUDE = """\
import os, sys, threading, time
import numpy as np
import poolkit as pk
from safety.workload import image, is_pooled, pooled, works
pk.set_num_threads(3)
"""


def run(script, **environment):
    return run_python(script, prelude=PRELUDE, **environment)


def test_calls_from_32_threads_while_settings_change():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        start = threading.Barrier(32)

        def call_often(number):
            x, ids = image(number), np.arange(5000) % 7
            start.wait()  # so that they race for the first import and the first compile too
            for turn in range(6):
                assert is_pooled(pooled(x), x)
                counts = pk.scatter(np.zeros((7, 64), np.float32), ids, np.ones((5000, 64), np.float32))
                assert (counts == np.bincount(ids)[:, None]).all()
                pk.set_num_threads(1 + (number + turn) % 5)
                pk.release_memory()
            return 1

        with ThreadPoolExecutor(32) as pool:
            print(sum(pool.map(call_often, range(32))))
    """
    assert run(script, POOLKIT_CACHE_DIR="off") == "32"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_worker_processes_finish(method):
    script = f"""
        import multiprocessing
        assert works()
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            print(pool.map(works, range(4)), works())
    """
    assert run(script) == "[True, True, True, True] True"


@needs_posix
def test_a_child_forked_amid_jobs_and_compiles_gets_threads_of_its_own():
    script = """
        from backends.cpu.runtime.probes import compiled, launch, logging_job, threads_used
        from poolkit.backends.cpu.runtime import Job
        assert works()
        job, log = logging_job(30, sleep_us=1000)

        def keep(action):
            def repeat():
                while True:
                    action()
                    time.sleep(0.001)
            threading.Thread(target=repeat, daemon=True).start()

        keep(lambda: job.launch(log))
        keep(lambda: compiled(lambda *_: time.monotonic_ns()))
        for number in range(6):
            time.sleep(0.01)
            if not os.fork():
                fresh = launch(Job(compiled(lambda *_: number), [], 1, cost=1))
                os._exit(not (works() and fresh == number and len(threads_used()) > 1))
            print(os.wait()[1], end="")
    """
    assert run(script, POOLKIT_CACHE_DIR="off") == "000000"


@needs_posix
def test_a_childs_results_do_not_show_in_its_parents():
    script = """
        x = image(0)
        kept = pooled(x)
        if not os.fork():
            del kept
            pooled(image(1))
            os._exit(0)
        os.wait()
        print(is_pooled(kept, x))
    """
    assert run(script) == "True"


@needs_proc
def test_data_loader_workers_finish_on_one_thread_after_the_parent_used_openmp():
    pytest.importorskip("torch.utils.data")
    script = """
        import torch
        torch.set_num_threads(2)

        class Images:
            def __len__(self):
                return 4

            def __getitem__(self, number):
                before = set(os.listdir("/proc/self/task"))
                result = pooled(torch.from_numpy(image(number)))
                assert not torch.utils.data.get_worker_info() or set(os.listdir("/proc/self/task")) <= before
                return is_pooled(result.numpy(), image(number))  # sending a tensor would start a thread

        assert Images()[0]
        loader = torch.utils.data.DataLoader(Images(), None, num_workers=2, multiprocessing_context="fork")
        print(list(loader))
    """
    assert run(script) == "[True, True, True, True]"


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_job_that_would_take_hours(threads):
    script = f"""
        import signal
        from safety.workload import endless
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pk.set_num_threads({threads})
        endless(batch=2)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        try:
            endless()
        except KeyboardInterrupt:
            print("stopped", works())
    """
    assert run(script) == "stopped True"


@pytest.mark.parametrize(
    "call",
    [
        "pk.lp_pool(np.broadcast_to(np.float32(2), 1 << 48), p=3.3, axes=0)",
        "pk.sum_pool(np.broadcast_to(np.ones(64, np.float32), (300, 1 << 40, 64)), axes=1)",
    ],
)
def test_ctrl_c_stops_a_task_that_would_take_hours(call):
    script = f"""
        import signal
        import numpy as np
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: works() and signal.raise_signal(signal.SIGINT))
        pk.set_num_threads(3)
        assert works()
        threading.Timer(1, signal.raise_signal, [signal.SIGTERM]).start()
        try:
            {call}
        except KeyboardInterrupt:
            print("stopped", works())
    """
    assert run(script) == "stopped True"


def test_a_signal_handler_may_pool_in_the_middle_of_a_job():
    script = """
        import signal
        from backends.cpu.runtime.probes import VISITS, logging_job
        assert works()
        job, log = logging_job(600, sleep_us=2000, scratch_bytes=64, cost=1 << 40)
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append((bool(log[:, VISITS].all()), works())))
        threading.Timer(0.02, signal.raise_signal, [signal.SIGTERM]).start()
        job.launch(log)
        print(seen, set(log[:, VISITS].tolist()))
    """
    assert run(script) == "[(False, True)] {1}"


def test_exit_with_work_in_flight():
    script = """
        import atexit
        from safety.workload import endless
        endless(batch=2)
        kept = pooled(image(0))

        def keep_pooling():
            x = image(1)
            while True:
                pooled(x)

        threading.Thread(target=endless, daemon=True).start()
        threading.Thread(target=keep_pooling, daemon=True).start()
        atexit.register(lambda: print(works()))
        time.sleep(0.2)
    """
    assert run(script) == "True"


def test_a_result_outlives_its_thread_and_the_pool_of_blocks():
    x = image(0)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(pooled, x).result()
    try:
        pk.set_recycling(False)
        pk.release_memory()
        pooled(image(1))
    finally:
        pk.set_recycling(True)
    assert is_pooled(result, x)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_a_result_shared_through_dlpack_is_not_recycled(library):
    x = image(0)
    shared = pytest.importorskip(library).from_dlpack(pooled(x))
    gc.collect()
    for number in (1, 2):
        pooled(image(number))
    pk.release_memory()
    assert is_pooled(np.asarray(shared), x)


@pytest.mark.filterwarnings("ignore:Setting the (shape|dtype)")  # discouraged, but programs do it
@pytest.mark.parametrize(("attribute", "value"), [("shape", (2, 4000)), ("dtype", np.int32)])
def test_an_array_that_backward_needs_cannot_change_form_under_it(attribute, value):
    x = np.ones((4000, 2), np.float32)
    result, backward = pk.vjp(pk.lp_pool, x, 2, axes=1)
    setattr(x, attribute, value)
    with pytest.raises(ValueError, match="changed in place"):
        backward(result)


@needs_proc
def test_running_out_of_memory_raises_and_the_next_call_works():
    script = """
        import resource
        from safety.processes import mapped_bytes

        def pool_to(mebibytes):
            return pk.max_pool(np.broadcast_to(np.float32(1), (mebibytes, 1024, 1024)), (2, 2))

        def allow(mebibytes):
            limit = mapped_bytes() + (mebibytes << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

        pk.set_num_threads(1)
        pk.set_recycling(max_bytes=1 << 30)
        assert works() and pool_to(96).all()
        allow(64)
        assert pool_to(128).all()  # fits only once the idle block has been given back
        for mebibytes in (512, 1 << 20):
            try:
                pool_to(mebibytes)
            except MemoryError:
                print("refused", end=" ")
        x = image(0)
        expected = pooled(x).copy()
        allow(4)  # not even a thread's stack
        pk.set_num_threads(8)
        print(np.array_equal(pooled(x), expected))
    """
    assert run(script) == "refused refused True"


class TestCache:
    @staticmethod
    def entries(folder):
        return sorted(folder.rglob("*.kernel"))

    def test_written_by_several_processes_at_once_then_damaged(self, tmp_path):
        writers = [
            start_python("print(works())", prelude=PRELUDE, POOLKIT_CACHE_DIR=str(tmp_path)) for _ in range(4)
        ]
        assert [output_of(writer) for writer in writers] == ["True"] * 4
        assert not list(tmp_path.rglob("*draft*"))
        no_compiler = "from poolkit.backends.cpu.runtime import jit; jit.object_code = None; print(works())"
        assert run(no_compiler, POOLKIT_CACHE_DIR=str(tmp_path)) == "True"
        for entry in self.entries(tmp_path):
            entry.write_bytes(entry.read_bytes()[:-100])
        assert run("print(works())", POOLKIT_CACHE_DIR=str(tmp_path)) == "True"
        assert run(no_compiler, POOLKIT_CACHE_DIR=str(tmp_path)) == "True"

    def test_from_another_processor(self, tmp_path):
        elsewhere = """
            from poolkit.backends.cpu import target
            from poolkit.backends.cpu.runtime import compiler, jit
            foreign = [target.replace(t, features=t.features + ",+other") for t in target.host_targets()]
            original = jit.cached_code
            def leave_bad_code(key, emit, host, effort=2):
                jit.object_code = lambda *_: b"not for this processor"
                for other in foreign:
                    original(key, emit, other, effort)
                return compiler.object_code(emit(), host)
            jit.cached_code = sys.modules["poolkit.backends.cpu.runtime.job"].cached_code = leave_bad_code
            print(works())
        """
        assert run(elsewhere, POOLKIT_CACHE_DIR=str(tmp_path)) == "True"
        assert self.entries(tmp_path)
        assert run("print(works())", POOLKIT_CACHE_DIR=str(tmp_path)) == "True"

    def test_that_cannot_be_written(self, tmp_path):
        (tmp_path / "file").touch()  # permissions would not stop root
        assert run("print(works())", POOLKIT_CACHE_DIR=str(tmp_path / "file")) == "True"

    @needs_posix
    def test_on_a_full_disk(self, tmp_path):
        script = """
            import resource
            sys.dont_write_bytecode = True
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            print(works())
        """
        assert run(script, POOLKIT_CACHE_DIR=str(tmp_path)) == "True"
        assert not self.entries(tmp_path)


@needs_proc
def test_memory_stays_flat_over_a_million_calls():
    script = """
        from safety.processes import resident_bytes
        x = np.ones((1, 8, 8, 8), np.float32)
        for calls in (10_000, 1_000_000):
            before = resident_bytes()
            for _ in range(calls):
                pk.max_pool(x, (2, 2))
        print(resident_bytes() - before)
    """
    assert int(run(script)) < 1 << 20


@needs_proc
def test_memory_stays_flat_over_ten_thousand_shapes():
    script = """
        from safety.processes import resident_bytes
        pk.set_num_threads(1)
        memory = np.ones(3 * 200 * 200, np.float32)
        shapes = [(3, height, width) for height in range(80, 200) for width in range(80, 200)]
        shapes = np.random.default_rng(0).permutation(shapes)
        for some in (shapes[:4400], shapes[4400:]):
            before = resident_bytes()
            for shape in some:
                pk.max_pool(memory[: shape.prod()].reshape(shape), (3, 3), stride=2)
        print(len(some), resident_bytes() - before)
    """
    shapes, growth = map(int, run(script).split())
    assert shapes == 10_000
    assert growth < 16 << 20
