"""Critical sections: work that neither a signal's handler nor a fork may cut in two.

An exception in the middle of an import or of a call to LLVM is lost, or leaves a lock held or an object half
built. A child forked then inherits locks whose owner it does not have.
"""

from __future__ import annotations

import _signal  # `signal` spends microseconds a call on its enums
import contextlib
import functools
import importlib
import logging  # noqa: F401  # so that a fork takes its lock after waiting for sections, which may need it
import os
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType

from poolkit.system import host
from poolkit.system.finalisers import Finaliser

_SIGNALS = tuple(_signal.valid_signals())

_inside: set[int] = set()  # the threads that are in a section
_entrance = threading.RLock()  # held by a thread that is about to fork


@contextlib.contextmanager
def critical_section() -> Iterator[None]:
    """Signal handlers and other threads' forks wait until the block, or the decorated function, has ended.

    It is for imports, planning and compiling, and must not run kernels or the caller's code, which may take
    any time. Sections nest, and any number of threads may be in one.
    """
    thread = threading.get_ident()
    if thread in _inside:
        yield
        return
    signals = _HeldSignals()
    try:
        signals.hold()
        with _entrance:
            _inside.add(thread)
        yield
    finally:
        _inside.discard(thread)
        signals.release()
        signals.deliver()


@functools.cache
def import_module(name: str) -> ModuleType:
    """Import a module late, in a critical section."""
    with critical_section():
        return importlib.import_module(name)


class _HeldSignals:
    """Stands in for each handler written in Python. Masking would not do: any thread can take a signal."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._heard: dict[int, FrameType | None] = {}
        self._holder: int | None = None  # a process, since another thread may fork it meanwhile

    def hold(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        with contextlib.suppress(ValueError):  # an embedded interpreter's main thread may get no signals
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self._hear)
        self._holder = os.getpid()

    def release(self) -> None:
        try:
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._hear:
                    _set_handler(number, handler)
        finally:
            self._holder = None

    def deliver(self) -> None:
        if self._heard:
            number, frame = self._heard.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def _hear(self, number: int, frame: FrameType | None) -> None:
        if self._holder == os.getpid():
            self._heard[number] = frame
        else:
            self._handlers[number](number, frame)


def _set_handler(number: int, handler: object) -> None:
    """Change Python's handler alone. A native library may have put its own in front, or set flags."""
    host.keeping_native_handler(number, lambda: _signal.signal(number, handler))


_held_by_fork: list[_HeldSignals] = []


def _before_fork() -> None:
    signals = _HeldSignals()
    signals.hold()  # Python discards what a fork's hooks raise
    _entrance.acquire()
    _held_by_fork.append(signals)
    while _inside - {threading.get_ident()}:
        time.sleep(0.001)


def _after_fork() -> _HeldSignals:
    signals = _held_by_fork.pop()
    _entrance.release()
    signals.release()
    return signals


host.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: Finaliser(_after_fork().deliver),  # delivered once this hook has returned
    after_in_child=_after_fork,
)
