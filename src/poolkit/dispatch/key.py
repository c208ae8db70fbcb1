"""A call's key: equal for two calls only if one route serves both.

It holds what picks the code: settings, types, strides, and of each array all sizes but the first. Lengths
and floats are in it only by class (see `spec.classes`), and travel beside it with the arrays. Python's own
equality would not do: 2 equals 2.0, which is no window, and 0.0 equals -0.0, which is another fill.

Those *values* are, in order of appearance, each array followed by its length, each float, and each integer
under the keyword `count`. That keyword is for lengths of the problem, which go nowhere else and so may vary.
"""

from __future__ import annotations

import ctypes
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolkit.arrays.device import Device
from poolkit.dispatch.frameworks import framework_of_type
from poolkit.dispatch.key_builder import Role
from poolkit.spec.classes import typical
from poolkit.spec.footprint import Footprint
from poolkit.spec.post import PostOp

Key = tuple[int, bytes, tuple[Any, ...]]  # its hash, its words and its objects


class Reader(NamedTuple):
    role: Role
    read: Callable[[Any], Any] | None = None
    mode: Callable[[], Any] | None = None  # see `Framework.layout_reader`
    view: int | None = None  # a C function that fills a DLTensor, ten times quicker than `read`


class _Readers(dict[type, Reader | None]):
    """How a value enters a key, by its class. The builder knows integers, strings, sequences and ndarray."""

    def __missing__(self, kind: type) -> Reader | None:
        return self.setdefault(kind, _reader(kind))


def _reader(kind: type) -> Reader | None:
    if issubclass(kind, type | np.dtype | types.FunctionType | types.ModuleType | Device | Footprint):
        return Reader(Role.OBJECT)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "Size"):
        return Reader(Role.SETTING, tuple) if issubclass(kind, tuple) else Reader(Role.OBJECT)
    if issubclass(kind, np.generic):
        plain = {"b": bool, "i": int, "u": int, "f": float}.get(np.dtype(kind).kind)
        return Reader(Role.SETTING, plain) if plain and np.dtype(kind).itemsize <= 8 else None
    framework = framework_of_type(kind)  # type: ignore[arg-type]
    read = framework and framework.layout_reader(kind)
    if not read:
        return None
    mode = getattr(framework, "current_mode", None)
    return Reader(Role.ARRAY, read, mode, mode and _dlpack_view(kind))


def _dlpack_view(kind: type) -> int | None:
    """`dltensor_from_py_object_no_sync`, where a class has version 1 of DLPack's C exchange API."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None or isinstance(capsule, int):  # as it was in a draft
        return None
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)
    words = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    return (words[5] or None) if words[0] % 2**32 == 1 else None


READERS = _Readers(
    {
        float: Reader(Role.CONSTANT, typical),
        PostOp: Reader(Role.SETTING, operator.attrgetter("step.name", "step.constants", "operands")),
    }
)
