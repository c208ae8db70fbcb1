"""Small kernels that show what the runtime does with them."""

import numpy as np

from poolkit.backends.cpu import program
from poolkit.backends.cpu.runtime import Job, compile_kernel
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder
from poolkit.backends.cpu.target import current_target

HEAVY = 1 << 28  # a cost that is worth every thread
VISITS, THREAD, SCRATCH, HALVED, STATUS, COLUMNS = range(6)


def compiled(body):
    """The kernel that `body(p, operands, parameters, begin, end, scratch)` emits."""
    p = ModuleBuilder()

    @p.function
    def kernel(operands, parameters, begin, end, scratch):
        return body(p, operands, parameters, begin, end, scratch)

    return compile_kernel(str(p), lambda: str(p), current_target())


def program_of(job, operands=1):
    return program.link({}, operands, program.JobStep(job, range(operands)))


def launch(job, *operands):
    return program_of(job, len(operands)).launch(*operands)


def _keep_log(p, operands, parameters, begin, end, scratch):
    smallest = p.variable(0)
    with p.loop(begin, end) as task:
        with p.when(parameters[0]):
            p.system.sleep(parameters[0])
        row = operands[0] + task * (8 * COLUMNS)
        row[VISITS], row[THREAD], row[SCRATCH] = row[VISITS] + 1, p.system.thread_id(), scratch
        half = p.compute(f"fmul double {p.compute(f'bitcast i64 {row[HALVED]} to double')}, 0.5")
        row[HALVED] = p.compute(f"bitcast double {half} to i64")
        with p.when((row[STATUS] != 0) & ((smallest.get() == 0) | (row[STATUS] < smallest.get()))):
            smallest.set(row[STATUS])
    return smallest.get()


def logging_job(tasks, *, sleep_us=0, cost=HEAVY, scratch_bytes=0):
    """A program of one job, and its one operand: a row in which each task notes how it was run."""
    job = Job(compiled(_keep_log), [sleep_us], tasks, scratch_bytes=scratch_bytes, cost=cost)
    return program_of(job), np.zeros((tasks, COLUMNS), np.int64)


def threads_used(call=lambda launch, log: launch(log)):
    """The threads that take part in a job whose tasks are slow enough for all of them to arrive."""
    job, log = logging_job(128, sleep_us=1000)
    call(job.launch, log)
    assert (log[:, VISITS] == 1).all()
    return set(log[:, THREAD].tolist())
