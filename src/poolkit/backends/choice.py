"""The back ends, and which of them the caller has chosen."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import cast

from poolkit.backends.base import Backend
from poolkit.system.critical import import_module

BACKENDS = {
    "cpu": "cpu",
    "cuda": "gpu.runtime.cuda",
    "opencl": "gpu.runtime.opencl",
    "reference": "reference",
}
# Their kernels take long to generate, and each launch sizes its own grid, so a plan serves more lengths.
PLANNED_BY_OCTAVES = ("cuda", "opencl")

chosen_backend: contextvars.ContextVar[str | None] = contextvars.ContextVar("backend", default=None)


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"there is no back end {name!r}. Choose from: {', '.join(BACKENDS)}.")
    return cast(Backend, import_module(f"poolkit.backends.{BACKENDS[name]}"))


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "cpu", "cuda", "opencl" or "reference" until the block ends.

    Host arrays are copied to a device and back. A back end that is missing raises.

    >>> with pk.use_backend("reference"):
    ...     pk.max_pool([1, 3, 2, 0], 2).tolist()
    [3, 2]
    """
    backend = backend_named(name)
    if hasattr(backend, "default_device"):
        backend.default_device()  # raises if there is no driver or device
    token = chosen_backend.set(name)
    try:
        yield
    finally:
        chosen_backend.reset(token)
