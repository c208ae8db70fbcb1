"""Native code that walks a call's arguments and builds its key; in Python that would outlast a small kernel.

A key is a string of words, and the objects that it holds as themselves. It is built on the stack, with a
running hash, and only a miss makes Python objects of it.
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
_SPARE = 32  # more references than one value, the lookup and the route's lengths add after the last check


class Role(IntEnum):
    """What a reader's function gives for a value."""

    OBJECT = 0  # there is no function: the key holds the value
    SETTING = 1  # a plainer value to take its place
    ARRAY = 2  # a tuple that starts with the shape, or None
    CONSTANT = 3  # the float that stands for its class


# The state of a call: the readers, the last mode asked and its getters, the hash, and five lists, each a
# count and its items. OWNED has the references to release when the call ends. The others borrow theirs.
_READERS, _MODE, _GETTERS, HASH, _LENGTHS = range(5)
OBJECTS = _LENGTHS + 1 + MOST_LENGTHS
VALUES = OBJECTS + 1 + MOST_OBJECTS
OWNED = VALUES + 1 + MOST_OBJECTS
WORDS = OWNED + 1 + MOST_OBJECTS + _SPARE
STATE_WORDS = WORDS + 1 + MOST_WORDS
_DL_TENSOR_WORDS = 6  # from dlpack.h
_ONE, _EXPONENT = 0x3FF << 52, 0x7FF << 52  # of a float's bits
_MIXER = 0x2545F4914F6CDD1D  # an odd number with no pattern in its bits
_FAILED = 1  # the arguments have no key, or an exception is set


def append(state: Word, which: int, word: Word) -> Word:
    state[which] = count = state[which] + 1
    state[count + which] = word
    return word


