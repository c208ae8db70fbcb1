"""What every CUDA framework's device shares: raw copies to and from the host."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolkit.arrays.cuda import driver
from poolkit.arrays.device import Device


class CudaDevice(Device):
    backend = "cuda"
    handle: int

    def __init__(self, device: int) -> None:
        self.handle = device

    @abstractmethod
    def scratch(self, size: int, stream: int) -> tuple[object, int]:
        """An owner and a pointer for work on `stream`. Dropping the owner frees it in stream order."""

    def queued(self, arrays: Sequence[Any], stream: int) -> None:
        """Called once work on `arrays` is queued, for frameworks that give each array a stream of its own."""

    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None:
        stream, address = self.stream([array]), self.address(array)
        with driver.on_device(self.handle):
            if host.nbytes <= 8:  # a scalar travels as the arguments of memsets, which need no waiting
                words, name = (host, "D8") if host.nbytes % 4 else (host.view(np.uint32), "D32")
                for number, word in enumerate(words.tolist()):
                    driver.call(f"cuMemset{name}Async", address + number * words.itemsize, word, 1, stream)
                return
            if driver.is_capturing(stream):
                raise ValueError(
                    "A host array cannot take part in a call that a CUDA graph is capturing: the graph would "
                    "not keep its values. Move it to the device before the capture."
                )
            driver.call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, stream)
            # Page-locked memory is read after the call returns, and the caller may be about to change it.
            driver.call("cuStreamSynchronize", stream)

    def read(self, array: Any, first: int, host: np.ndarray[Any, Any]) -> None:
        stream, source = self.stream([array]), self.address(array) + first
        with driver.on_device(self.handle):
            driver.call("cuMemcpyDtoHAsync", host.ctypes.data, source, host.nbytes, stream)
            driver.call("cuStreamSynchronize", stream)

    def __str__(self) -> str:
        return f"CUDA device {self.handle}"
