"""Runs a long loop in stretches, so that its device can be chosen by measurement within a single call."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from metalsafe.backend.rates import Machine
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.fallbacks.running.contest import Contest
from metalsafe.fallbacks.running.steps import Data, Step
from metalsafe.fallbacks.running.timing import Compiler, wait
from metalsafe.reports.choices import CPU, Side

_TO_THE_END = 2**31 - 1
_SHORTEST_STRETCH = 0.02  # seconds


class RacedLoop(Step):
    """Each side's step takes the carries, the outer values and a limit, and gives the carries and the trips made.

    The contest's unit is a trip.
    """

    def __init__(
        self, contest: Contest, make: Callable[[Side], Step], carries: int, machine: Machine, mover: Mover
    ) -> None:
        def compiled(side: Side) -> Step:
            step = make(side)
            step.compile()
            return step

        self.contest, self.trips = contest, 0  # those of the latest call
        self._compiler, self._carries, self._machine, self._mover = Compiler(contest, compiled), carries, machine, mover

    def compile(self) -> None:
        self._compiler.get(self.contest.peek({}).side)

    def lowerings(self) -> Iterator[tuple[str, Any]]:
        return self._compiler.get(self.contest.peek({}).side)[1].lowerings()

    def run(self, inputs: Data) -> Data:
        state, outer, contest, machine = inputs[: self._carries], inputs[self._carries :], self.contest, self._machine
        total, began = 0, time.perf_counter()
        while True:
            leader, elapsed = contest.peek({}).side, time.perf_counter() - began
            stretch = max(_SHORTEST_STRETCH, 8 * (machine.gpu.call + machine.crossing), elapsed / 50)
            limit = min(math.ceil(stretch / max(contest.expected(leader), 1e-9)), _TO_THE_END)
            turn = contest.turn({}, limit)
            side, step = self._compiler.get(turn.side)
            limit = _TO_THE_END if turn.final else limit
            start = time.perf_counter()
            *state, made = step.run([*state, *outer, Datum(np.dtype(np.int32), np.array(limit, np.int32))])
            trips = int(wait(functools.partial(self._mover.to_host, made), contest.expected(side) * limit))
            seconds = time.perf_counter() - start
            if turn.timed and trips:
                call = machine.cpu.call if side == CPU else machine.gpu.call + machine.crossing
                contest.add(side, max(seconds - call, seconds / 10), trips)
            total += trips
            if trips < limit:
                self.trips = total
                return state
