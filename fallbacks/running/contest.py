"""Decides between the ways to run one program: by a clear estimate at once, and otherwise by the user's own calls.

Each call runs one way, so none is made twice. A rival gets a trial of a few calls only when that, and compiling it,
costs a small share of the time already spent. Trials come at growing intervals, so that no one busy moment decides.
"""

import collections
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from metalsafe.fallbacks.running.measured_rates import DAY
from metalsafe.reports.choices import CPU, Side
from metalsafe.system.store import Store

SHARE = 0.15  # of the time spent that trials may cost
DOUBT, GPU_DOUBT = 2.0, 3.0  # the factors by which estimated work may be off; a GPU has more ways to be slow
_REPEAT = 4  # a later run measures nothing until it has done this many times the stored work
Extra = Mapping[Side, float]  # the seconds that each side needs to fetch one call's arguments


@dataclasses.dataclass(frozen=True)
class Estimate:
    fixed: float  # the time of calls, which is measured and so not in doubt
    work: float

    @property
    def seconds(self) -> float:
        return self.fixed + self.work


class Turn(NamedTuple):
    side: Side
    timed: bool = False
    final: bool = False


@dataclasses.dataclass
class Record:
    """What is stored. Work is counted in units, which are calls or a loop's trips."""

    seconds: dict[Side, float] = dataclasses.field(default_factory=dict)  # for each unit, without any transfers
    units: float = 0
    fed_back: list[int] = dataclasses.field(default_factory=list)  # arguments that the call before took or gave too
    check_after: float | None = None  # set where the times overturned the estimate, and were not yet confirmed


