"""The observer that times a program's calls, until its contest has found the fastest way to run it."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax

from metalsafe.errors import FallbackError, first_line, warn
from metalsafe.fallbacks.running.contest import Contest, Extra
from metalsafe.fallbacks.running.fetching import Fetching
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.guard.waiting import interruptibly
from metalsafe.reports.choices import Side

T = TypeVar("T")


class Compiler(Generic[T]):
    """Compiles each side once, when it is first needed, and tells the contest how long that took."""

    def __init__(self, contest: Contest, make: Callable[[Side], T]) -> None:
        self._contest, self._make, self._lock = contest, make, threading.RLock()
        self._made: dict[Side, T] = {}

    def get(self, side: Side) -> tuple[Side, T]:
        """If a later side cannot be compiled, it leaves the contest, and one that could takes its call."""
        if side not in self._made:
            with self._lock:
                if side not in self._made and not self._compile(side):
                    side = next(iter(self._made))
        return side, self._made[side]

    def _compile(self, side: Side) -> bool:
        start = time.perf_counter()
        try:
            self._made[side] = self._make(side)
        except (FallbackError, Warning):
            raise
        except Exception as error:
            if not self._made:
                raise
            self._contest.withdraw(side)
            warn(f"cannot compile a program in its {side} form ({first_line(error)}), so that is not tried")
            return False
        self._contest.compiling[side] = time.perf_counter() - start
        return True


class Timing:
    """`fetching` is None for a plan, which fetches for itself. `transfers` prices a call's arguments for each side.

    `tell` hears of each call, and whether it was the last that needs Python.
    """

    def __init__(
        self,
        contest: Contest,
        compiler: Compiler[Any],
        fetching: Callable[[Side], Fetching | None],
        transfers: Callable[[Sequence[Any]], Extra],
        tell: Callable[[Extra, bool], None],
    ) -> None:
        self._contest, self._compiler, self._transfers, self._tell = contest, compiler, transfers, tell
        self._fetching = fetching
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        contest = self._contest
        fed_back = {index for index, x in enumerate(arguments) if id(x) in self._seen}
        if not fed_back <= set(contest.record.fed_back):
            contest.record.fed_back = sorted({*fed_back, *contest.record.fed_back})
        extra = self._transfers(arguments)
        turn = contest.turn(extra)
        side, executable = self._compiler.get(turn.side)
        fetching = self._fetching(side)
        if turn.final:
            held.swap(program, lambda: executable, fetching if fetching and fetching.is_needed(arguments) else None)
        call = (
            functools.partial(fetching.observe, held, executable, run)
            if fetching
            else functools.partial(run, executable)
        )
        if not turn.timed:
            self._tell(extra, turn.final and not held.is_watched)
            return call(arguments)
        _wait_for(arguments)  # or their own time would count
        start = time.perf_counter()
        results = call(arguments)
        wait(lambda: _wait_for(results), contest.expected(side))
        seconds = time.perf_counter() - start
        contest.add(side, max(seconds - extra.get(side, 0), seconds / 4))
        self._seen = weakref.WeakValueDictionary({id(x): x for x in (*arguments, *results) if isinstance(x, jax.Array)})
        self._tell(extra, False)
        return results


def wait(call: Callable[[], T], expected: float) -> T:
    """Ctrl-C must end a long wait. A short one is not worth the thread that this takes, which would blur its time."""
    return interruptibly(call) if expected > 0.05 else call()


def _wait_for(arrays: Sequence[Any]) -> None:
    for array in arrays:
        if isinstance(array, jax.Array) and not array.is_deleted():  # the call itself reports a deleted one
            array.block_until_ready()
