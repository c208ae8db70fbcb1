"""Native code that walks a call's arguments and builds its key; in Python that would outlast a small kernel.

A key is a tuple: the objects that it holds as themselves, and then one string of words for all the rest.
"""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from poolkit.spec.classes import EXACT_UP_TO

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.foreign import Python
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word

LONGEST_SETTING = 32  # a longer list is data
MOST_WORDS, MOST_OBJECTS, MOST_LENGTHS = 384, 96, 16


class Role(IntEnum):
    """What a reader's function gives for a value."""

    OBJECT = 0  # there is no function: the key holds the value
    SETTING = 1  # a plainer value to take its place
    ARRAY = 2  # a tuple that starts with the shape, or None
    LENGTH = 3  # an integer
    CONSTANT = 4  # the float that stands for its class


# The state of one walk: the readers, the last mode asked, and four lists, each a count and its items.
# OBJECTS and VALUES own their references.
_READERS, _MODE, _LENGTHS = range(3)
_OBJECTS = _LENGTHS + 1 + MOST_LENGTHS
_VALUES = _OBJECTS + 1 + MOST_OBJECTS
_WORDS = _VALUES + 1 + MOST_OBJECTS
_DL_TENSOR_WORDS = 6  # from dlpack.h
_ONE = 0x3FF << 52  # the bits of 1.0
_FAILED = 1  # the arguments have no key, or an exception is set


