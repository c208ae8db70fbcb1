"""Compiling, caching and launching CPU kernels.

A kernel is LLVM IR that defines

    i64 @kernel(ptr operands, ptr parameters, i64 begin, i64 end, ptr scratch, ptr poller)

`operands` holds the address of each array, `parameters` the job's sizes and constants. The kernel
does the tasks in [begin, end), a range that is never empty, and returns 0 or a status. How the tasks are cut
into ranges, and which thread gets which, must not change the result. `scratch` is the thread's own, aligned
to 64 bytes, and holds nothing of use when the call begins. A kernel whose tasks are long calls
`poller[0](poller)` now and then, and returns at once if that gives a status.
"""

from poolkit.backends.cpu.runtime.compiler import assembly
from poolkit.backends.cpu.runtime.jit import Compiled, compile_kernel, load_module
from poolkit.backends.cpu.runtime.job import Job, caller_limit, native_entry, openmp_caller
from poolkit.backends.cpu.runtime.records import MAX_OPERANDS, OUT_OF_MEMORY

__all__ = [
    "MAX_OPERANDS",
    "OUT_OF_MEMORY",
    "Compiled",
    "Job",
    "assembly",
    "caller_limit",
    "compile_kernel",
    "load_module",
    "native_entry",
    "openmp_caller",
]
