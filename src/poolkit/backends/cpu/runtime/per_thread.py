"""Native code for what each thread needs around a kernel: scratch memory and a known floating-point mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Operand, Word
from poolkit.backends.cpu.target import Target

SCRATCH_KEPT = 16 << 20  # a thread frees more than this when the job ends
_LINE = 128  # Apple silicon's cache line, and the pair that x86 fetches
_MXCSR_DEFAULT = 0x1F80  # round to nearest, keep denormals, trap nothing
_MXCSR_FLAGS = 0x3F


class ThreadLocal:
    """A word of each thread's own, zero at first."""

    def __init__(self, p: ModuleBuilder, name: str) -> None:
        self._p = p
        self._key = p.static(name)

    def create(self, destructor: Operand = 0) -> Word:
        """Once in a process. Gives 0 or an error number."""
        return self._p.system.create_key(self._key, destructor)

    def get(self) -> Word:
        return self._p.system.get_local(self._key[0])

    def set(self, value: Operand) -> None:
        self._p.system.set_local(self._key[0], value)


class ThreadScratch:
    """One block a thread, which grows on demand. Its first cache line holds its size."""

    def __init__(self, p: ModuleBuilder) -> None:
        self._p, self._free = p, p.system.free()
        self._block = block = ThreadLocal(p, "scratch_key")

        @p.function
        def scratch_of_size(size: Word) -> Word:
            old = block.get()
            with p.when(old):
                p.return_if(old[0] >= size, old + _LINE)
            new = p.system.allocate(size + _LINE, _LINE)
            p.return_if(new == 0)
            new[0] = size
            block.set(new)
            p.call(self._free, old)
            return new + _LINE

        self._of_size = scratch_of_size

    def create(self) -> Word:
        return self._block.create(destructor=self._free)

    def take(self, size: Word) -> Word:
        """The address of at least `size` bytes, or 0 if there is no memory."""
        return self._p.call(self._of_size, size)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Jobs that run meanwhile take a block of their own."""
        kept = self._block.get()
        self._block.set(0)
        yield
        self._p.call(self._free, self._block.get())
        self._block.set(kept)

    def finish(self, size: Word) -> None:
        with self._p.when(size > SCRATCH_KEPT):
            self._p.call(self._free, self._block.get())
            self._block.set(0)


class FloatMode:
    """Kernels round to nearest and keep denormals, whatever another library has set on the thread."""

    def __init__(self, p: ModuleBuilder, target: Target) -> None:
        self._p, self._is_x86 = p, target.is_x86
        self._default = _MXCSR_DEFAULT if target.is_x86 else 0

    def enter(self) -> Word:
        """Gives the mode to pass to `restore`."""
        mode = self._read()
        with self._p.when(self._is_unusual(mode)):
            self._write(self._default)
        return mode

    def restore(self, mode: Word) -> None:
        with self._p.when(self._is_unusual(mode)):
            self._write(mode)

    def _is_unusual(self, mode: Word) -> Word:
        return (mode & ~_MXCSR_FLAGS if self._is_x86 else mode) != self._default

    def _read(self) -> Word:
        p = self._p
        if not self._is_x86:
            p.declare("get.fpcr", "declare i64 @llvm.aarch64.get.fpcr()")
            return p.compute("call i64 @llvm.aarch64.get.fpcr()")
        p.declare("stmxcsr", "declare void @llvm.x86.sse.stmxcsr(ptr)")
        mode = p.variable(0)
        p.emit(f"call void @llvm.x86.sse.stmxcsr(ptr {mode.pointer})")
        return p.compute(f"zext i32 {p.compute(f'load i32, ptr {mode.pointer}')} to i64")

    def _write(self, mode: Operand) -> None:
        p = self._p
        if self._is_x86:
            p.declare("ldmxcsr", "declare void @llvm.x86.sse.ldmxcsr(ptr)")
            p.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {p.variable(mode).pointer})")
        else:
            p.declare("set.fpcr", "declare void @llvm.aarch64.set.fpcr(i64)")
            p.emit(f"call void @llvm.aarch64.set.fpcr(i64 {mode})")
