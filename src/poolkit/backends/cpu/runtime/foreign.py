"""Every assumption about the layout of CPython's and NumPy's structures, with a check of them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word

_WORD = 8
TYPE_OFFSET = object.__basicsize__ - _WORD  # PyObject.ob_type ends the header
PAYLOAD_OFFSET = object.__basicsize__  # PyArrayObject.data, ob_fval and ob_size follow it
ITEMS_OFFSET = tuple.__basicsize__  # PyTupleObject.ob_item
_METH_FASTCALL = 0x80
_BUILTINS = (None, 0, "count", "data_ptr", bool, int, float, str, tuple, list, np.ndarray)
IMPORTS = {f"poolkit_builtin{number}": id(each) for number, each in enumerate(_BUILTINS)}


class Python:
    """Python's objects, in native code that is linked with IMPORTS."""

    def __init__(self, p: ModuleBuilder) -> None:
        self._p = p

    def builtin(self, value: object) -> Word:
        return self._p.external(f"poolkit_builtin{_BUILTINS.index(value)}")

    def type_of(self, value: Word) -> Word:
        return (value + TYPE_OFFSET)[0]

    def payload(self, value: Word) -> Word:
        """A float's bits, or an array's address."""
        return (value + PAYLOAD_OFFSET)[0]

    def size(self, value: Word) -> Word:
        """The length of a tuple, or of bytes."""
        return (value + PAYLOAD_OFFSET)[0]

    def items(self, value: Word) -> Word:
        """The address of a tuple's items."""
        return value + ITEMS_OFFSET

    def array_fields(self, value: Word) -> tuple[Word, Word, Word, Word]:
        """A NumPy array's rank, the addresses of its sizes and of its strides, and its dtype."""
        fields = value + PAYLOAD_OFFSET
        return fields[1].as_c_int(), fields[2], fields[3], fields[5]

    def call(self, function: Word, *arguments: Word) -> Word:
        return self._p.call("PyObject_Vectorcall", function, self._p.row(*arguments), len(arguments), 0)

    def new_reference(self, value: Word) -> Word:
        self._p.call("Py_IncRef", value)
        return value

    def then_release(self, value: Word, result: Word) -> Word:
        self._p.call("Py_DecRef", value)
        return result


class MethodDefinition(ctypes.Structure):
    """PyMethodDef, which is part of the stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def check_layouts() -> None:
    def word_at(value: object, offset: int) -> int:
        return ctypes.c_uint64.from_address(id(value) + offset).value

    view, smallest = np.arange(4)[1:], 5e-324
    if sys.implementation.name != "cpython" or (
        (word_at(view, TYPE_OFFSET), word_at(smallest, PAYLOAD_OFFSET), word_at((view,), ITEMS_OFFSET))
        != (id(np.ndarray), 1, id(view))
        or (word_at(view, PAYLOAD_OFFSET), word_at(view, PAYLOAD_OFFSET + 5 * _WORD))
        != (view.ctypes.data, id(view.dtype))
        or word_at((view,) * 3, PAYLOAD_OFFSET) != 3
    ):
        raise RuntimeError("poolkit cannot read this interpreter's objects. Use CPython.")


def builtin_factory(name: bytes, function: int) -> Callable[[object], Callable[..., Any]]:
    """Binds the native `function(self, arguments, count)` to a `self`, which the builtin keeps alive."""
    definition = MethodDefinition(name, function, _METH_FASTCALL, None)
    keep_forever(definition)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    address = ctypes.addressof(definition)
    return lambda self: new(address, self, None)


def keep_forever(owner: object) -> None:
    """Leak a reference: native threads may use the owner's memory while the interpreter shuts down."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(owner)
