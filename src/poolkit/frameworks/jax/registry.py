"""CPU plans in the form that the handler reads, filed under keys that mean the same in every process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import threading
from array import array
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from poolkit import cache
from poolkit.backends.bad_indices import raise_for_bad_indices
from poolkit.backends.base import Program
from poolkit.backends.cpu.program import as_word
from poolkit.backends.cpu.runtime import OUT_OF_MEMORY, foreign, load_module, native_entry
from poolkit.backends.cpu.runtime.compiler import using_llvm
from poolkit.backends.cpu.target import current_target
from poolkit.frameworks.jax.handler import BUCKETS, MESSAGE_BYTES, RecordField, emit_handler
from poolkit.spec.problem import ArraySpec, Problem
from poolkit.system.critical import critical_section

TARGET_NAME = "poolkit_run"

UNKNOWN_KEY = (
    "this program was compiled in another process, and its poolkit kernels are not loaded in this one. "
    "Lower the same function here first, as in jax.jit(f).lower(*args)."
)


class FiledPlan:
    """A plan with its record. XLA's buffers are the inputs, any old result, the outputs, any temporaries."""

    def __init__(self, problem: Problem, shapes: Sequence[tuple[int, ...]], program: Program):
        """`shapes` are those of the input buffers, which have length 1 along batch axes that they share."""
        self.problem, self.program = problem, program
        given = zip(shapes, problem.inputs.values(), strict=True)
        self.specs = [*(ArraySpec(shape, spec.dtype) for shape, spec in given), *problem.outputs.values()]
        self.buffers = [n + (problem.updates and n >= len(shapes)) for n in range(len(self.specs))]
        # All that decides what the buffers must be; which code fills them is this process's own affair.
        identity = repr((problem, self.specs, program.temporary_bytes, current_target().name))
        self.key = int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest(), signed=True)

    def record(self) -> array[int]:
        buffers = self.buffers + [self.buffers[-1] + 1] * bool(self.program.temporary_bytes)
        pairs = [(-1, as_word(number)) for number in self.problem.arguments.values()] + [
            (n, 0) for n in buffers
        ]
        sizes = [math.prod(shape) * dtype.size for shape, dtype in self.problem.outputs.values()]
        header = [0, self.key, self.program.address, len(pairs)]
        return array(
            "q", [*header, *(word for pair in pairs for word in pair), *sizes, self.program.temporary_bytes]
        )

    def raise_for(self, status: int, addresses: int) -> None:
        if status == OUT_OF_MEMORY:
            raise MemoryError("cannot allocate a kernel's scratch memory")
        words = (ctypes.c_uint64 * (self.buffers[-1] + 1)).from_address(addresses)
        arrays = {
            name: np.broadcast_to(_view(words[buffer], spec), whole.shape)
            for (name, whole), buffer, spec in zip(
                self.problem.inputs.items(), self.buffers, self.specs, strict=False
            )
        }
        raise_for_bad_indices(self.problem, arrays.__getitem__)


@critical_section()  # a fork must not inherit the lock
def file(plan: FiledPlan) -> None:
    """Let the handler run a plan, for good: XLA may still be running a program that Python has dropped."""
    buckets = record_buckets()
    with _lock:
        if plan.key not in _filed:
            record, bucket = plan.record(), plan.key & (BUCKETS - 1)
            record[RecordField.NEXT] = buckets[bucket]
            foreign.keep_forever((plan, record))
            _filed[plan.key] = plan
            buckets[bucket] = record.buffer_info()[0]


def record_buckets() -> ctypes.Array[ctypes.c_int64]:
    """The handler's hash table. The first call loads the handler and registers it with XLA."""
    with using_llvm():
        return _load_handler()


@functools.cache
def _load_handler() -> ctypes.Array[ctypes.c_int64]:
    describe = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(_describe)
    imports = {
        "poolkit_run_program": native_entry(),
        "poolkit_describe": ctypes.cast(describe, ctypes.c_void_p).value or 0,
    }
    key = f"XLA handler {cache.source_version('frameworks/jax/handler.py')}"
    code = load_module(key, emit_handler, ["handle", "records"], imports)
    foreign.keep_forever(describe)
    jax.ffi.register_ffi_target(TARGET_NAME, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(code.address)), "cpu")
    return (ctypes.c_int64 * BUCKETS).from_address(code.symbols["records"])


def _describe(key: int, status: int, addresses: int, message: int) -> int:
    """The one way from the handler into Python, taken only to word an error."""
    text = UNKNOWN_KEY
    try:
        if status:
            _filed[key].raise_for(status, addresses)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
    encoded = f"poolkit: {text}".encode("ascii", "replace")[: MESSAGE_BYTES - 1] + b"\0"
    ctypes.memmove(message, encoded, len(encoded))
    return 0


def _view(address: int, spec: ArraySpec) -> NDArray[Any]:
    memory = (ctypes.c_char * (math.prod(spec.shape) * spec.dtype.size)).from_address(address)
    return np.frombuffer(memoryview(memory), spec.dtype.numpy).reshape(spec.shape)


_filed: dict[int, FiledPlan] = {}
_lock = threading.Lock()
