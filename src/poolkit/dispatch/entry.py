"""Functions that Python enters in native code, by its vectorcall protocol: a frame outlasts a small kernel.

Unlike a builtin, such a function has a `__call__` in Python too, which is what `torch.compile` reads.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from ctypes import c_char_p, c_void_p, py_object
from typing import Any

from poolkit.dispatch import native
from poolkit.dispatch.call import LOOKUP
from poolkit.dispatch.key import READERS, Reader
from poolkit.dispatch.key_builder import Role

_HAS_VECTORCALL, _TP_MEMBERS, _SSIZE_T, _READ_ONLY = 1 << 11, 72, 19, 1  # from the stable ABI
_OFFSET_NAME = c_char_p(b"__vectorcalloffset__")


class Function:
    """A subclass's `__call__` dispatches `describe`. It binds, pickles and prints as a function does."""

    __slots__ = ("__dict__", "__weakref__", "_data")  # native code finds `_data` right after the header
    __call__: Callable[..., Any]

    def __init__(self, describe: Callable[..., Any]) -> None:
        self.describe, self.is_native = describe, False
        self._data = (*LOOKUP, self.__call__, describe)

    def go_native(self) -> None:
        """From now on, a hit whose first argument is a NumPy array does not reach `__call__`."""
        c_void_p.from_address(id(self) + type(self).__basicsize__ - 8).value = native.symbols()["enter"]
        self.is_native = True

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])

    def __repr__(self) -> str:
        return f"<function {self.__reduce__()} at {id(self):#x}>"


def with_vectorcall(base: type[Function]) -> Any:
    """A subclass whose objects end in one more word: the address of their native entry, or null."""

    end, name = base.__basicsize__, c_char_p(f"{base.__module__}.{base.__name__}".encode())
    # PyMemberDef[], PyType_Slot[] and PyType_Spec, word by word. Zeros end a list.
    members = (c_void_p * 10)(ctypes.cast(_OFFSET_NAME, c_void_p), _SSIZE_T, end, _READ_ONLY)
    slots = (c_void_p * 4)(_TP_MEMBERS, ctypes.addressof(members))
    spec = (c_void_p * 4)(ctypes.cast(name, c_void_p), end + 8, _HAS_VECTORCALL, ctypes.addressof(slots))
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)(("PyType_FromSpecWithBases", ctypes.pythonapi))
    made = new(spec, (base,))
    READERS[made] = Reader(Role.OBJECT)  # as `vjp`'s first argument
    return made
