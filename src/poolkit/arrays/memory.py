"""What a plan must know of the place where its arrays live: NumPy's memory, a framework's, or a device's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolkit.arrays import recycling
from poolkit.arrays.layout import dense_strides, memory_order
from poolkit.spec.problem import Shape, Strides

Allocator = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and what it takes after the shape


class Memory:
    """NumPy's. The others are subclasses."""

    def strides(self, array: Any) -> Strides:
        """In bytes."""
        return array.strides  # type: ignore[no-any-return]

    def allocator(self, shape: Shape, strides: Strides, dtype: np.dtype[Any]) -> Allocator:
        """For dense arrays like this one, whose first axis may be a little shorter."""
        if math.prod(shape) * dtype.itemsize >= recycling.ALIGNED_FROM:
            return recycling.empty, (dtype, memory_order(shape, strides))
        if strides == dense_strides(shape, dtype.itemsize) or 0 in shape:
            return np.empty, (dtype,)
        return np.ndarray, (dtype, None, 0, strides)

    def can_write(self, out: Any, inputs: Sequence[Any]) -> bool:
        """Whether `out` is writable and surely apart from the inputs."""
        for array in inputs:
            if np.may_share_memory(array, out):
                return False
        return out.flags.writeable  # type: ignore[no-any-return]

    def launcher(self, launch: Callable[..., int]) -> Callable[..., int]:
        """A program's launch, on the framework's threads."""
        return launch

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        """The values, as a NumPy array to read."""
        return array  # type: ignore[no-any-return]


def storages_are_apart(out: Any, inputs: Sequence[Any]) -> bool:
    """For PyTorch's tensors."""
    written = out.untyped_storage()
    start, size = written.data_ptr(), written.nbytes()
    for tensor in inputs:
        read = tensor.untyped_storage()
        if -read.nbytes() < read.data_ptr() - start < size:
            return False
    return True


HOST = Memory()
READ_ONLY = "the array to write is read-only. Pass a writable array, such as a copy."
