"""Native code that Python calls as builtins, which costs a twentieth of a call through ctypes."""

from __future__ import annotations

import numpy as np

from poolkit.backends.cpu.runtime.foreign import Python
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word
from poolkit.backends.cpu.runtime.records import (
    INTERRUPTED,
    MAX_FRAME_WORDS,
    MAX_OPERANDS,
    OUT_OF_MEMORY,
    ProgramField,
)
from poolkit.backends.cpu.runtime.thread_pool import ThreadPool
from poolkit.backends.cpu.target import Target


def emit_runtime(p: ModuleBuilder, target: Target) -> None:
    """The thread pool, the interpreter of programs, and the builtins over them."""
    pool, py = ThreadPool(p, target), Python(p)

    def raise_if(condition: Word, exception: str, message: str) -> None:
        with p.when(condition):
            p.call("PyErr_SetString", p.external(f"PyExc_{exception}")[0], p.string(message))
            p.leave()

    @p.function
    def word_for(argument: Word) -> Word:
        """An array's or a tensor's address, a float's bits, or an integer's lower 64; -1 if it raises."""
        kind = py.type_of(argument)
        with p.when((kind == py.builtin(np.ndarray)) | (kind == py.builtin(float))):
            p.leave(py.payload(argument))
        with p.when(p.call("PyType_IsSubtype", kind, py.builtin(int)).as_c_int()):
            p.leave(p.call("PyLong_AsUnsignedLongLongMask", argument))
        with p.when(p.call("PyType_IsSubtype", kind, py.builtin(np.ndarray)).as_c_int()):
            p.leave(py.payload(argument))
        address = p.call("PyObject_VectorcallMethod", py.builtin("data_ptr"), p.row(argument), 1, 0)
        p.return_if(address == 0, -1)
        return py.then_release(address, p.call("PyLong_AsUnsignedLongLongMask", address))

    @p.function
    def run_program(program: Word, operands: Word, python: Word) -> int:
        frame, cursor = p.local(MAX_FRAME_WORDS), p.variable(program + 8 * ProgramField.FIRST_STEP)
        with p.loop(0, program[ProgramField.STEPS]):
            step = cursor.get()
            p.call("memcpy", frame, step + 16, step[0] * 8)
            moves = step + 16 + step[0] * 8
            with p.loop(0, step[1]) as i:
                move = moves + i * 32
                frame[move[0]] = operands[move[1]] * move[2] + move[3]
            status = p.call(pool.run, frame, frame + step[0] * 8, python)
            p.return_if(status, status)
            cursor.set(moves + step[1] * 32)
        return 0

    @p.function
    def launch(owner: Word, arguments: Word, count: Word) -> Word:
        """`owner` is a tuple: the program's address, then whatever must stay alive."""
        program = p.call("PyLong_AsVoidPtr", py.items(owner)[0])
        is_wrong = (count != program[ProgramField.OPERANDS]) | (count > MAX_OPERANDS)
        raise_if(is_wrong, "TypeError", "a program was given the wrong number of operands")
        operands = p.local(MAX_OPERANDS + 1)
        with p.loop(0, count) as i:
            operands[i] = p.call(word_for, arguments[i])
            with p.when(operands[i] == -1):
                p.return_if(p.call("PyErr_Occurred"))
        operands[count] = p.local(program[ProgramField.STACK_WORDS])

        python, listener = p.variable(0), p.variable(0)
        with p.when(program[ProgramField.RELEASES_GIL]):
            python.set(p.call("PyEval_SaveThread"))
            # Any other thread may be ended as it asks for the GIL at exit, with workers using its stack.
            listener.set(p.select(pool.is_main_thread(), python.get(), 0))
        status = p.call(run_program, program, operands, listener.get())
        with p.when(python.get()):
            p.call("PyEval_RestoreThread", python.get())

        p.return_if(status == INTERRUPTED)  # the signal's handler has set the exception
        raise_if(status == OUT_OF_MEMORY, "MemoryError", "cannot allocate a kernel's scratch memory")
        return p.call("PyLong_FromLongLong", status)

    @p.function
    def call_with_openmp(thread_count: Word, arguments: Word, count: Word) -> Word:
        raise_if(count < 1, "TypeError", "pass a function and its arguments")
        threads = p.call("PyObject_CallNoArgs", thread_count)
        p.return_if(threads == 0)
        outer = pool.openmp_threads.get()
        pool.openmp_threads.set(p.call("PyLong_AsLongLong", threads))
        p.call("Py_DecRef", threads)
        result = p.call("PyObject_Vectorcall", arguments[0], arguments + 8, count - 1, 0)
        pool.openmp_threads.set(outer)
        return result
