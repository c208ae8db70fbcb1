"""Device arrays that trace nothing: CuPy's, PyOpenCL's, and any other with a CUDA exchange protocol."""

from __future__ import annotations

from typing import Any

from poolkit.arrays.device import device_of
from poolkit.arrays.layout import memory_order
from poolkit.dispatch import device_plan
from poolkit.dispatch.device_plan import execute as run
from poolkit.frameworks import host
from poolkit.spec.problem import Order

__all__ = ["copy", "order_of", "run"]


def order_of(array: Any) -> Order:
    device = device_of(array)
    if device is None:
        return host.order_of(array)
    return memory_order(tuple(array.shape), device.strides(array))


def copy(array: Any) -> Any:
    device = device_of(array)
    if device is None:
        return host.copy(array)
    return device_plan.copy(device, array)
