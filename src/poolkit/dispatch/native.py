"""The steps of a hit, as native code: finding and following a route, and running a plan.

`dispatch` and `run` are builtins, each bound to a tuple of data. As Python they would outlast a small kernel.
A function here gives 0 where Python has raised.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from poolkit import cache
from poolkit.dispatch.key_builder import HASH, OBJECTS, OWNED, STATE_WORDS, VALUES, WORDS, append, emit_walk
from poolkit.system.critical import critical_section

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word

_EQUAL = 2  # Py_EQ


def builtin(name: str, data: Any) -> Callable[..., Any]:
    return _factory(name)(data)


def lazy_builtin(name: str, data: Any) -> Callable[..., Any]:
    """It is compiled at its first call, and from then on no Python frame stands before it."""

    def load(*arguments: Any) -> Any:
        function.__setstate__((builtin(name, data), (), None, None))  # type: ignore[attr-defined]
        return function(*arguments)

    function = functools.partial(load)
    return function


@functools.cache
@critical_section()
def _factory(name: str) -> Callable[[object], Callable[..., Any]]:
    from poolkit.backends.cpu.runtime.foreign import builtin_factory

    return builtin_factory(name.encode(), symbols()[name])


@functools.cache
@critical_section()
def symbols() -> dict[str, int]:
    from poolkit.backends.cpu.runtime import load_module

    version = cache.source_version("dispatch/native.py", "dispatch/key_builder.py")
    return load_module(f"dispatch {version}", _emit, ("dispatch", "enter", "run")).symbols


def _emit(p: ModuleBuilder) -> None:
    from poolkit.backends.cpu.runtime.foreign import Python

    py = Python(p)
    walk_call, none = emit_walk(p, py), py.builtin(None)

    def unpack(data: Word, count: int) -> list[Word]:
        return [py.items(data)[at] for at in range(count)]

    def integer(value: Word) -> Word:
        return p.call("PyLong_AsLongLong", value)

    def checked(value: Word, *owned: Word) -> Word:
        """If Python has raised, let go of what is owned and pass the exception on."""
        with p.when(value == 0):
            for each in owned:
                p.call("Py_DecRef", each)
            p.leave()
        return value

    def own(state: Word, value: Word) -> Word:
        return append(state, OWNED, checked(value))

    def listed(state: Word, which: int) -> tuple[Word, Word]:
        """The address and the count of a list's items."""
        return state + 8 * (which + 1), state[which]

    def digest(state: Word) -> Word:
        """60 bits of the hash, which Python hashes quickly in its turn."""
        return own(state, p.call("PyLong_FromLongLong", state[HASH] >> 4))

    @p.function
    def tuple_of(items: Word, count: Word) -> Word:
        made = checked(p.call("PyTuple_New", count))
        with p.loop(0, count) as i:
            py.items(made)[i] = py.new_reference(items[i])
        return made

    @p.function
    def find_route(state: Word, get: Word) -> Word:
        """Or None. `route.file_route` says what the cache holds."""
        entry = own(state, py.call(get, digest(state)))
        p.return_if(entry == none, none)
        (words, objects, pinned, route), (own_words, count) = unpack(entry, 4), listed(state, WORDS)
        p.return_if((py.size(words) != count * 8) | (py.size(objects) != state[OBJECTS]), none)
        differ = p.call("memcmp", p.call("PyBytes_AsString", words), own_words, count * 8).as_c_int()
        p.return_if(differ, none)
        with p.loop(0, state[OBJECTS]) as i:
            pair = py.items(objects)[i], listed(state, OBJECTS)[0][i]
            is_equal = p.call("PyObject_RichCompareBool", *pair, _EQUAL).as_c_int()
            p.return_if(is_equal < 1, p.select(is_equal, 0, none))
        p.return_if(py.size(pinned) == 0, route)
        inner = own(state, p.call("PyTuple_New", py.size(pinned) + 1))
        py.items(inner)[0] = py.new_reference(route)
        with p.loop(0, py.size(pinned)) as i:
            py.items(inner)[i + 1] = py.new_reference(listed(state, VALUES)[0][integer(py.items(pinned)[i])])
        return own(state, py.call(get, inner))

    @p.function
    def follow(state: Word, route: Word) -> Word:
        """`present(run(*[fixed if at is None else values[at] - excess for at, excess, fixed in picks]))`"""
        picks, run, present = unpack(route, 3)
        operands = p.local(py.size(picks))
        with p.loop(0, py.size(picks)) as i:
            at, excess, operands[i] = unpack(py.items(picks)[i], 3)
            with p.when(at != none):
                operands[i] = listed(state, VALUES)[0][integer(at)]
            with p.when(excess != py.builtin(0)):
                operands[i] = own(state, p.call("PyNumber_Subtract", operands[i], excess))
        return py.call(present, own(state, p.call("PyObject_Vectorcall", run, operands, py.size(picks), 0)))

    @p.function
    def route_of(state: Word, lookup: Word, describe: Word, args: Word, count: Word, keywords: Word) -> Word:
        """Or None. The state then holds the key, unless it has no words."""
        readers, chosen, get = unpack(lookup, 3)
        with p.when(p.call(walk_call, state, readers, chosen, describe, args, count, keywords)):
            state[WORDS] = 0
            p.leave(p.select(p.call("PyErr_Occurred"), 0, none))
        return p.call(find_route, state, get)

    @p.function
    def serve(state: Word, data: Word, given: Word) -> Word:
        """See `dispatch.call`."""
        (describe, args, kwargs), key = (given[at] for at in range(3)), p.variable(none)
        route = checked(p.call(route_of, state, data, describe, py.items(args), py.size(args), kwargs))
        with p.when(route != none):
            p.leave(p.call(follow, state, route))
        with p.when(state[WORDS]):
            words = own(state, p.call("PyBytes_FromStringAndSize", listed(state, WORDS)[0], state[WORDS] * 8))
            objects = own(state, p.call(tuple_of, *listed(state, OBJECTS)))
            key.set(own(state, p.call(tuple_of, p.row(digest(state), words, objects), 3)))
        values = own(state, p.call(tuple_of, *listed(state, VALUES)))
        return py.call(py.items(data)[3], describe, args, kwargs, key.get(), values)

    @p.function
    def release(state: Word, result: Word) -> Word:
        with p.loop(0, state[OWNED]) as i:
            p.call("Py_DecRef", listed(state, OWNED)[0][i])
        return result

    @p.function
    def dispatch(data: Word, given: Word, count: Word) -> Word:
        state = p.local(STATE_WORDS)
        return p.call(release, state, p.call(serve, state, data, given))

    @p.function
    def enter(function: Word, args: Word, flagged_count: Word, names: Word) -> Word:
        """See `dispatch.entry`."""
        data, count = py.payload(function), flagged_count & (2**63 - 1)
        *_, in_python, describe = unpack(data, 5)
        with p.when(count), p.when(py.type_of(args[0]) == py.builtin(np.ndarray)):
            state = p.local(STATE_WORDS)
            route = p.call(route_of, state, data, describe, args, count, names)
            with p.when((route != none) & (route != 0)):
                p.leave(p.call(release, state, p.call(follow, state, route)))
            checked(p.call(release, state, route))
        return p.call("PyObject_Vectorcall", in_python, args, flagged_count, names)

    @p.function
    def allocate(allocator: Word, operands: Word) -> Word:
        """`empty(shape, *details)`, where the shape starts with `operands[at]` unless `at` is None."""
        empty, arguments, at = unpack(allocator, 3)
        with p.when(at == none):
            p.leave(p.call("PyObject_Vectorcall", empty, py.items(arguments), py.size(arguments), 0))
        changed = p.local(py.size(arguments))
        p.call("memcpy", changed, py.items(arguments), py.size(arguments) * 8)
        changed[0] = shape = checked(p.call(tuple_of, py.items(changed[0]), py.size(changed[0])))
        py.items(shape)[0] = py.then_release(py.items(shape)[0], py.new_reference(operands[integer(at)]))
        return py.then_release(shape, p.call("PyObject_Vectorcall", empty, changed, py.size(arguments), 0))

    @p.function
    def run(plan: Word, given: Word, count: Word) -> Word:
        """Allocate the outputs, launch, and return them. After a non-zero status, `report` raises."""
        allocators, launch, report, has_out = unpack(plan, 4)
        first, total = integer(has_out), count + py.size(allocators)
        outputs = checked(p.call("PyTuple_New", first + py.size(allocators)))
        with p.when(first):
            py.items(outputs)[0] = py.new_reference(given[count - 1])
        operands = p.local(total)
        p.call("memcpy", operands, given, count * 8)
        with p.loop(0, py.size(allocators)) as i:
            made = checked(p.call(allocate, py.items(allocators)[i], given), outputs)
            operands[count + i] = py.items(outputs)[first + i] = made
        status = checked(p.call("PyObject_Vectorcall", launch, operands, total, 0), outputs)
        with p.when(py.then_release(status, p.call("PyObject_IsTrue", status).as_c_int())):
            p.leave(py.then_release(outputs, p.call("PyObject_Vectorcall", report, operands, total, 0)))
        return outputs
