"""Native code that runs a job, on one thread or many.

Each thread owns an even, contiguous share of the tasks, the same one at every call, so what it read last time
may still be in its cache. It takes its share in shrinking chunks, and then helps with the others'.
"""

from __future__ import annotations

from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word
from poolkit.backends.cpu.runtime.per_thread import FloatMode, ThreadLocal, ThreadScratch
from poolkit.backends.cpu.runtime.records import INTERRUPTED, OUT_OF_MEMORY, JobField, SettingField
from poolkit.backends.cpu.runtime.workers import Workers
from poolkit.backends.cpu.target import Target
from poolkit.system.threads import MAX_THREADS

SIGNAL_CHECK_NS = 50_000_000
_CHUNKS_OF_THE_REST = 4

# One launch of a job, on the caller's stack. PYTHON is the thread state to check signals with, or 0.
_JOB, _OPERANDS, _THREADS, _SHARES, _STATUS, _PYTHON, _NEXT_CHECK, _RUN_WORDS = range(8)
# The tasks left in a share. Two cache lines each, since processors fetch them in pairs.
_NEXT, _END, _SHARE_WORDS = 0, 1, 16


class ThreadPool:
    """The methods that `__init__` hands to `p.function` become native functions of the same names."""

    def __init__(self, p: ModuleBuilder, target: Target) -> None:
        self._p = p
        self._settings = p.static("settings", len(SettingField))
        self._busy = p.static("busy")
        self._shares = p.static("shares", MAX_THREADS * _SHARE_WORDS)
        self._scratch = ThreadScratch(p)
        self._float_mode = FloatMode(p, target)
        self._caller_limit = ThreadLocal(p, "limit_key")
        self.openmp_threads = ThreadLocal(p, "openmp_key")  # the count of the library that calls, or 0

        self._share_begin = p.function(self.share_begin)
        self._poll = p.function(self.poll)
        self._work = p.function(self.work)
        self._work_in_openmp = p.function(self.work_in_openmp)
        self._workers = Workers(p, target, self._work)
        self.run = p.function(self.run_job)
        p.function(self.initialise)
        p.function(self.swap_caller_limit)
        p.function(self.reset_after_fork)

    def initialise(self) -> Word:
        return self._scratch.create() | self._caller_limit.create() | self.openmp_threads.create()

    def swap_caller_limit(self, limit: Word) -> Word:
        """Limit the threads of the jobs that this thread launches (0: no limit). Gives the old limit."""
        old = self._caller_limit.get()
        self._caller_limit.set(limit)
        return old

    def reset_after_fork(self) -> None:
        self._workers.forget()
        self._busy[0] = 0

    def is_main_thread(self) -> Word:
        return self._p.system.thread_id() == self._settings[SettingField.MAIN_THREAD]

    def run_job(self, job: Word, operands: Word, python: Word) -> Word:
        p = self._p
        # With the caller's scratch in hand the job can finish, whatever happens to other threads.
        p.return_if(self._scratch.take(job[JobField.SCRATCH_BYTES]) == 0, OUT_OF_MEMORY)
        run = p.local(_RUN_WORDS)
        run[_JOB], run[_OPERANDS], run[_PYTHON] = job, operands, python
        run[_STATUS] = run[_NEXT_CHECK] = 0

        with p.when(job[JobField.THREADS] > 1):
            threads = p.minimum(job[JobField.THREADS], p.external("poolkit_thread_limit").atomic().get())
            for limit in (self._caller_limit.get(), self.openmp_threads.get()):
                threads = p.select(limit > 0, p.minimum(threads, limit), threads)
            # A second caller works alone: the cores are taken, and waiting for them would gain nothing.
            with p.when(threads > 1), p.when(self._busy.atomic().replace(0, 1)):
                self._run_together(run, threads)
                self._busy.atomic().set(0)
                p.leave(run[_STATUS])
        run[_THREADS], run[_SHARES] = 1, p.row(0, job[JobField.TASKS])  # _NEXT and _END
        p.call(self._work, run, 0)
        return run[_STATUS]

    def _run_together(self, run: Word, threads: Word) -> None:
        p, settings = self._p, self._settings
        borrows = (self.openmp_threads.get() != 0) & (settings[SettingField.OPENMP_PARALLEL] != 0)
        with p.when(borrows):
            self._deal(run, threads)
            # Always the whole team: libgomp ends the threads that a smaller one leaves out.
            p.call(settings[SettingField.OPENMP_PARALLEL], self._work_in_openmp, run, 0, 0)
        with p.when(borrows == 0):
            threads = self._workers.start(threads)
            self._deal(run, threads)
            self._workers.invite(run, threads, run[_JOB][JobField.WAKES_WORKERS])
            p.call(self._work, run, 0)
            self._workers.dismiss(threads, lambda: p.call(self._poll, self._poller(run, 0)))

    def share_begin(self, tasks: Word, threads: Word, thread: Word) -> Word:
        return tasks // threads * thread + self._p.minimum(thread, tasks % threads)

    def _deal(self, run: Word, threads: Word) -> None:
        p, tasks = self._p, run[_JOB][JobField.TASKS]
        run[_THREADS], run[_SHARES] = threads, self._shares
        with p.loop(0, threads) as thread:
            share = self._shares + thread * (8 * _SHARE_WORDS)
            share[_NEXT] = p.call(self._share_begin, tasks, threads, thread)
            share[_END] = p.call(self._share_begin, tasks, threads, thread + 1)

    def work_in_openmp(self, run: Word) -> None:
        p = self._p
        thread = p.call(self._settings[SettingField.OPENMP_THREAD_NUMBER]).as_c_int()
        with p.when(thread < run[_THREADS]):
            p.call(self._work, run, thread)

    def work(self, run: Word, thread: Word) -> None:
        """Take chunks from this thread's share, then from each other share in turn, until none is left."""
        p, job, threads = self._p, run[_JOB], run[_THREADS]
        poller = self._poller(run, thread)
        with p.loop(thread, thread + threads) as owner:
            share = run[_SHARES] + p.select(owner < threads, owner, owner - threads) * (8 * _SHARE_WORDS)
            with p.forever():
                begin = share.atomic(_NEXT).get()
                left = share[_END] - begin
                p.break_if((left <= 0) | (run.atomic(_STATUS).get() == INTERRUPTED))
                wanted = p.select(threads == 1, left, left // _CHUNKS_OF_THE_REST)
                chunk = p.minimum(p.maximum(wanted, job[JobField.MIN_CHUNK]), job[JobField.MAX_CHUNK])
                end = begin + p.minimum(chunk, left)
                scratch = self._scratch.take(job[JobField.SCRATCH_BYTES])
                with p.when(scratch == 0):
                    with p.when(thread == 0):
                        self._report(run, OUT_OF_MEMORY)
                    p.leave()
                with p.when(share.atomic(_NEXT).replace(begin, end)):
                    self._run_chunk(run, begin, end, scratch, poller)
                    with p.when(run[_PYTHON]):
                        p.call(self._poll, poller)
        self._scratch.finish(job[JobField.SCRATCH_BYTES])

    def _run_chunk(self, run: Word, begin: Word, end: Word, scratch: Word, poller: Word) -> None:
        job = run[_JOB]
        mode = self._float_mode.enter()
        parameters = job + 8 * JobField.PARAMETERS
        status = self._p.call(job[JobField.KERNEL], run[_OPERANDS], parameters, begin, end, scratch, poller)
        self._float_mode.restore(mode)
        with self._p.when(status):
            self._report(run, status)

    def _report(self, run: Word, status: Word | int) -> None:
        """Keep the smallest status, which does not depend on the order in which threads report."""
        p, kept = self._p, run.atomic(_STATUS)
        with p.forever():
            old = kept.get()
            p.break_if((old != 0) & (old <= status))
            p.break_if(kept.replace(old, status))

    def _poller(self, run: Word, thread: Word | int) -> Word:
        return self._p.row(self._poll, run, thread)

    def poll(self, poller: Word) -> Word:
        """INTERRUPTED if the job is to stop, and else 0."""
        p, run, thread = self._p, poller[1], poller[2]
        with p.when((thread == 0) & (run[_PYTHON] != 0)):
            self._check_signals(run)
        return p.select(run.atomic(_STATUS).get() == INTERRUPTED, INTERRUPTED, 0)

    def _check_signals(self, run: Word) -> None:
        """Now and then, let Python run its signal handlers. If one raises, the other tasks are dropped."""
        p = self._p
        now = p.system.now_ns()
        with p.when(run[_NEXT_CHECK] == 0):
            run[_NEXT_CHECK] = now + SIGNAL_CHECK_NS
        with p.when(now > run[_NEXT_CHECK]):
            p.call("PyEval_RestoreThread", run[_PYTHON])
            with self._scratch.set_aside():  # a handler may run another job, in the middle of a kernel
                raised = p.call("PyErr_CheckSignals").as_c_int()
            p.call("PyEval_SaveThread")
            run[_NEXT_CHECK] = 0
            with p.when(raised):
                self._report(run, INTERRUPTED)
