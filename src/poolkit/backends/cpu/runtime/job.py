"""A kernel with its constants, ready to launch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from poolkit.backends.cpu.runtime import foreign
from poolkit.backends.cpu.runtime.compiler import using_llvm
from poolkit.backends.cpu.runtime.jit import Compiled, cached_code
from poolkit.backends.cpu.runtime.records import MAX_OPERANDS, OUT_OF_MEMORY, JobField, SettingField
from poolkit.backends.cpu.target import host_targets
from poolkit.system import machine, threads
from poolkit.system.critical import critical_section

# In units of a job's cost: bytes moved, or as many as could be moved in its time.
COST_PER_THREAD = 192 << 10  # less is done before a spinning worker has joined in
WAKING_COST = 1536 << 10  # less is done before a sleeping one has
MIN_CHUNK_COST = 64 << 10  # hides the taking of a chunk and the kernel's prologue
MAX_CHUNK_COST = 32 << 20  # some milliseconds, after which the caller can look for Ctrl-C
GIL_RELEASE_COST = 32 << 10  # a shorter job is over before another Python thread could use the time

_EXPORTS = (
    *("launch", "call_with_openmp", "run_without_python", "swap_caller_limit"),
    *("initialise", "reset_after_fork", "share_begin", "settings"),
)


class Job:
    """`launch(*operands)` runs all the tasks and returns the smallest non-zero status of any, or 0.

    An operand is a NumPy array (its address), an integer, or None (0). `launch` keeps the code and the
    constants alive by itself, and any number of threads may call it at once. `address` is valid while either
    lives.
    """

    __slots__ = ("address", "launch", "threads")

    def __init__(
        self,
        compiled: Compiled,
        parameters: Sequence[int],
        tasks: int,
        *,
        scratch_bytes: int = 0,
        cost: float,
    ) -> None:
        tasks, cost = int(tasks), max(int(cost), 1)
        self.threads = max(1, min(cost // COST_PER_THREAD, tasks, threads.MAX_THREADS))
        fields = {
            JobField.KERNEL: compiled.address,
            JobField.TASKS: tasks,
            JobField.SCRATCH_BYTES: scratch_bytes,
            JobField.THREADS: self.threads,
            JobField.MIN_CHUNK: max(1, min(tasks * MIN_CHUNK_COST // cost, tasks)),
            JobField.MAX_CHUNK: max(1, min(tasks * MAX_CHUNK_COST // cost, tasks)),
            JobField.RELEASES_GIL: cost >= GIL_RELEASE_COST,
            JobField.WAKES_WORKERS: cost >= WAKING_COST,
        }
        record = array("q", [*fields.values(), *parameters])
        self.address = record.buffer_info()[0]
        self.launch: Callable[..., int] = native().bind((self.address, record, compiled))


def job_address(launch: object) -> int | None:
    """The `address` of the job whose `launch` this is; None for any other callable."""
    if isinstance(launch, functools.partial) and launch.func is _launch_through_ctypes:
        return int(launch.args[1][0])
    owner = getattr(launch, "__self__", None)
    return int(owner[0]) if type(owner) is tuple and owner and isinstance(owner[-1], Compiled) else None


@contextlib.contextmanager
def caller_limit(count: int) -> Iterator[None]:
    """Until the block ends, the jobs that this thread launches use at most `count` threads."""
    swap = native().swap_caller_limit
    outer = swap(max(count, 1))
    try:
        yield
    finally:
        swap(outer)


def native_entry() -> int:
    """The address of `i64 run(ptr job, ptr operands)`, which needs neither Python nor the GIL.

    It returns what `launch` would, or OUT_OF_MEMORY.
    """
    return native().code.symbols["run_without_python"]


@critical_section()
def openmp_caller(library: str, thread_count: Callable[[], int]) -> Callable[..., Any]:
    """Gives `call(function, *arguments)`, within which jobs keep to a loaded library's `thread_count()`.

    They run on its OpenMP threads, which spin for a while after the library's own work and would take the
    cores from ours. They stay on our pool if it has no OpenMP runtime, and in a forked child, where that
    runtime would wait for its parent's threads.
    """
    runtime = native()
    on_our_pool = functools.partial(_call_within, thread_count)
    try:
        loaded = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
        entries = {
            SettingField.OPENMP_THREAD_NUMBER: loaded.omp_get_thread_num,
            SettingField.OPENMP_PARALLEL: loaded.GOMP_parallel,  # LLVM's and Intel's runtimes offer it too
        }
    except (OSError, AttributeError):
        return on_our_pool
    if not runtime.has_builtins:
        return on_our_pool
    if not machine.may_be_forked():
        for setting, entry in entries.items():
            runtime.settings[setting] = ctypes.cast(entry, ctypes.c_void_p).value or 0
    bind = foreign.builtin_factory(b"call_with_openmp", runtime.code.symbols["call_with_openmp"])
    return bind(thread_count)


def _call_within(thread_count: Callable[[], int], function: Callable[..., Any], *arguments: Any) -> Any:
    with caller_limit(thread_count()):
        return function(*arguments)


class Native:
    """The thread pool and the launcher, loaded once and never unloaded."""

    def __init__(self) -> None:
        threads.get_num_threads()  # settles the default, which native code reads
        target = host_targets()[-1]

        def emit() -> str:
            from poolkit.backends.cpu.runtime.launcher import emit_runtime

            return emit_runtime(target)

        imports = {
            "poolkit_thread_limit": ctypes.addressof(threads.limit),
            "poolkit_ndarray": id(np.ndarray),
            "poolkit_none": id(None),
        }
        key = f"runtime {foreign.TYPE_OFFSET} {foreign.ARRAY_DATA_OFFSET} {threads.MAX_THREADS}"
        # Optimising this code would take longer than a kernel's compile, to save 10 ns a launch.
        self.code = Compiled(cached_code(key, emit, target, effort=0), _EXPORTS, imports)
        foreign.keep_forever((self.code, threads.limit))
        if error := self.function("initialise")():
            raise OSError(error, f"cannot set up poolkit's threads: {os.strerror(error)}")
        self.settings = (ctypes.c_uint64 * len(SettingField)).from_address(self.code.symbols["settings"])
        self.settings[SettingField.MAIN_THREAD] = threading.main_thread().ident or 0
        self.swap_caller_limit = self.function("swap_caller_limit", 1)
        self._reset = self.function("reset_after_fork")
        os.register_at_fork(after_in_child=self._after_fork)

        self.has_builtins = foreign.layouts_hold()
        self.bind: Callable[[Any], Callable[..., int]] = self.bind_through_ctypes
        if self.has_builtins:
            self.bind = foreign.builtin_factory(b"launch", self.code.symbols["launch"])

    def function(self, name: str, arguments: int = 0) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(self.code.symbols[name])

    def bind_through_ctypes(self, owner: tuple[Any, ...]) -> Callable[..., int]:
        """Some microseconds slower than the builtin, and Ctrl-C waits for the job's end."""
        return functools.partial(_launch_through_ctypes, self.function("run_without_python", 2), owner)

    def _after_fork(self) -> None:
        self._reset()
        self.settings[SettingField.MAIN_THREAD] = threading.get_ident()
        self.settings[SettingField.OPENMP_PARALLEL] = 0


_native: Native | None = None


def native() -> Native:
    global _native
    if _native is None:
        with using_llvm():
            _native = _native or Native()
    return _native


def _launch_through_ctypes(run: Callable[..., int], owner: tuple[Any, ...], *operands: Any) -> int:
    if len(operands) > MAX_OPERANDS:
        raise TypeError(f"a kernel takes at most {MAX_OPERANDS} operands")
    words = (ctypes.c_uint64 * len(operands))()
    for i, operand in enumerate(operands):
        if operand is not None:
            words[i] = operand.ctypes.data if isinstance(operand, np.ndarray) else operator.index(operand)
    status = run(owner[0], ctypes.addressof(words))
    if status == OUT_OF_MEMORY:
        raise MemoryError("cannot allocate a kernel's scratch memory")
    return status
