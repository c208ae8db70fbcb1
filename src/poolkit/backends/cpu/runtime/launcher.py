"""Native code that Python calls as builtins, which costs a twentieth of a call through ctypes."""

from __future__ import annotations

from poolkit.backends.cpu.runtime.foreign import ARRAY_DATA_OFFSET, TYPE_OFFSET
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word
from poolkit.backends.cpu.runtime.records import INTERRUPTED, MAX_OPERANDS, OUT_OF_MEMORY, JobField
from poolkit.backends.cpu.runtime.thread_pool import ThreadPool
from poolkit.backends.cpu.target import Target


def emit_runtime(target: Target) -> str:
    """The IR of the thread pool and of the builtins over it."""
    p = ModuleBuilder()
    pool = ThreadPool(p, target)

    def raise_if(condition: Word, exception: str, message: str) -> None:
        with p.when(condition):
            p.call("PyErr_SetString", p.external(f"PyExc_{exception}")[0], p.string(message))
            p.leave()

    def word_for(argument: Word) -> Word:
        """An array's address, 0 for None, or an integer's lower 64 bits. Anything else raises."""
        word = p.variable(0)
        with p.when(argument != p.external("poolkit_none")):
            kind, ndarray = (argument + TYPE_OFFSET)[0], p.external("poolkit_ndarray")
            is_array = p.variable(kind == ndarray)
            with p.when(kind != ndarray):
                is_array.set(p.call("PyType_IsSubtype", kind, ndarray).as_c_int())
            with p.when(is_array.get()):
                word.set((argument + ARRAY_DATA_OFFSET)[0])
            with p.when(is_array.get() == 0):
                word.set(p.call("PyLong_AsUnsignedLongLongMask", argument))
                with p.when(word.get() == -1):
                    p.return_if(p.call("PyErr_Occurred"))
        return word.get()

    @p.function
    def launch(owner: Word, arguments: Word, count: Word) -> Word:
        """`owner` is a tuple: the job's address, then whatever must stay alive."""
        raise_if(count > MAX_OPERANDS, "TypeError", f"a kernel takes at most {MAX_OPERANDS} operands")
        job = p.call("PyLong_AsVoidPtr", p.call("PyTuple_GetItem", owner, 0))
        operands = p.local(MAX_OPERANDS)
        with p.loop(0, count) as i:
            operands[i] = word_for(arguments[i])

        python, listener = p.variable(0), p.variable(0)
        with p.when(job[JobField.RELEASES_GIL]):
            python.set(p.call("PyEval_SaveThread"))
            # Any other thread may be ended as it asks for the GIL at exit, with workers using its stack.
            listener.set(p.select(pool.is_main_thread(), python.get(), 0))
        status = p.call(pool.run, job, operands, listener.get())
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

    return str(p)
