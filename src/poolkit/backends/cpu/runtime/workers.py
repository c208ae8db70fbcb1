"""Native code for the thread pool's workers: how they start, wait, wake and are called off.

A worker is invited to a job, and may come too late. The caller, who works too, withdraws every invitation
that has not been taken up when the tasks run out, so a sleeping or descheduled worker never holds a job up.
"""

from __future__ import annotations

from collections.abc import Callable

from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder, Word
from poolkit.backends.cpu.target import Target
from poolkit.system.threads import MAX_THREADS

SPIN_NS = 100_000  # bridges the Python between two calls; waking a sleeper takes about half as long
_WAKES_EACH = 4  # workers wake one another, so that the caller makes few system calls
_NAP_US = 20

# A worker's seat, in words. The mutex and the condition have room for any system's.
_STATE, _ASLEEP, _MUTEX, _CONDITION, _SEAT_WORDS = 0, 1, 16, 24, 32
_IDLE, _INVITED, _WORKING = range(3)


class Workers:
    """Threads 1 and up; the caller is thread 0. Only whoever holds the pool may use the methods."""

    def __init__(self, p: ModuleBuilder, target: Target, work: Word) -> None:
        """`work(run, thread)` is what a worker does with an invitation."""
        self._p, self._is_x86 = p, target.is_x86
        self._seats = p.static("seats", MAX_THREADS * _SEAT_WORDS)
        self._started = p.static("workers_started")
        self._last_dismissal = p.static("last_dismissal")
        self._invitation = invitation = p.static("invitation", 2)  # the run, and how many threads it has

        @p.function
        def wake_followers(thread: Word) -> None:
            first = thread * _WAKES_EACH + 1
            with p.loop(first, p.minimum(first + _WAKES_EACH, invitation[1])) as follower:
                self._wake(self._seat(follower))

        @p.function
        def serve(thread: Word) -> None:
            seat = self._seat(thread)
            with p.forever():
                self._await_invitation(seat)
                with p.when(seat.atomic(_STATE).replace(_INVITED, _WORKING)):
                    p.call(wake_followers, thread)
                    p.call(work, invitation[0], thread)
                    seat.atomic(_STATE).set(_IDLE)

        self._wake_followers, self._serve = wake_followers, serve

    def start(self, threads: Word) -> Word:
        """Start the workers that are missing. Gives the threads to be had: the system may refuse some."""
        p = self._p
        with p.loop(self._started[0] + 1, threads) as thread:
            seat = self._seat(thread)
            seat[_STATE], seat[_ASLEEP] = _IDLE, 0
            p.system.initialise(seat + 8 * _MUTEX, seat + 8 * _CONDITION)
            p.break_if(p.system.start_thread(self._serve, thread) == 0)
            self._started[0] = thread
        return p.minimum(threads, self._started[0] + 1)

    def forget(self) -> None:
        """In a forked child, which has none of its parent's threads."""
        self._started[0] = 0

    def invite(self, run: Word, threads: Word, is_long: Word) -> None:
        """Waking costs the caller more than a short job gains, unless such jobs are coming in a burst."""
        self._invitation[0], self._invitation[1] = run, threads
        with self._p.loop(1, threads) as thread:
            self._seat(thread).atomic(_STATE).set(_INVITED)
        with self._p.when(is_long | (self._p.system.now_ns() - self._last_dismissal[0] < SPIN_NS)):
            self._p.call(self._wake_followers, 0)

    def dismiss(self, threads: Word, while_waiting: Callable[[], object]) -> None:
        """Returns once no worker can touch the run again."""
        p = self._p
        self._last_dismissal[0] = now = p.system.now_ns()
        patience = now + SPIN_NS
        with p.loop(1, p.minimum(threads, self._started[0] + 1)) as thread:
            state = self._seat(thread).atomic(_STATE)
            state.replace(_INVITED, _IDLE)
            with p.forever():
                p.break_if(state.get() == _IDLE)
                self._pause()
                with p.when(p.system.now_ns() > patience):  # the worker may be waiting for this very core
                    p.system.sleep(_NAP_US)
                    while_waiting()

    def _await_invitation(self, seat: Word) -> None:
        """Spin, then sleep. A worker that is woken too late spins again, and is in time for the next job."""
        p = self._p
        state, asleep = seat.atomic(_STATE), seat.atomic(_ASLEEP)
        bedtime = p.system.now_ns() + SPIN_NS
        with p.forever():
            p.break_if((state.get() == _INVITED) | (p.system.now_ns() > bedtime))
            self._pause()
        with p.when(state.get() != _INVITED):
            p.system.acquire(seat + 8 * _MUTEX)
            asleep.set(1)
            with p.when(state.get() != _INVITED):  # either this sees the invitation, or `_wake` sees `asleep`
                p.system.wait(seat + 8 * _CONDITION, seat + 8 * _MUTEX)
            asleep.set(0)
            p.system.release(seat + 8 * _MUTEX)

    def _wake(self, seat: Word) -> None:
        p = self._p
        with p.when(seat.atomic(_ASLEEP).get()):
            p.system.acquire(seat + 8 * _MUTEX)  # once this is ours, the worker is in its wait
            p.system.release(seat + 8 * _MUTEX)
            p.system.notify(seat + 8 * _CONDITION)

    def _seat(self, thread: Word) -> Word:
        return self._seats + thread * (8 * _SEAT_WORDS)

    def _pause(self) -> None:
        if self._is_x86:
            self._p.declare("pause", "declare void @llvm.x86.sse2.pause()")
            self._p.emit("call void @llvm.x86.sse2.pause()")
        else:
            self._p.declare("yield", "declare void @llvm.aarch64.hint(i32)")
            self._p.emit("call void @llvm.aarch64.hint(i32 1)")