def emit_walk(p: ModuleBuilder, py: Python) -> Word:
    """`walk_call` fills the state, and gives 0 if there is a key."""

    def check(failed: Word) -> None:
        p.return_if(failed, _FAILED)

    def keep(state: Word, which: int, word: Word, most: int = MOST_OBJECTS) -> None:
        check(state[which] >= most)
        append(state, which, word)

    def own(state: Word, reference: Word) -> Word:
        check(reference == 0)
        return append(state, OWNED, reference)

    def push(state: Word, word: Word) -> None:
        keep(state, WORDS, word, MOST_WORDS)
        mixed = (state[HASH] ^ word) * _MIXER
        state[HASH] = mixed ^ (mixed >> 32)

    def integer(value: Word) -> Word:
        overflow = p.row(0)
        number = p.call("PyLong_AsLongLongAndOverflow", value, overflow)
        check(overflow[0])
        return number

    def is_usual(bits: Word) -> Word:
        """The usual scales and fills, each a class of its own: 0, 1, infinities and NaN."""
        return (bits == 0) | (bits == _ONE) | (bits & _EXPONENT == _EXPONENT)

    @p.function
    def walk_object(state: Word, value: Word) -> None:
        check((its_hash := p.call("PyObject_Hash", value)) == -1)
        push(state, its_hash)
        keep(state, OBJECTS, value)

    @p.function
    def walk_length(state: Word, value: Word, length: Word) -> None:
        """Its class, and how it stands to each earlier length: checks want some equal, or one apart."""
        keep(state, VALUES, value)
        step, relations = p.variable(1), p.variable(0)
        with p.forever():
            p.break_if(length // EXACT_UP_TO < step.get())
            step.set(step.get() * 2)
        push(state, (length + step.get() - 1) & (step.get() * -1))
        with p.loop(0, state[_LENGTHS]) as i:
            difference = length - state[i + (_LENGTHS + 1)]
            relations.set(
                relations.get() * 4 + p.select((difference >= -1) & (difference <= 1), difference + 2, 0)
            )
        push(state, relations.get())
        keep(state, _LENGTHS, length, MOST_LENGTHS)

    @p.function
    def walk_layout(state: Word, array: Word, rank: Word, sizes: Word, strides: Word) -> Word:
        push(state, rank)
        first = p.variable(0)
        with p.loop(0, rank) as axis:
            push(state, strides[axis])
            with p.when(axis > 0):
                push(state, sizes[axis])
            first.set(sizes[0])
        keep(state, VALUES, array)
        return p.call(walk_length, state, own(state, p.call("PyLong_FromLongLong", first.get())), first.get())

    @p.function
    def walk_items(state: Word, items: Word, count: Word, are_lengths: Word) -> None:
        check(count > LONGEST_SETTING)
        push(state, count)
        with p.loop(0, count) as i:
            check(p.call("walk", state, items[i], are_lengths))

    @p.function
    def walk_reading(state: Word, value: Word, reading: Word) -> Word:
        """An array that only Python can read."""
        check(py.type_of(reading) != py.builtin(tuple))
        shape, length = (
            own(state, p.call("PySequence_Tuple", py.items(reading)[0])),
            p.variable(py.builtin(0)),
        )
        with p.when(py.size(shape)):
            length.set(py.items(shape)[0])
        keep(state, VALUES, value)
        check(p.call("walk", state, length.get(), True))
        check(p.call(walk_items, state, py.items(shape) + 8, py.size(shape) - 1, False))
        return p.call(walk_items, state, py.items(reading) + 8, py.size(reading) - 1, False)

    @p.function
    def walk_with_reader(state: Word, reader: Word, value: Word, is_length: Word) -> Word:
        role, read, mode, view = (py.items(reader)[at] for at in range(4))
        with p.when((mode != py.builtin(None)) & (mode != state[_MODE])):
            state[_MODE], state[_GETTERS] = mode, own(state, py.call(mode))
            check(state[_GETTERS] == py.builtin(None))
            push(state, state[_GETTERS])
        with p.when(view != py.builtin(None)):
            tensor = p.local(_DL_TENSOR_WORDS)
            with p.when(p.call(p.call("PyLong_AsLongLong", view), value, tensor).as_c_int()):
                p.call("PyErr_Clear")
                tensor[0] = 0
            data, device, rank_and_dtype, sizes, strides = (tensor[at] for at in range(5))
            with p.when(data != 0):
                for word in (py.type_of(value), device, rank_and_dtype):
                    push(state, word)
                check(p.call(walk_layout, state, value, rank_and_dtype.as_c_int(), sizes, strides))
                with p.loop(0, py.size(state[_GETTERS])) as i:
                    answer = own(state, py.call(py.items(state[_GETTERS])[i], value))
                    check(p.call("walk", state, answer, False))
                p.leave()
        reading, role = own(state, py.call(read, value)), p.call("PyLong_AsLongLong", role)
        with p.when(role == Role.SETTING):
            p.leave(p.call("walk", state, reading, is_length))
        push(state, py.type_of(value))
        with p.when(role == Role.CONSTANT):
            push(state, py.payload(reading))
            keep(state, VALUES, value)
            p.leave()
        push(state, reader)  # so that these words cannot pass for a DLTensor's
        return p.call(walk_reading, state, value, reading)

    @p.function
    def walk(state: Word, value: Word, is_length: Word) -> Word:
        """Each value starts with the address of its class, so that different arguments never run together."""
        check(state[OWNED] > MOST_OBJECTS)
        kind = py.type_of(value)
        with p.when(kind == py.builtin(int)):
            push(state, kind + is_length)
            number = integer(value)
            with p.when(is_length):
                p.leave(p.call(walk_length, state, value, number))
            push(state, number)
            p.leave()
        with p.when((value == py.builtin(None)) | (kind == py.builtin(bool))):
            push(state, value)
            p.leave()
        with p.when(kind == py.builtin(float)), p.when(is_usual(bits := py.payload(value))):
            push(state, kind)
            push(state, bits)
            keep(state, VALUES, value)
            p.leave()
        with p.when(kind == py.builtin(np.ndarray)):
            *layout, dtype = py.array_fields(value)
            push(state, kind)
            check(p.call(walk_object, state, own(state, py.new_reference(dtype))))
            p.leave(p.call(walk_layout, state, value, *layout))
        with p.when(kind == py.builtin(tuple)):
            push(state, kind)
            p.leave(p.call(walk_items, state, py.items(value), py.size(value), is_length))
        with p.when(kind == py.builtin(list)):
            check(p.call("PyList_Size", value) > LONGEST_SETTING)
            items = own(state, p.call("PyList_AsTuple", value))  # a list could change under the walk
            p.leave(p.call("walk", state, items, is_length))
        with p.when(kind != py.builtin(str)):
            reader = p.variable(p.call("PyDict_GetItem", state[_READERS], kind))  # none is ever removed
            with p.when(reader.get() == 0):
                reader.set(own(state, p.call("PyObject_GetItem", state[_READERS], kind)))
            check(reader.get() == py.builtin(None))
            with p.when(py.items(reader.get())[1] != py.builtin(None)):
                p.leave(p.call(walk_with_reader, state, reader.get(), value, is_length))
        push(state, kind)
        return p.call(walk_object, state, value)

    @p.function
    def walk_call(
        state: Word, readers: Word, chosen: Word, describe: Word, args: Word, count: Word, keywords: Word
    ) -> None:
        """`keywords` is a dictionary; or the names of the values that follow `args`; or null."""

        def walk_keyword(name: Word, value: Word) -> None:
            check(p.call(walk_object, state, name))
            order = p.call("PyUnicode_Compare", name, py.builtin("count"))  # a name may not be interned
            check(p.call(walk, state, value, order.as_c_int() == 0))

        state[_READERS] = readers
        for at in (_MODE, HASH, _LENGTHS, OBJECTS, VALUES, OWNED, WORDS):
            state[at] = 0
        check(p.call(walk_object, state, describe))
        check(p.call(walk, state, own(state, py.call(chosen)), False))
        check(p.call(walk_items, state, args, count, False))
        p.return_if(keywords == 0)
        with p.when(py.type_of(keywords) == py.builtin(tuple)):
            with p.loop(0, py.size(keywords)) as i:
                walk_keyword(py.items(keywords)[i], args[count + i])
            p.leave()
        cursor = p.row(0, 0, 0)
        with p.forever():
            p.break_if(p.call("PyDict_Next", keywords, cursor, cursor + 8, cursor + 16).as_c_int() == 0)
            walk_keyword(cursor[1], cursor[2])

    return walk_call
