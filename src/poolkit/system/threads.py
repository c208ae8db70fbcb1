"""How many threads CPU kernels use."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
from typing import SupportsIndex

import threadpoolctl

from poolkit.system.machine import usable_cores

MAX_THREADS = 1024

# The thread pool reads this word at each launch, so a change needs no new plan. Zero: not yet decided.
limit = ctypes.c_int64(0)


def get_num_threads() -> int:
    """The most threads that a call on the CPU uses, the caller's included. Small calls use fewer.

    The default is POOLKIT_NUM_THREADS, else the cores that this process may use (its affinity and its
    container's quota), lowered to OMP_NUM_THREADS if that is set.

    >>> import poolkit as pk
    >>> pk.get_num_threads() >= 1
    True
    """
    if not limit.value:
        limit.value = min(_default(), MAX_THREADS)
    return limit.value


def set_num_threads(n: SupportsIndex) -> None:
    """Use at most `n` threads a call from now on, in the whole process. No result depends on it.

    >>> import poolkit as pk
    >>> before = pk.get_num_threads()
    >>> pk.set_num_threads(1)
    >>> pk.get_num_threads()
    1
    >>> pk.set_num_threads(before)
    """
    if isinstance(n, bool) or not isinstance(n, SupportsIndex):
        raise TypeError(f"set_num_threads: n is {n!r}. Pass a whole number of threads.")
    count = operator.index(n)
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n is {count}. Pass a number from 1 to {MAX_THREADS}.")
    limit.value = count


def _default() -> int:
    if text := os.environ.get("POOLKIT_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(
                f"POOLKIT_NUM_THREADS is {text!r}. Set it to a positive whole number, or unset it."
            )
        return int(text)
    # This variable is other libraries' too, and may list a count for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cores = usable_cores()
    return min(int(outermost), cores) if outermost.isdecimal() and int(outermost) else cores


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """Lets `threadpoolctl.threadpool_limits` govern poolkit."""

    user_api = internal_api = "poolkit"
    # threadpoolctl finds a pool by its shared library. Ours is generated, so NumPy's stands in for it.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(max(1, min(num_threads, MAX_THREADS)))

    def get_version(self) -> str | None:
        return getattr(sys.modules["poolkit"], "__version__", None)


threadpoolctl.register(_Controller)
