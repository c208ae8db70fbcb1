"""Native code that walks a call's arguments and builds its key; in Python that would outlast a small kernel.

A key is a tuple: the objects that it holds as themselves, and then one string of words for all the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from poolkit import cache
from poolkit.spec.classes import EXACT_UP_TO
from poolkit.system.critical import critical_section

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word

LONGEST_SETTING = 32  # a longer list is data
MOST_WORDS, MOST_LENGTHS = 384, 16


class Role(IntEnum):
    """What a reader's function gives for a value."""

    OBJECT = 0  # there is no function: the key holds the value
    SETTING = 1  # a plainer value to take its place
    ARRAY = 2  # a tuple that starts with the shape, or None
    LENGTH = 3  # an integer
    CONSTANT = 4  # the float that stands for its class


# The state of one walk. READERS, OBJECTS and VALUES are Python objects.
_READERS, _OBJECTS, _VALUES, _WORD_COUNT, _LENGTH_COUNT, _LENGTHS = range(6)
_WORDS = _LENGTHS + MOST_LENGTHS
_FAILED = 1  # the arguments have no key, or an exception is set


@critical_section()
def load_builder(readers: Mapping[type, Any]) -> Callable[..., Any]:
    from poolkit.backends.cpu.runtime import foreign, load_module

    code = load_module(f"key builder {cache.source_version('dispatch/key_builder.py')}", _emit, ["split"])
    return foreign.builtin_factory(b"split", code.address)(readers)


