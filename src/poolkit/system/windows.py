"""Windows on x86-64. `posix` defines the same names, and says what each is for."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import msvcrt
import os
import struct
import sys
import winreg
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Operand, Word

assert sys.platform == "win32"  # tells type checkers elsewhere to stop here

_kernel32, _advapi32 = ctypes.WinDLL("kernel32"), ctypes.WinDLL("advapi32")
_LIBRARIES = (ctypes.pythonapi, ctypes.CDLL("ucrtbase"), _kernel32, ctypes.WinDLL("ntdll"))
_THIS_PROCESS, _THIS_TOKEN = c_void_p(-1), c_void_p(-4)
_FILE_OBJECT = _OWNER_INFORMATION = _TOKEN_USER = 1
_LOCAL_SYSTEM, _ADMINISTRATORS = 22, 26  # in WELL_KNOWN_SID_TYPE
_DWORD = 0xFFFF_FFFF

USES_JIT_LINK = False  # llvmlite has none here
# COFF's unwind tables hold 32-bit offsets from an image's base, which loose sections do not have. The
# calling convention and the stack probes (ntdll's `__chkstk`) follow the system, whatever the format.
OBJECT_FORMAT = "-elf"
ONLY_IF_LOADED = 0
HUGE_PAGE_ADVICE: int | None = None


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Windows cannot fork."""


def processor_name() -> str | None:
    path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    return None


def cores() -> int:
    # A mask covers one group of 64 cores, and a process that has not narrowed it may use the others too.
    ours, everyones = _affinity()
    return ours.bit_count() if ours != everyones else os.cpu_count() or 1


def keep_to_cores(count: int) -> None:
    ours, _ = _affinity()
    bits = [1 << core for core in range(64) if ours >> core & 1]
    if count < len(bits):
        _kernel32.SetProcessAffinityMask(_THIS_PROCESS, c_size_t(sum(bits[:count])))


def _affinity() -> tuple[int, int]:
    ours, everyones = c_size_t(), c_size_t()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, byref(ours), byref(everyones))
    return ours.value, everyones.value


def physical_memory() -> int:
    status = (c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
    _kernel32.GlobalMemoryStatusEx(status)
    return int(status[1])


def peak_memory() -> int:
    counters = (c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS
    _kernel32.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
    return int(counters[1])


def peak_memory_of_children() -> int | None:
    return None


def map_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def cache_home() -> str:
    return os.environ.get("LOCALAPPDATA") or r"~\AppData\Local"


def is_private(descriptor: int) -> bool:
    """This goes by the owner. Who else may write is inherited from the folder."""
    file, owner, security = c_void_p(msvcrt.get_osfhandle(descriptor)), c_void_p(), c_void_p()
    if _advapi32.GetSecurityInfo(
        file, _FILE_OBJECT, _OWNER_INFORMATION, byref(owner), None, None, None, byref(security)
    ):
        return False
    try:
        user = (c_void_p * 16)()  # TOKEN_USER starts with the address of the identifier that follows it
        is_known = owner.value and _advapi32.GetTokenInformation(
            _THIS_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(c_uint32())
        )
        return bool(is_known) and (
            bool(_advapi32.EqualSid(owner, c_void_p(user[0])))
            or any(_advapi32.IsWellKnownSid(owner, kind) for kind in (_LOCAL_SYSTEM, _ADMINISTRATORS))
        )
    finally:
        _kernel32.LocalFree(security)


def keeping_native_handler(signal: int, change: Callable[[], object]) -> None:
    """Libraries hear Ctrl-C through the console's own list of handlers, which Python leaves alone."""
    change()


def imports_of(code: bytes) -> dict[str, int]:
    """The linker would take each name from the newest DLL that has it, such as another C library."""
    found = {}
    for name in _undefined_symbols(code):
        for library in _LIBRARIES:
            with contextlib.suppress(AttributeError):
                found[name] = ctypes.cast(library[name], c_void_p).value or 0
                break
    return found


def _undefined_symbols(elf: bytes) -> Iterator[str]:
    headers, count = struct.unpack_from("<40xQ12xH", elf)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[headers : headers + 64 * count]))
    start, size, link = next(rest for kind, *rest in sections if kind == 2)  # SHT_SYMTAB
    names = elf[sections[link][1] :]
    for name, section in struct.iter_unpack("<I2xH16x", elf[start : start + size]):
        if name and not section:
            yield names[name : names.index(0, name)].decode()


class NativeCalls:
    def __init__(self, p: ModuleBuilder) -> None:
        self._p = p

    def now_ns(self) -> Word:
        clock = self._p.local(2)
        self._p.call("QueryPerformanceCounter", clock)
        self._p.call("QueryPerformanceFrequency", clock + 8)
        ticks, rate = clock[0], clock[1]
        return ticks // rate * 10**9 + ticks % rate * 10**9 // rate

    def sleep(self, microseconds: Operand) -> None:
        """The shortest sleep may take 16 ms, so less than half a millisecond only yields the core."""
        self._p.call("Sleep", (microseconds + 500) // 1000)

    def allocate(self, size: Word, alignment: int) -> Word:
        return self._p.call("_aligned_malloc", size, alignment)

    def free(self) -> Word:
        return self._p.external("_aligned_free")

    def thread_id(self) -> Word:
        return self._p.call("GetCurrentThreadId") & _DWORD

    def start_thread(self, function: Word, argument: Word) -> Word:
        handle = self._p.call("CreateThread", 0, 0, function, argument, 0, 0)
        with self._p.when(handle):
            self._p.call("CloseHandle", handle)
        return handle != 0

    def create_key(self, place: Word, destructor: Operand) -> Word:
        """Fibre-local, since only those words have destructors."""
        place[0] = key = self._p.call("FlsAlloc", destructor) & _DWORD
        return self._p.select(key == _DWORD, errno.EAGAIN, 0)

    def get_local(self, key: Word) -> Word:
        return self._p.call("FlsGetValue", key)

    def set_local(self, key: Word, value: Operand) -> None:
        self._p.call("FlsSetValue", key, value)

    def initialise(self, lock: Word, condition: Word) -> None:
        self._p.call("InitializeSRWLock", lock)
        self._p.call("InitializeConditionVariable", condition)

    def acquire(self, lock: Word) -> None:
        self._p.call("AcquireSRWLockExclusive", lock)

    def release(self, lock: Word) -> None:
        self._p.call("ReleaseSRWLockExclusive", lock)

    def wait(self, condition: Word, lock: Word) -> None:
        self._p.call("SleepConditionVariableSRW", condition, lock, _DWORD, 0)  # with no time limit

    def notify(self, condition: Word) -> None:
        self._p.call("WakeConditionVariable", condition)
