"""The steps of a hit, as native code: looking up the key, following a route, and running a plan.

Each is a builtin bound to a tuple of data. As Python frames they would outlast a small kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from poolkit import cache
from poolkit.dispatch.key_builder import emit_split
from poolkit.system.critical import critical_section

if TYPE_CHECKING:
    from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word

_NAMES = ("dispatch", "follow", "run")


def builtin(name: str, data: Any) -> Callable[..., Any]:
    return _factories()[name](data)


def lazy_builtin(name: str, data: Any) -> Callable[..., Any]:
    """It is compiled at its first call, and from then on no Python frame stands before it."""

    def load(*arguments: Any) -> Any:
        function.__setstate__((builtin(name, data), (), None, None))  # type: ignore[attr-defined]
        return function(*arguments)

    function = functools.partial(load)
    return function


@functools.cache
@critical_section()
def _factories() -> dict[str, Callable[[object], Callable[..., Any]]]:
    from poolkit.backends.cpu.runtime import foreign, load_module

    version = cache.source_version("dispatch/native.py", "dispatch/key_builder.py")
    code = load_module(f"dispatch {version}", _emit, _NAMES)
    return {name: foreign.builtin_factory(name.encode(), code.symbols[name]) for name in _NAMES}


def _emit(p: ModuleBuilder) -> None:
    from poolkit.backends.cpu.runtime.foreign import Python

    py = Python(p)
    split = emit_split(p, py)

    def unpack(data: Word, count: int) -> list[Word]:
        return [py.items(data)[at] for at in range(count)]

    def size(items: Word) -> Word:
        return p.call("PyTuple_Size", items)

    def integer(value: Word) -> Word:
        return p.call("PyLong_AsLongLong", value)

    def checked(value: Word, *owned: Word) -> Word:
        """If Python has raised, let go of what is owned and pass the exception on."""
        with p.when(value == 0):
            for each in owned:
                p.call("Py_DecRef", each)
            p.leave()
        return value

    def call(function: Word, *arguments: Word) -> Word:
        return p.call("PyObject_Vectorcall", function, words(*arguments), len(arguments), 0)

    def words(*values: Word) -> Word:
        row = p.local(len(values))
        for at, value in enumerate(values):
            row[at] = value
        return row

    @p.function
    def dispatch(data: Word, given: Word, count: Word) -> Word:
        """See `dispatch.call`."""
        (readers, chosen, entries, pins, miss), (describe, args, kwargs) = (
            unpack(data, 5),
            (given[at] for at in range(3)),
        )
        backend = checked(p.call("PyObject_CallNoArgs", chosen))
        pair = checked(
            py.then_release(backend, p.call(split, readers, words(describe, backend, args, kwargs), 4))
        )
        key, values = unpack(pair, 2)
        route = p.variable(p.call("PyDict_GetItemWithError", entries, key))
        with p.when(route.get()), p.when(py.type_of(route.get()) == pins):
            inner = checked(p.call("PyTuple_New", 2), pair)
            py.items(inner)[0] = py.new_reference(route.get())
            py.items(inner)[1] = checked(call(py.items(route.get())[0], values), inner, pair)
            route.set(py.then_release(inner, p.call("PyDict_GetItemWithError", entries, inner)))
        with p.when(route.get() == 0):
            checked(p.call("PyErr_Occurred") == 0, pair)
            p.leave(py.then_release(pair, call(miss, describe, args, kwargs, key, values)))
        held = py.new_reference(route.get())  # the cache may be emptied while it runs
        return py.then_release(pair, py.then_release(held, call(held, values)))

    @p.function
    def follow(route: Word, arguments: Word, count: Word) -> Word:
        """`present(run(*[own if at < 0 else values[at] - excess for at, excess, own in picks]))`"""
        (picks, run, present), values = unpack(route, 3), py.items(arguments[0])
        operands = checked(p.call("PyTuple_New", size(picks)))
        with p.loop(0, size(picks)) as i:
            at, excess, own = unpack(py.items(picks)[i], 3)
            operand = p.variable(own)
            with p.when((position := integer(at)) >= 0):
                operand.set(values[position])
            py.new_reference(operand.get())
            with p.when(excess != py.builtin(0)):
                operand.set(
                    py.then_release(operand.get(), p.call("PyNumber_Subtract", operand.get(), excess))
                )
            py.items(operands)[i] = checked(operand.get(), operands)
        outputs = checked(py.then_release(operands, p.call("PyObject_Call", run, operands, 0)))
        return py.then_release(outputs, p.call("PyObject_CallOneArg", present, outputs))

    @p.function
    def with_first(first: Word, items: Word) -> Word:
        """`(first, *items[1:])`"""
        made = checked(p.call("PyTuple_New", size(items)))
        with p.loop(0, size(items)) as i:
            py.items(made)[i] = py.new_reference(p.select(i == 0, first, py.items(items)[i]))
        return made

    @p.function
    def allocate(allocator: Word, operands: Word) -> Word:
        """`empty(shape, *details)`, where the shape starts with `operands[at]` unless `at` is negative."""
        empty, arguments, at = unpack(allocator, 3)
        with p.when((position := integer(at)) < 0):
            p.leave(p.call("PyObject_Call", empty, arguments, 0))
        shape = checked(p.call(with_first, operands[position], py.items(arguments)[0]))
        arguments = checked(py.then_release(shape, p.call(with_first, shape, arguments)))
        return py.then_release(arguments, p.call("PyObject_Call", empty, arguments, 0))

    @p.function
    def run(plan: Word, given: Word, count: Word) -> Word:
        """Allocate the outputs, launch, and return them. After a non-zero status, `report` raises."""
        allocators, launch, report, outputs = unpack(plan, 4)
        total = count + size(allocators)
        operands = checked(p.call("PyTuple_New", total))
        with p.loop(0, count) as i:
            py.items(operands)[i] = py.new_reference(given[i])
        with p.loop(count, total) as i:
            made = p.call(allocate, py.items(allocators)[i - count], given)
            py.items(operands)[i] = checked(made, operands)
        status = checked(p.call("PyObject_Call", launch, operands, 0), operands)
        with p.when(py.then_release(status, p.call("PyObject_IsTrue", status).as_c_int())):
            p.leave(py.then_release(operands, p.call("PyObject_CallOneArg", report, operands)))
        return py.then_release(
            operands, p.call("PyTuple_GetSlice", operands, total - integer(outputs), total)
        )
