"""Runs a long loop on the GPU a stretch of trips at a time.

The first stretches are paired with the CPU, before rounding has grown, and none is so long that macOS would end it.
Their lengths change no bit of the result.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from metalsafe.backend import costs
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.fallbacks.running.steps import Data, GpuSegment, Step
from metalsafe.guard.history import everything
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason, Why
from metalsafe.reports.choices import CPU, GPU, Side
from metalsafe.system import clock

LONGEST_CALL = 0.5  # seconds of one GPU call. macOS was reported to end those that take seconds.
FIRST_CHECK_SECONDS = 0.3  # for which the first call goes on pairing ever longer stretches
FOLLOWED_TRIPS = 1000  # about as many as the guard's check by operation follows
_SHORTEST = 0.02  # seconds that can be timed
_GROWTH, _TO_THE_END = 16, 2**31 - 1


class Stretch(GpuSegment):
    """It takes the carries, the outer values and a limit, and gives the carries and the trips made."""

    extent = "stretch"

    @property
    def loop(self) -> Op:
        return next(op for op in self.code.block.ops if op.name == "while")

    @property
    def trips(self) -> int:
        """Those that its estimates are for."""
        return costs.trips(self.loop)

    def share_of_trips(self, inputs: Sequence[Datum]) -> float:
        return int(inputs[-1].host) / self.trips

    def is_too_long(self, seconds: float) -> bool:
        """macOS may have ended it."""
        return self.code.target.is_measured and seconds > 2 * LONGEST_CALL

    def unseen_seconds(self, inputs: Sequence[Datum], outputs: Sequence[Datum]) -> dict[Side, float]:
        if self.mover.peek(outputs[-1]) < inputs[-1].host:
            return {GPU: 0.0, CPU: 0.0}
        machine = self.code.target.machine  # later stretches are so long that only their trips count
        return {GPU: -machine.gpu.call - machine.crossing, CPU: -machine.cpu.call}


class Stretches(Step):
    """`step` is a `Stretch`, or a step of the same types that has taken its place."""

    def __init__(self, step: Step, carries: int, mover: Mover) -> None:
        self._step, self._carries, self._mover = step, carries, mover
        self._is_first, self._short, self._long = True, 1, 1
        if isinstance(step, Stretch):
            machine = step.code.target.machine
            gpu, cpu = (max(x / step.trips, 1e-9) for x in (step.stage.seconds, machine.all_on_cpu(step.code.block)))
            timeable = max(_SHORTEST, 8 * (machine.gpu.call + machine.crossing)) / gpu
            self._long = _as_limit(LONGEST_CALL / 2 / gpu)
            self._short = min(
                _as_limit(min(max(timeable, 2), FIRST_CHECK_SECONDS / 4 / cpu, FOLLOWED_TRIPS / 2)), self._long
            )

    def parts(self) -> Sequence[Step]:
        return [self._step]

    def run(self, inputs: Data) -> Data:
        step, is_first, self._is_first = self._step, self._is_first, False
        if isinstance(step, Stretch) and step.avoid is None:
            with step.marked() if is_first else contextlib.nullcontext():
                if (results := self._on_gpu(step, inputs)) is not None:
                    return results
        state, trips = inputs[: self._carries], _TO_THE_END
        while trips == _TO_THE_END:
            state, trips = self._stretch(state, inputs, _TO_THE_END)
        return state

    def _on_gpu(self, step: Stretch, inputs: Data) -> Data | None:
        """None if the loop has left the GPU. It then starts anew, since the stretches so far are in doubt."""
        state, schedule, pairing = inputs[: self._carries], step.schedule, _Pairing(step, self._short)
        is_repeat = False
        while True:
            limit = min(self._long, pairing.short if (is_paired := step.needs_pair) else pairing.gap)
            schedule.call_seconds, start = 0.0, clock.now()
            after, trips = self._stretch(state, inputs, limit)
            if step.avoid is not None:
                return None
            seconds = schedule.call_seconds or clock.now() - start  # the first, if the guard has timed it
            schedule.spent += seconds - schedule.call_seconds
            if step.is_too_long(seconds):
                if limit == 1 and is_repeat:  # twice, since the Mac may also have been busy or asleep
                    step.leave_gpu(everything(step.code.block, Reason(Why.TOO_LONG)))
                    return None
                self._long, is_repeat = _as_limit(min(limit, max(trips, 1)) / 8), limit == 1
                continue
            if trips < limit:
                return after
            state, is_repeat, schedule.calls = after, False, schedule.calls - 1  # the user counts whole loops
            self._long = _as_limit(min(limit * LONGEST_CALL / max(seconds, 1e-9), max(self._long, _GROWTH * limit)))
            pairing.note(trips, is_paired, self._long)

    def _stretch(self, state: Data, inputs: Data, limit: int) -> tuple[Data, int]:
        bound = Datum(np.dtype(np.int32), np.array(limit, np.int32))
        *state, made = self._step.run([*state, *inputs[self._carries :], bound])
        return state, int(self._mover.to_host(made))


class _Pairing:
    """Has more stretches of a loop's first call paired, for as long as that is cheap."""

    def __init__(self, step: Stretch, short: int) -> None:
        self._step, self._made, self._is_chaotic = step, 0, False
        self._seconds_left = FIRST_CHECK_SECONDS if step.record.checked is None else 0.0
        self.short, self.gap = short, _TO_THE_END  # the trips of the next paired stretch, and until it

    def note(self, trips: int, was_paired: bool, longest: int) -> None:
        step, self._made = self._step, self._made + trips
        self.gap -= trips * (self.gap < _TO_THE_END)
        if was_paired:
            self._seconds_left -= step.check_seconds
            checks_left, self.gap = self._seconds_left // max(step.check_seconds, 1e-3), _TO_THE_END
            self._is_chaotic |= step.record.extent != step.extent
            if checks_left >= 4 and not self._is_chaotic:
                self.short, self.gap = min(4 * self.short, longest), 0
            elif checks_left >= 1:  # longer stretches tell no more of a chaotic loop, so short ones are spread out
                evenly = int((step.trips - self._made) / checks_left) - self.short
                self.gap = evenly if step.loop.params.get("trips") else self._made  # with no known end, ever fewer
        if self.gap <= 0:
            step.demand_check()


def _as_limit(trips: float) -> int:
    return int(min(max(trips, 1), _TO_THE_END - 1))
