"""Linux and macOS. `windows` defines the same names."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Operand, Word

assert sys.platform != "win32"  # tells type checkers there to stop here

_IS_MACOS = sys.platform == "darwin"
_RUSAGE_UNIT = 1 if _IS_MACOS else 1024
_SIGACTION_BYTES = 256  # more than any C library's `struct sigaction`
_libc = ctypes.PyDLL(None)

USES_JIT_LINK = True  # it keeps a library's sections together, as the small code model needs
OBJECT_FORMAT = ""  # a suffix to the process's triple
ONLY_IF_LOADED = os.RTLD_NOLOAD
HUGE_PAGE_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)

register_at_fork = os.register_at_fork


def processor_name() -> str | None:
    if _IS_MACOS:
        name = ctypes.create_string_buffer(256)
        size = ctypes.c_size_t(len(name))
        _libc.sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
        return name.value.decode() or None
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None


def cores() -> int:
    """Those in the process's affinity mask. macOS has no such mask."""
    return (os.cpu_count() or 1) if _IS_MACOS else len(os.sched_getaffinity(0))


def keep_to_cores(count: int) -> None:
    """Narrow the affinity mask to its first cores."""
    if not _IS_MACOS:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory() -> int:
    """The most bytes that the process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT


def peak_memory_of_children() -> int | None:
    """That of the largest child that has ended, if the system keeps it."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _RUSAGE_UNIT


def map_memory(size: int) -> mmap.mmap:
    """Fresh pages, which a forked child does not share."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or ("~/Library/Caches" if _IS_MACOS else "~/.cache")


def is_private(descriptor: int) -> bool:
    """Whether an open file can only be this user's work, or root's, as in a container image."""
    status = os.fstat(descriptor)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def keeping_native_handler(signal: int, change: Callable[[], object]) -> None:
    """Call `change`, and undo what it does to the signal's action in the C library."""
    action = (ctypes.c_char * _SIGACTION_BYTES)()
    _libc.sigaction(signal, None, action)
    try:
        change()
    finally:
        _libc.sigaction(signal, action, None)


def imports_of(code: bytes) -> dict[str, int]:
    """Addresses for those of an object file's symbols that the linker must not look for itself."""
    return {}


class NativeCalls:
    """Emits calls to the system. Locks and conditions are addresses of 64 bytes each."""

    def __init__(self, p: ModuleBuilder) -> None:
        self._p = p

    def now_ns(self) -> Word:
        clock = self._p.local(2)
        self._p.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
        return clock[0] * 10**9 + clock[1]

    def sleep(self, microseconds: Operand) -> None:
        self._p.call("usleep", microseconds)

    def allocate(self, size: Word, alignment: int) -> Word:
        """0 if there is no memory."""
        place = self._p.local(1)
        failed = self._p.call("posix_memalign", place, alignment, size).as_c_int()
        return self._p.select(failed, 0, place[0])

    def free(self) -> Word:
        """The function that undoes `allocate`."""
        return self._p.external("free")

    def thread_id(self) -> Word:
        """As `threading.get_ident` gives it."""
        return self._p.call("pthread_self")

    def start_thread(self, function: Word, argument: Word) -> Word:
        """Nobody joins it. Gives whether it has started."""
        handle = self._p.local(1)
        has_started = self._p.call("pthread_create", handle, 0, function, argument).as_c_int() == 0
        with self._p.when(has_started):
            self._p.call("pthread_detach", handle[0])
        return has_started

    def create_key(self, place: Word, destructor: Operand) -> Word:
        """Stores the key of a thread-local word in a zeroed place. Gives 0 or an error number."""
        return self._p.call("pthread_key_create", place, destructor).as_c_int()

    def get_local(self, key: Word) -> Word:
        return self._p.call("pthread_getspecific", key)

    def set_local(self, key: Word, value: Operand) -> None:
        self._p.call("pthread_setspecific", key, value)

    def initialise(self, lock: Word, condition: Word) -> None:
        self._p.call("pthread_mutex_init", lock, 0)
        self._p.call("pthread_cond_init", condition, 0)

    def acquire(self, lock: Word) -> None:
        self._p.call("pthread_mutex_lock", lock)

    def release(self, lock: Word) -> None:
        self._p.call("pthread_mutex_unlock", lock)

    def wait(self, condition: Word, lock: Word) -> None:
        self._p.call("pthread_cond_wait", condition, lock)

    def notify(self, condition: Word) -> None:
        self._p.call("pthread_cond_signal", condition)
