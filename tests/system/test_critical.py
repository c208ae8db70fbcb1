"""Signals and forks, at every moment of a first call."""

import signal

import pytest
from safety.processes import needs_posix, run_python

from poolkit.system.critical import critical_section

FIRST_CALLS = """\
import os, signal, sys, threading, time
import numpy as np
import poolkit as pk
x, ids = np.arange(16, dtype=np.float32).reshape(4, 4), np.array([3, 0])

def first_calls():
    assert pk.max_pool(x, (2, 2)).tolist() == [[5, 7], [13, 15]]
    assert pk.max_pool(x, (4, 4), dtype="bfloat16").item() == 15
    assert pk.gather(x, ids).tolist() == x[ids].tolist()
"""


def run(script):
    return run_python(script, prelude=FIRST_CALLS, POOLKIT_CACHE_DIR="off")


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_ctrl_c_is_raised_when_the_outermost_section_ends_even_by_an_error(ctrl_c):
    steps = []

    @critical_section()
    def work():
        with critical_section():
            ctrl_c()
            steps.append("inner")
        steps.append("outer")
        raise ValueError

    with pytest.raises(KeyboardInterrupt):
        work()
    assert steps == ["inner", "outer"]


@needs_posix
def test_no_handler_runs_inside_an_import_llvm_or_a_finaliser():
    script = """
        places = []

        def look(_, frame):
            frame = sys._getframe(1)
            while frame:
                places.append(f"{frame.f_code.co_filename} {frame.f_code.co_name}")
                frame = frame.f_back

        signal.signal(signal.SIGALRM, look)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        first_calls()
        signal.setitimer(signal.ITIMER_REAL, 0)
        fragile = ("importlib", "llvmlite", "__del__", "weakref")
        print(bool(places), {place for place in places if any(word in place for word in fragile)})
    """
    assert run(script) == "True set()"


@pytest.mark.parametrize("interrupt", ["signal.raise_signal(signal.SIGINT)", "raise KeyboardInterrupt"])
def test_ctrl_c_as_a_module_has_been_parsed_leaves_llvm_usable(interrupt):
    script = f"""
        import gc
        import llvmlite.binding as llvm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        parse = llvm.parse_assembly

        def parse_once(*arguments):
            module, llvm.parse_assembly = parse(*arguments), parse
            {interrupt}
            return module

        llvm.parse_assembly = parse_once
        try:
            first_calls()
        except KeyboardInterrupt:
            print("stopped", end=" ")
        gc.collect()
        other = threading.Thread(target=lambda: print(pk.max_pool(x, (4, 4)).item()))
        other.start()
        other.join()
    """
    assert run(script) == "stopped 15.0"


@needs_posix
def test_a_native_librarys_own_handler_stays_in_front():
    script = """
        import faulthandler, tempfile
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        with tempfile.TemporaryFile() as dump:
            faulthandler.register(signal.SIGINT, dump, chain=True)
            pk.explain(pk.max_pool, x, (2, 2))
            signal.raise_signal(signal.SIGINT)
            print(heard, dump.tell() > 0)
    """
    assert run(script) == "[1] True"


@needs_posix
def test_children_forked_throughout_another_threads_first_calls_finish():
    script = """
        caller = threading.Thread(target=first_calls)
        caller.start()
        children = []
        for pause in (0.002, 0.005, 0.02, 0.05):
            time.sleep(pause)
            if not (child := os.fork()):
                signal.alarm(200)  # ends a child that hangs
                first_calls()
                os._exit(0)
            children.append(child)
        print([os.waitpid(child, 0)[1] for child in children])
    """
    assert run(script) == "[0, 0, 0, 0]"


@needs_posix
def test_ctrl_c_is_heard_by_a_parent_whose_fork_is_waiting():
    script = """
        from poolkit.system.critical import critical_section
        signal.signal(signal.SIGINT, signal.default_int_handler)
        entered, main = threading.Event(), threading.get_ident()

        @critical_section()
        def compile_slowly():
            entered.set()
            while sys._current_frames()[main].f_code.co_name != "_before_fork":
                time.sleep(0.01)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)

        threading.Thread(target=compile_slowly).start()
        entered.wait()
        try:
            if not os.fork():
                os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
            time.sleep(0)
        except KeyboardInterrupt:
            print("stopped", os.wait()[1])
    """
    assert run(script) == "stopped 0"
