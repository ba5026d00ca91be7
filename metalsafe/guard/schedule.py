"""Says when a trusted program's next spot check is due, from the time spent in it.

JAX's C++ dispatch counts no calls. So a timer takes the program back into Python now and then, for a few calls, and
their pace stands for the time in between.
"""

import atexit
import math
import os
import sched
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from metalsafe.system import clock

SHARE = 0.025  # of the time spent in a program, for its checks; the visits to Python take the rest of 3%
GROWTH = 1 / 8  # the gap between two checks is at least this share of all the time so far
LONGEST_GAP = 3600.0  # unless the share needs more
MOST_CREDIT = 1.0  # seconds of a first call that count as time spent
_VISIT_CALLS = 3
_SHORTEST_ABSENCE, _LONGEST_ABSENCE = 0.1, 10.0


class Schedule:
    def __init__(self, spent: float, spent_at_check: float, check_seconds: float) -> None:
        self.spent, self.calls, self.call_seconds = spent, 0.0, 0.0
        self.last_seen, self.has_uncounted_calls = time.monotonic(), False
        self.due, self.credit = math.inf, 0.0
        self.plan(spent_at_check, check_seconds)
        self._lock = threading.Lock()
        self._recalls: dict[Any, Callable[[], None]] = {}  # each ends one function's C++ dispatch
        self._left, self._absence = 0.0, _SHORTEST_ABSENCE
        self._visit: tuple[float, float] | None = None  # the time and the count of calls at its start

    def plan(self, spent_at_check: float, check_seconds: float) -> None:
        """The credit brings the first few checks forward, rather than one to the very next call."""
        advance = min(self.credit, 0.75 * check_seconds / SHARE)
        self.credit -= advance
        self.due = spent_at_check + max(check_seconds / SHARE - advance, min(spent_at_check * GROWTH, LONGEST_GAP))

    def count(self) -> None:
        self.calls += 1
        self.spent += self.call_seconds
        self.last_seen = time.monotonic()

    def may_leave_python(self) -> bool:
        """Asked after each call that C++ could make from now on."""
        with self._lock:
            if self._visit and not self._end_visit(*self._visit):
                return False
            return self.due - self.spent > _VISIT_CALLS * self.call_seconds

    def leave_python(self, function: Any, recall: Callable[[], None]) -> bool:
        """`recall` will end the function's C++ dispatch. False if there is no timer to call it."""
        with self._lock:
            if not self._recalls:
                self._left, seconds = clock.now(), min(self._absence, max(self.due - self.spent, _SHORTEST_ABSENCE))
                if not _TIMER.call_later(seconds, self.recall):
                    return False
            self._recalls[function], self.has_uncounted_calls = recall, True
            return True

    def recall(self) -> None:
        with self._lock:
            recalls, self._recalls = self._recalls, {}
            self._visit = (clock.now(), self.calls) if recalls else self._visit
        for recall in recalls.values():
            recall()

    def _end_visit(self, start: float, calls_before: float) -> bool:
        if (calls := self.calls - calls_before) < _VISIT_CALLS:
            return False
        seconds, away = clock.now() - start, start - self._left
        missed = away * calls / max(seconds, calls * self.call_seconds, 1e-9)
        self.calls, self.spent, self._visit = self.calls + missed, self.spent + missed * self.call_seconds, None
        # After a pause the calls may come in short bursts, which a long absence would miss.
        self._absence = min(2 * self._absence, _LONGEST_ABSENCE) if seconds < away else _SHORTEST_ABSENCE
        return True


class _Timer:
    """One thread for all programs, which keeps none of them alive."""

    def __init__(self) -> None:
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._events = sched.scheduler(time.monotonic, lambda _: None)
        self._is_running, self._is_stopped = False, False

    def call_later(self, seconds: float, method: Callable[[], None]) -> bool:
        if not (self._is_running or self._is_stopped):
            self._is_running = True
            try:
                threading.Thread(target=self._serve, name="metalsafe timer", daemon=True).start()
            except RuntimeError:  # Python is exiting
                self._is_stopped = True
        self._events.enter(seconds, 0, self._call, (weakref.WeakMethod(method),))
        self._changed.set()
        return not self._is_stopped

    def _call(self, reference: Callable[[], Callable[[], None] | None]) -> None:
        with self._lock:
            if not self._is_stopped and (method := reference()):
                method()

    def _serve(self) -> None:
        while True:
            self._changed.clear()
            self._changed.wait(self._events.run(blocking=False))

    def stop(self) -> None:
        """A thread that is inside JAX while Python is being torn down aborts the process."""
        with self._lock:
            self._is_stopped = True

    def after_fork(self) -> None:
        self._lock, self._changed, self._is_running = threading.Lock(), threading.Event(), False


_TIMER = _Timer()
atexit.register(_TIMER.stop)
os.register_at_fork(after_in_child=_TIMER.after_fork)
