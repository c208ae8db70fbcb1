"""Finalisers that cannot swallow Ctrl-C.

Python runs a signal's handler in whatever code the main thread reaches next, and discards what `__del__` or
a weak reference's callback raises. So on that thread a finaliser here runs no Python code at all. It queues
its action and asks for a pending call, which comes a few bytecodes later and raises into the program.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable

from poolkit.system import host


def as_finaliser(action: Callable[[], object]) -> Callable[[], object]:
    """A value for one object's `__del__` slot, made of builtins alone. At exit `action` is not called.

    The action may run between any two bytecodes of any thread, so it must take no lock and raise nothing.
    """
    return zip(map(_due.append, (action,)), _wakes).__next__  # noqa: B905  # a keyword takes 0.1 microseconds


class Finaliser:
    """Calls `action` once the last reference to this object has gone."""

    __slots__ = ("__del__",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.__del__ = as_finaliser(action)


class _Runner:
    """A pending call is a C function that gives 0, or -1 with an exception. `PyObject_IsTrue` of this is."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run, self._is_finalizing = run, sys.is_finalizing  # globals are cleared at exit

    def __bool__(self) -> bool:
        if not self._is_finalizing():
            self._run()
        return False

    def as_pending_call(self) -> Callable[[], object]:
        """A builtin that has the main thread run this soon."""
        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", api))(self)  # the interpreter only borrows it
        add = ctypes.PYFUNCTYPE(ctypes.c_int)(("Py_AddPendingCall", api))
        return functools.partial(add, ctypes.cast(api.PyObject_IsTrue, pointer), pointer(id(self)))


def _run_due() -> None:
    while _due:
        try:
            action = _due.popleft()
        except IndexError:  # another thread was quicker
            return
        action()


class _Thread(threading.local):
    # No handler runs on other threads, so they need not wait for the main one, which may be asleep.
    wake: Callable[[], object] = _Runner(_run_due).__bool__


def _become_main_thread() -> None:
    _thread.wake = _run_due_soon


_due: collections.deque[Callable[[], object]] = collections.deque()
_thread = _Thread()
_wakes = map(operator.methodcaller("wake"), itertools.repeat(_thread))  # each step wakes its own thread
_run_due_soon = _Runner(_run_due).as_pending_call()
_Runner(_become_main_thread).as_pending_call()()  # any thread may be the one that imports this
host.register_at_fork(after_in_child=_become_main_thread)