def _emit(p: ModuleBuilder) -> None:
    from poolkit.backends.cpu.runtime.foreign import Python

    py = Python(p)

    def check(failed: Word) -> None:
        p.return_if(failed, _FAILED)

    def push(state: Word, word: Word | int) -> None:
        check(state[_WORD_COUNT] >= MOST_WORDS)
        state[state[_WORD_COUNT] + _WORDS] = word
        state[_WORD_COUNT] += 1

    def append(state: Word, which: int, value: Word) -> None:
        check(p.call("PyList_Append", state[which], value).as_c_int())

    def integer(value: Word) -> Word:
        overflow = p.local(1)
        overflow[0] = 0
        number = p.call("PyLong_AsLongLongAndOverflow", value, overflow)
        check(overflow[0])
        return number

    @p.function
    def walk_length(state: Word, value: Word) -> None:
        """Its class, and how it stands to each earlier length: checks want some equal, or one apart."""
        check((py.type_of(value) != py.builtin(int)) | (state[_LENGTH_COUNT] >= MOST_LENGTHS))
        append(state, _VALUES, value)
        length, step = integer(value), p.variable(1)
        with p.forever():
            p.break_if(length // EXACT_UP_TO < step.get())
            step.set(step.get() * 2)
        push(state, (length + step.get() - 1) & (step.get() * -1))
        relations = p.variable(0)
        with p.loop(0, state[_LENGTH_COUNT]) as i:
            difference = length - state[i + _LENGTHS]
            relations.set(
                relations.get() * 4 + p.select((difference >= -1) & (difference <= 1), difference + 2, 0)
            )
        push(state, relations.get())
        state[state[_LENGTH_COUNT] + _LENGTHS] = length
        state[_LENGTH_COUNT] += 1

    @p.function
    def walk_items(state: Word, items: Word, first: Word) -> None:
        count = p.call("PyTuple_Size", items)
        check((count < 0) | (count > LONGEST_SETTING))
        push(state, count)
        with p.loop(first, count) as i:
            check(p.call("walk", state, p.call("PyTuple_GetItem", items, i)))

    @p.function
    def walk_reading(state: Word, role: Word, value: Word, reading: Word) -> Word:
        with p.when(role == Role.SETTING):
            p.leave(p.call("walk", state, reading))
        push(state, py.type_of(value))
        with p.when(role == Role.LENGTH):
            p.leave(p.call(walk_length, state, reading))
        append(state, _VALUES, value)
        with p.when(role == Role.CONSTANT):
            push(state, py.payload(reading))
            p.leave()
        check(reading == py.builtin(None))
        shape = p.call("PyTuple_GetItem", reading, 0)
        length = p.variable(py.builtin(0))
        with p.when(p.call("PyTuple_Size", shape) > 0):
            length.set(p.call("PyTuple_GetItem", shape, 0))
        check(p.call(walk_length, state, length.get()))
        check(p.call(walk_items, state, shape, 1))
        return p.call(walk_items, state, reading, 1)

    @p.function
    def walk(state: Word, value: Word) -> Word:
        """Each value starts with the address of its class, so that different arguments never run together."""
        kind = py.type_of(value)
        with p.when(kind == py.builtin(int)):
            push(state, kind)
            push(state, integer(value))
            p.leave()
        with p.when((value == py.builtin(None)) | (kind == py.builtin(bool))):
            push(state, value)
            p.leave()
        with p.when((kind == py.builtin(tuple)) | (kind == py.builtin(list))):
            check(p.call("PySequence_Size", value) > LONGEST_SETTING)
            push(state, py.builtin(tuple))
            items = p.call("PySequence_Tuple", value)  # a list could change under the walk
            check(items == 0)
            p.leave(py.then_release(items, p.call(walk_items, state, items, 0)))
        with p.when(kind == py.builtin(dict)):
            push(state, kind)
            push(state, p.call("PyDict_Size", value))
            cursor = p.local(3)
            cursor[0] = 0
            with p.forever():
                p.return_if(p.call("PyDict_Next", value, cursor, cursor + 8, cursor + 16).as_c_int() == 0)
                check(p.call("walk", state, cursor[1]))
                check(p.call("walk", state, cursor[2]))
        with p.when(kind != py.builtin(str)):
            reader = p.call("PyObject_GetItem", state[_READERS], kind)
            check(reader == 0)
            p.call("Py_DecRef", reader)  # the table keeps it
            check(reader == py.builtin(None))
            role = p.call("PyLong_AsLongLong", p.call("PyTuple_GetItem", reader, 0))
            with p.when(role != Role.OBJECT):
                reading = p.call("PyObject_CallOneArg", p.call("PyTuple_GetItem", reader, 1), value)
                check(reading == 0)
                p.leave(py.then_release(reading, p.call(walk_reading, state, role, value, reading)))
        push(state, kind)
        return p.call("PyList_Append", state[_OBJECTS], value).as_c_int()

    @p.function
    def build(state: Word, arguments: Word, count: Word) -> Word:
        """A new reference to the key, or 0."""
        with p.loop(0, count) as i:
            p.return_if(p.call(walk, state, arguments[i]))
        words = p.call("PyBytes_FromStringAndSize", state + 8 * _WORDS, state[_WORD_COUNT] * 8)
        p.return_if(words == 0)
        p.return_if(py.then_release(words, p.call("PyList_Append", state[_OBJECTS], words).as_c_int()))
        return p.call("PyList_AsTuple", state[_OBJECTS])

    @p.function
    def split(readers: Word, arguments: Word, count: Word) -> Word:
        state, pair = p.local(_WORDS + MOST_WORDS), p.call("PyTuple_New", 2)
        state[_READERS], state[_WORD_COUNT], state[_LENGTH_COUNT] = readers, 0, 0
        state[_OBJECTS], state[_VALUES] = p.call("PyList_New", 0), p.call("PyList_New", 0)
        key = p.variable(0)
        with p.when((pair != 0) & (state[_OBJECTS] != 0) & (state[_VALUES] != 0)):
            key.set(p.call(build, state, arguments, count))
        p.call("Py_DecRef", state[_OBJECTS])
        with p.when(key.get() == 0):
            with p.when(p.call("PyErr_Occurred")):
                p.call("Py_DecRef", state[_VALUES])
                p.call("Py_DecRef", pair)
                p.leave()
            key.set(py.builtin(None))
            p.call("Py_IncRef", key.get())
        p.call("PyTuple_SetItem", pair, 0, key.get())
        p.call("PyTuple_SetItem", pair, 1, state[_VALUES])
        return pair