def emit_split(p: ModuleBuilder, py: Python) -> Word:
    """`split(readers, arguments, count)` gives the key, or None, and the values."""

    def check(failed: Word) -> None:
        p.return_if(failed, _FAILED)

    def append(state: Word, which: int, most: int, word: Word | int) -> None:
        check(state[which] >= most)
        state[which] += 1
        state[state[which] + which] = word

    def push(state: Word, word: Word | int) -> None:
        append(state, _WORDS, MOST_WORDS, word)

    @p.function
    def keep(state: Word, which: Word, value: Word) -> None:
        check(state[which] >= MOST_OBJECTS)
        state[which] += 1
        state[state[which] + which] = py.new_reference(value)

    def integer(value: Word) -> Word:
        overflow = p.local(1)
        overflow[0] = 0
        number = p.call("PyLong_AsLongLongAndOverflow", value, overflow)
        check(overflow[0])
        return number

    @p.function
    def walk_length(state: Word, value: Word) -> None:
        """Its class, and how it stands to each earlier length: checks want some equal, or one apart."""
        check(py.type_of(value) != py.builtin(int))
        check(p.call(keep, state, _VALUES, value))
        length, step = integer(value), p.variable(1)
        with p.forever():
            p.break_if(length // EXACT_UP_TO < step.get())
            step.set(step.get() * 2)
        push(state, (length + step.get() - 1) & (step.get() * -1))
        relations = p.variable(0)
        with p.loop(0, state[_LENGTHS]) as i:
            difference = length - state[i + (_LENGTHS + 1)]
            relations.set(
                relations.get() * 4 + p.select((difference >= -1) & (difference <= 1), difference + 2, 0)
            )
        push(state, relations.get())
        append(state, _LENGTHS, MOST_LENGTHS, length)

    @p.function
    def walk_layout(state: Word, array: Word, rank: Word, sizes: Word, strides: Word) -> Word:
        push(state, rank)
        first = p.variable(0)
        with p.loop(0, rank) as axis:
            push(state, strides[axis])
            with p.when(axis > 0):
                push(state, sizes[axis])
            first.set(sizes[0])
        check(p.call(keep, state, _VALUES, array))
        length = p.call("PyLong_FromLongLong", first.get())
        check(length == 0)
        return py.then_release(length, p.call(walk_length, state, length))

    @p.function
    def walk_items(state: Word, items: Word, first: Word) -> None:
        count = p.call("PyTuple_Size", items)
        check((count < 0) | (count > LONGEST_SETTING))
        push(state, count)
        with p.loop(first, count) as i:
            check(p.call("walk", state, py.items(items)[i]))

    @p.function
    def walk_reading(state: Word, role: Word, value: Word, reading: Word) -> Word:
        with p.when(role == Role.SETTING):
            p.leave(p.call("walk", state, reading))
        push(state, py.type_of(value))
        with p.when(role == Role.LENGTH):
            p.leave(p.call(walk_length, state, reading))
        check(p.call(keep, state, _VALUES, value))
        with p.when(role == Role.CONSTANT):
            push(state, py.payload(reading))
            p.leave()
        check(reading == py.builtin(None))
        shape = p.call("PyTuple_GetItem", reading, 0)
        check(shape == 0)
        length = p.variable(py.builtin(0))
        with p.when(p.call("PyTuple_Size", shape) > 0):
            length.set(py.items(shape)[0])
        check(p.call(walk_length, state, length.get()))
        check(p.call(walk_items, state, shape, 1))
        return p.call(walk_items, state, reading, 1)

    @p.function
    def walk_answer(state: Word, answer: Word) -> Word:
        """A new reference from a function that gives None where there is no key."""
        check(answer == 0)
        return py.then_release(answer, (answer == py.builtin(None)) | p.call("walk", state, answer))

    @p.function
    def walk_with_reader(state: Word, reader: Word, value: Word) -> Word:
        role, read, mode, view, getters = (py.items(reader)[at] for at in range(5))
        with p.when((mode != py.builtin(None)) & (mode != state[_MODE])):
            state[_MODE] = mode
            check(p.call(walk_answer, state, p.call("PyObject_CallNoArgs", mode)))
        with p.when(view != py.builtin(None)):
            tensor = p.local(_DL_TENSOR_WORDS)
            failed = p.call(p.call("PyLong_AsLongLong", view), value, tensor).as_c_int()
            with p.when(failed):
                p.call("PyErr_Clear")
                tensor[0] = tensor[1] = 0
            data, device, rank_and_dtype, sizes, strides = (tensor[at] for at in range(5))
            with p.when(data != 0):
                push(state, py.type_of(value))
                push(state, device)  # its kind and number
                push(state, rank_and_dtype)
                check(p.call(walk_layout, state, value, rank_and_dtype.as_c_int(), sizes, strides))
                with p.loop(0, p.call("PyTuple_Size", getters)) as i:
                    check(
                        p.call(walk_answer, state, p.call("PyObject_CallOneArg", py.items(getters)[i], value))
                    )
                p.leave()
        reading = p.call("PyObject_CallOneArg", read, value)
        check(reading == 0)
        role = p.call("PyLong_AsLongLong", role)
        return py.then_release(reading, p.call(walk_reading, state, role, value, reading))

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
        with p.when(kind == py.builtin(float)), p.when(((bits := py.payload(value)) == 0) | (bits == _ONE)):
            push(state, kind)  # the usual scale and fill, each a class of its own
            push(state, bits)
            p.leave(p.call(keep, state, _VALUES, value))
        with p.when(kind == py.builtin(np.ndarray)):
            *layout, dtype = py.array_fields(value)
            push(state, kind)
            check(p.call(keep, state, _OBJECTS, dtype))
            p.leave(p.call(walk_layout, state, value, *layout))
        with p.when(kind == py.builtin(tuple)):
            push(state, kind)
            p.leave(p.call(walk_items, state, value, 0))
        with p.when(kind == py.builtin(list)):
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
            with p.when(py.items(reader)[1] != py.builtin(None)):
                p.leave(p.call(walk_with_reader, state, reader, value))
        push(state, kind)
        return p.call(keep, state, _OBJECTS, value)

    @p.function
    def walk_all(state: Word, arguments: Word, count: Word) -> Word:
        with p.loop(0, count) as i:
            check(p.call(walk, state, arguments[i]))
        words = p.call("PyBytes_FromStringAndSize", state + 8 * (_WORDS + 1), state[_WORDS] * 8)
        check(words == 0)
        return py.then_release(words, p.call(keep, state, _OBJECTS, words))

    @p.function
    def as_tuple(kept: Word) -> Word:
        """It takes over the list's references. 0 if there is no memory."""
        made = p.call("PyTuple_New", kept[0])
        with p.loop(0, kept[0]) as i:
            with p.when(made):
                py.items(made)[i] = py.new_reference(kept[i + 1])
            p.call("Py_DecRef", kept[i + 1])
        return made

    @p.function
    def split(readers: Word, arguments: Word, count: Word) -> Word:
        state, pair = p.local(_WORDS + 1 + MOST_WORDS), p.local(3)
        state[_READERS] = readers
        for counter in (_MODE, _LENGTHS, _OBJECTS, _VALUES, _WORDS):
            state[counter] = 0
        failed = p.call(walk_all, state, arguments, count)
        key, values = (p.call(as_tuple, state + 8 * which) for which in (_OBJECTS, _VALUES))
        pair[0], pair[1], pair[2] = 2, key, values
        with p.when(failed):
            pair[1] = py.then_release(key, py.new_reference(py.builtin(None)))
        with p.when(p.call("PyErr_Occurred")):
            p.call("Py_DecRef", pair[1])
            p.call("Py_DecRef", values)
            p.leave()
        return p.call(as_tuple, pair)

    return split
