"""What a call would run, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolkit.api.coercion import spec_of
from poolkit.api.public import describe_call
from poolkit.arrays.device import device_of
from poolkit.arrays.layout import dense_strides
from poolkit.arrays.memory import HOST
from poolkit.backends.base import Kernel
from poolkit.backends.choice import chosen_backend
from poolkit.dispatch.frameworks import framework_of
from poolkit.dispatch.plan import plan_for
from poolkit.spec.problem import ArraySpec, Strides
from poolkit.system.critical import critical_section


@dataclass(frozen=True, repr=False)
class Explanation:
    operation: str
    backend: str
    _kernel: Kernel
    bytes_read: int
    bytes_written: int

    @property
    def kernel(self) -> str:
        return self._kernel.name

    @property
    def source(self) -> str:
        """The generated code."""
        with critical_section():
            return self._kernel.source()

    def __repr__(self) -> str:
        lines = [
            f"{self.operation} on {self.backend}: {self.kernel}",
            f"  why: {self._kernel.reason}",
            *(f"  not {name}: {reason}" for name, reason in self._kernel.declined.items()),
            *(f"  {name}: {value}" for name, value in self._kernel.schedule.items()),
            f"  reads {self.bytes_read:,} bytes, writes {self.bytes_written:,}",
        ]
        return "\n".join(lines)


def explain(op: Callable[..., Any], *args: Any, backend: str | None = None, **kwargs: Any) -> Explanation:
    """Say what `op(*args, **kwargs)` would run, without running it or needing a device.

    The answer prints well, and its `.source` is the generated code.

    >>> pk.explain(pk.max_pool, np.zeros((8, 64, 64), np.float32), (2, 2)).bytes_written
    32768
    """
    call = describe_call(op, *args, **kwargs)
    devices = filter(None, map(device_of, (*call.inputs, call.out)))
    backend = backend or chosen_backend.get() or next((device.backend for device in devices), "cpu")
    out_strides = None if call.out is None else _strides(call.out)
    plan = plan_for(call.problem, backend, HOST, [_strides(array) for array in call.inputs], out_strides)
    return Explanation(
        op.__name__, backend, plan.kernel, _bytes(call.problem.inputs), _bytes(call.problem.outputs)
    )


def _strides(array: Any) -> Strides:
    if isinstance(array, np.ndarray):
        return array.strides
    shape, dtype = spec_of(array, "array")
    return dense_strides(shape, dtype.size, framework_of([array]).order_of(array))


def _bytes(specs: Mapping[str, ArraySpec]) -> int:
    return sum(math.prod(shape) * dtype.size for shape, dtype in specs.values())