class Contest:
    """`steady` means that every unit takes as long as any other, which is not so with a while loop in it."""

    def __init__(
        self, estimates: Mapping[Side, Estimate], store: Store | None, name: Callable[[], str], *, steady: bool
    ) -> None:
        self.estimates, self._store, self._name, self._steady = dict(estimates), store, functools.cache(name), steady
        self.compiling: dict[Side, float] = {}  # how long each side took to compile
        self._lock = threading.RLock()
        self._recent: dict[Side, collections.deque[tuple[float, float]]] = {}
        self._rounds: collections.Counter[Side] = collections.Counter()
        self._trial: tuple[Side, int] | None = None  # and the calls left in it
        self._spent = self._invested = self._next_trial = self._unmeasured = 0.0
        self._turns, self._units_saved = 0, 0.0
        self._closed = self._confirming = False

    @functools.cached_property
    def record(self) -> Record:
        stored = self._store and self._store.read("choices", self._name(), _parse)
        if not stored or not stored.seconds.keys() <= self.estimates.keys():
            return Record()
        self._confirming = stored.check_after is not None and stored.check_after < time.time()
        self._closed = len(stored.seconds) > 1 and not self._confirming
        self._unmeasured = 0 if self._confirming else _REPEAT * stored.units
        return stored

    @property
    def is_new(self) -> bool:
        """Whether nothing is known from an earlier run, or what is known is due to be checked."""
        return not self.record.seconds or self._confirming

    def peek(self, extra: Extra) -> Turn:
        """The side that leads, and whether that is final."""
        with self._lock:
            if self.clear_winner(extra) == CPU:  # most small programs end here, without a look at the store
                return Turn(CPU, final=True)
            leader = self._leader(extra)
            # One timed call shows whether the GPU keeps its estimate's promise.
            is_known = leader == CPU or leader in self.record.seconds
            return Turn(leader, final=self._closed or (is_known and not self._trial and not self.rivals(extra)))

    def turn(self, extra: Extra, units: float = 1) -> Turn:
        """Who makes the next call. If it is timed, `add` must follow."""
        with self._lock:
            leader = self.peek(extra)
            if leader.final:
                return leader
            if self._unmeasured > 0:
                self._unmeasured -= units
                return leader
            self._trial = self._trial or self._affordable_trial(leader.side, extra, units)
            if self._trial:
                side, left = self._trial
                self._trial = (side, left - 1) if left > 1 else None
                self._next_trial = 1.5 * self._spent
                return Turn(side, timed=True)
            self._turns += 1
            if self._turns <= 4 or self._turns % 8 == 0 or units > 1 or leader.side not in self.record.seconds:
                return Turn(leader.side, timed=True)
            self._count(self.record.seconds[leader.side] * units, units)  # waiting for every call would slow a GPU
            return leader

    def add(self, side: Side, seconds: float, units: float = 1) -> None:
        with self._lock:
            times, recent = self.record.seconds, self._recent.setdefault(side, collections.deque(maxlen=4))
            is_first, before = not recent, dict(times)
            recent.append((seconds, units))
            if self._steady:  # noise only ever adds time
                times[side] = min(times.get(side, math.inf), seconds / units)
            else:
                counted = list(recent)[len(recent) > 1 :]  # the first includes warming up
                times[side] = sum(x for x, _ in counted) / sum(x for _, x in counted)
            self._invested += max(seconds - units * min(times.values()), 0) if len(times) > 1 else 0
            self._rounds[side] += is_first and len(self._recent) == 1
            self._count(seconds, units, save=self._turns <= 2 or (len(times) > 1 and times != before))

    def adopt(self, seconds: Mapping[Side, float], *, check_after: float | None) -> None:
        """Ends the contest with times that were measured elsewhere."""
        with self._lock:
            self.record.seconds, self.record.check_after, self._closed = dict(seconds), check_after, True
            self.record.units += 1
            self._write()

    def withdraw(self, side: Side) -> None:
        with self._lock:
            self.estimates.pop(side, None)
            self.record.seconds.pop(side, None)
            self._trial = None

    def expected(self, side: Side) -> float:
        return self.record.seconds.get(side) or self._range(side, 1.0)

    def rivals(self, extra: Extra) -> list[Side]:
        """The sides that may yet prove faster than the leader."""
        leader, times = self._leader(extra), self.record.seconds
        favourite = min(self.estimates, key=lambda side: self.estimates[side].seconds + extra.get(side, 0))
        bar = (times.get(leader) or self._range(leader, _doubt(leader))) + extra.get(leader, 0)

        def is_rival(side: Side) -> bool:
            if side not in times:
                return self._range(side, 1 / DOUBT) + extra.get(side, 0) < bar
            # A result that overturns the estimate needs the most evidence, and one that agrees with it the least.
            needed = 3 if side == favourite else 2 if times[side] + extra.get(side, 0) < 1.5 * bar else 1
            return self._rounds[side] < needed

        return sorted((side for side in self.estimates if side != leader and is_rival(side)), key=self.expected)

    def clear_winner(self, extra: Extra) -> Side | None:
        def seconds(side: Side, factor: float) -> float:
            return self.estimates[side].fixed + self.estimates[side].work * factor + extra.get(side, 0)

        best = min(self.estimates, key=lambda side: seconds(side, 1))
        others = [seconds(side, 1 / DOUBT) for side in self.estimates if side != best]
        return best if seconds(best, _doubt(best)) <= min(others, default=math.inf) else None

    def _leader(self, extra: Extra) -> Side:
        clear, times = self.clear_winner(extra), self.record.seconds
        if clear and clear not in times:
            return clear
        known = times or {side: estimate.seconds for side, estimate in self.estimates.items()}
        return min(known, key=lambda side: known[side] + extra.get(side, 0))

    def _range(self, side: Side, factor: float) -> float:
        """The estimate with its work off by a factor. Where trips are unknown, a measured side tells the scale."""
        if not self._steady and self.record.seconds:
            other, seconds = min(self.record.seconds.items())
            factor *= max(seconds - self.estimates[other].fixed, 0) / max(self.estimates[other].work, 1e-9)
        return self.estimates[side].fixed + self.estimates[side].work * factor

    def _affordable_trial(self, leader: Side, extra: Extra, units: float) -> tuple[Side, int] | None:
        if len(self._recent.get(leader, ())) < 2 or self._spent < self._next_trial:
            return None
        for side in self.rivals(extra):
            calls = 2 if self.expected(side) * units > 0.02 else 4
            compiling = 0.0 if side in self.compiling else max(self.compiling.values(), default=0.0)
            slower = calls * units * max(self.expected(side) - self.expected(leader), 0)
            if self._invested + compiling + slower <= SHARE * self._spent:
                self._invested += compiling
                self._rounds[side] += 1
                return side, calls
        return None

    def _count(self, seconds: float, units: float, *, save: bool = False) -> None:
        record = self.record
        self._spent += seconds
        record.units += units
        if save or record.units >= 2 * self._units_saved:
            favourite = min(self.estimates, key=lambda side: self.estimates[side].seconds)
            overturned = record.seconds.get(favourite, 0) > 1.2 * min(record.seconds.values())
            record.check_after = time.time() + DAY if overturned and not self._confirming else None
            self._write()

    def _write(self) -> None:
        self._units_saved = self.record.units
        if self._store:
            self._store.write("choices", self._name(), vars(self.record))


def _doubt(side: Side) -> float:
    return DOUBT if side == CPU else GPU_DOUBT


def _parse(stored: dict[str, Any]) -> Record:
    seconds = {side: float(figure) for side, figure in dict(stored["seconds"]).items()}
    units, check_after = float(stored["units"]), stored["check_after"]
    if not all(0 < figure < 1e18 for figure in (*seconds.values(), units)):
        raise ValueError("the record of a choice is malformed")
    return Record(seconds, units, list(map(int, stored["fed_back"])), check_after and float(check_after))
