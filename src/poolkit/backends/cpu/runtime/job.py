"""A kernel with its parameters and tasks, and the native runtime that runs it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from poolkit.backends.cpu.runtime import foreign
from poolkit.backends.cpu.runtime.compiler import using_llvm
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder
from poolkit.backends.cpu.runtime.jit import Compiled, load_module
from poolkit.backends.cpu.runtime.records import JobField, SettingField
from poolkit.backends.cpu.target import host_targets
from poolkit.system import host, machine, threads
from poolkit.system.critical import critical_section

# In units of a job's cost: bytes moved, or as many as could be moved in its time.
COST_PER_THREAD = 192 << 10  # less is done before a spinning worker has joined in
WAKING_COST = 1536 << 10  # less is done before a sleeping one has
MIN_CHUNK_COST = 64 << 10  # hides the taking of a chunk and the kernel's prologue
MAX_CHUNK_COST = 32 << 20  # some milliseconds, after which the caller can look for Ctrl-C
LONG_TASK_COST = 4 * MAX_CHUNK_COST  # a kernel with longer tasks polls for Ctrl-C from within its loops
GIL_RELEASE_COST = 128 << 10  # a shorter job is over before another Python thread could use the time

_EXPORTS = (
    *("launch", "call_with_openmp", "run_program", "swap_caller_limit"),
    *("initialise", "reset_after_fork", "share_begin", "settings"),
)


@dataclass(frozen=True)
class Job:
    """All its tasks run, and it gives the smallest non-zero status of any, or 0. See `program.link`."""

    compiled: Compiled
    parameters: Sequence[int]
    tasks: int
    _: KW_ONLY
    cost: float
    scratch_bytes: int = 0

    @property
    def threads(self) -> int:
        """As many as the work is worth."""
        return max(1, min(int(self.cost) // COST_PER_THREAD, self.tasks, threads.MAX_THREADS))

    def record(self) -> list[int]:
        tasks, cost = self.tasks, max(int(self.cost), 1)
        fields = {
            JobField.KERNEL: self.compiled.address,
            JobField.TASKS: tasks,
            JobField.SCRATCH_BYTES: self.scratch_bytes,
            JobField.THREADS: self.threads,
            JobField.MIN_CHUNK: max(1, min(tasks * MIN_CHUNK_COST // cost, tasks)),
            JobField.MAX_CHUNK: max(1, min(tasks * MAX_CHUNK_COST // cost, tasks)),
            JobField.WAKES_WORKERS: cost >= WAKING_COST,
        }
        return [*fields.values(), *self.parameters]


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
    """The address of `i64 run(ptr program, ptr operands, i64 0)`, which needs neither Python nor the GIL.

    It returns what `launch` would, or OUT_OF_MEMORY.
    """
    return native().code.symbols["run_program"]


@critical_section()
def openmp_caller(library: str, thread_count: Callable[[], int]) -> Callable[..., Any]:
    """Gives `call(function, *arguments)`, within which jobs keep to a loaded library's `thread_count()`.

    They run on its OpenMP threads, which spin for a while after the library's own work and would take the
    cores from ours. They stay on our pool if it has no OpenMP runtime, and in a forked child, where that
    runtime would wait for its parent's threads.
    """
    runtime = native()
    if not machine.may_be_forked():
        with contextlib.suppress(OSError, AttributeError):
            loaded = ctypes.CDLL(library, mode=host.ONLY_IF_LOADED)
            for setting, entry in (
                (SettingField.OPENMP_THREAD_NUMBER, loaded.omp_get_thread_num),
                (SettingField.OPENMP_PARALLEL, loaded.GOMP_parallel),  # LLVM's and Intel's offer it too
            ):
                runtime.settings[setting] = ctypes.cast(entry, ctypes.c_void_p).value or 0
    bind = foreign.builtin_factory(b"call_with_openmp", runtime.code.symbols["call_with_openmp"])
    return bind(thread_count)


class Native:
    """The thread pool and the launcher, loaded once and never unloaded."""

    def __init__(self) -> None:
        threads.get_num_threads()  # settles the default, which native code reads

        def emit(module: ModuleBuilder) -> None:
            from poolkit.backends.cpu.runtime.launcher import emit_runtime

            emit_runtime(module, host_targets()[-1])

        imports = {"poolkit_thread_limit": ctypes.addressof(threads.limit)}
        # Optimising this code would take longer than a kernel's compile, to save 10 ns a launch.
        self.code = load_module(f"runtime {threads.MAX_THREADS}", emit, _EXPORTS, imports, effort=0)
        foreign.keep_forever(threads.limit)
        if error := self.function("initialise")():
            raise OSError(error, f"cannot set up poolkit's threads: {os.strerror(error)}")
        self.settings = (ctypes.c_uint64 * len(SettingField)).from_address(self.code.symbols["settings"])
        self.settings[SettingField.MAIN_THREAD] = threading.main_thread().ident or 0
        self.swap_caller_limit = self.function("swap_caller_limit", 1)
        self._reset = self.function("reset_after_fork")
        host.register_at_fork(after_in_child=self._after_fork)
        self.bind = foreign.builtin_factory(b"launch", self.code.symbols["launch"])

    def function(self, name: str, arguments: int = 0) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arguments)(self.code.symbols[name])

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
