"""Runs a GPU program's own operations on the CPU, on the same arguments, for their results and for their time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from metalsafe.backend import memory
from metalsafe.backend.lowering import GpuCode, lower_for_cpu
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.arrays import put
from metalsafe.compat.lowering import runner
from metalsafe.guard import waiting
from metalsafe.guard.comparison import MILD_NOISE, STRONG_NOISE, Comparison
from metalsafe.ir.nodes import Block
from metalsafe.reports.choices import GPU, Side
from metalsafe.system import clock

T = TypeVar("T")
MOST_CPU_SECONDS = 10.0  # estimated, for one run; beyond this or the next, only a sample is checked
MOST_MEMORY = 0.6  # of the machine's, for both sides together
_TIMING_SECONDS, _MOST_RUNS = 0.25, 4  # for the runs that settle a close result


def timed(call: Callable[[], T]) -> tuple[T, float]:
    start = clock.now()
    results = jax.block_until_ready(call())
    return results, clock.now() - start


def faster_side(
    times: dict[Side, float], again: Mapping[Side, Callable[[], float]], unseen: Mapping[Side, float]
) -> Side:
    """Runs the loser again while it might win, since warming up and a busy moment only add time. It updates `times`."""

    def ranking() -> list[Side]:
        return sorted(times, key=lambda side: max(times[side] + unseen[side], times[side] / 4))

    runs, end = dict.fromkeys(times, 1), clock.now() + _TIMING_SECONDS
    while True:
        winner, loser = ranking()
        is_cold = loser == GPU and runs[GPU] == 1  # the plugin may finish compiling in a first run
        is_close = times[loser] < (3 if runs[loser] == 1 else 1.5) * times[winner]
        if not (is_cold or (is_close and runs[loser] < _MOST_RUNS and clock.now() + times[loser] < end)):
            return winner
        times[loser], runs[loser] = min(times[loser], again[loser]()), runs[loser] + 1


class Agreement(NamedTuple):
    difference: float
    is_close: bool  # whether the results differ little, and by no more than rounding can explain


class CpuSide:
    """It keeps its compiled programs, which makes the later checks cheap."""

    def __init__(self, code: GpuCode) -> None:
        self._code, self._mover = code, Mover(code.target)
        self.compile_seconds = 0.0
        self.operations: Any = None  # the check by operation, once that has been needed

    def is_affordable(self, share: float) -> bool:
        """`share` is that of its loop's trips that this call makes."""
        block = self._code.block
        arguments, results = (sum(value.nbytes for value in side) for side in (block.inputs, block.outputs))
        fits = 2 * arguments + 1.5 * results + memory.peak_bytes(block) <= MOST_MEMORY * memory.installed_bytes()
        return fits and self._code.target.machine.all_on_cpu(block) * share <= MOST_CPU_SECONDS

    @functools.cached_property
    def program(self) -> Callable[..., Sequence[Any]]:
        """The user's operations, as a CPU segment has them."""
        return self._compiled(lambda: self._code.block)

    @functools.cached_property
    def _noisy(self) -> Callable[..., Sequence[Any]]:
        from metalsafe.guard.noise import with_noise

        return self._compiled(lambda: with_noise(self._code.block))

    def _compiled(self, make: Callable[[], Block]) -> Callable[..., Sequence[Any]]:
        with self.compiling():
            lowering = lower_for_cpu(make(), self._code.target.cpu, self._code.name)
            return runner(lowering, waiting.interruptibly(lambda: self._code.target.compile(lowering)))

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """For work that later checks in this process need not repeat."""
        start = clock.now()
        yield
        self.compile_seconds += clock.now() - start

    def arguments(self, inputs: Sequence[Datum]) -> list[Any]:
        """Copies that last only as long as the caller keeps them."""
        mover = self._mover
        return jax.block_until_ready([put(mover.peek(x), mover.cpu) if x.cpu is None else x.cpu for x in inputs])

    def run(self, arguments: Sequence[Any], *noise: Any) -> tuple[list[Any], float]:
        """The results as NumPy arrays, and the seconds."""
        program = self._noisy if noise else self.program
        given = [*arguments, *(put(x, self._mover.cpu) for x in noise)]
        results, seconds = waiting.interruptibly(lambda: timed(lambda: program(*given)))
        return list(map(np.asarray, results[: len(self._code.block.outputs)])), seconds

    def compare(self, arguments: Sequence[Any], outputs: Sequence[Datum], expected: list[Any]) -> Agreement:
        """It empties `expected`, to free its memory."""
        comparison = Comparison(lambda number: self._mover.peek(outputs[number]), expected)
        expected.clear()
        left = math.inf
        for noise in MILD_NOISE if not comparison.visible.total() else ():
            before, left = left, comparison.unexplained.total()
            if not left or left > max(before / 2, 2):  # chance alone leaves far fewer each time
                break
            comparison.explain(functools.partial(self._under_noise, arguments), [noise])
        return Agreement(comparison.difference, not comparison.unexplained)

    def is_wrong(self, inputs: Sequence[Datum], outputs: Sequence[Datum]) -> bool:
        """Whether far more elements differ than strong noise can explain."""
        arguments = self.arguments(inputs)
        comparison = Comparison(lambda number: self._mover.peek(outputs[number]), self.run(arguments)[0])
        for noise in STRONG_NOISE:
            comparison.explain(functools.partial(self._under_noise, arguments), [noise])
            # In a chaotic result some elements stay put by chance, but many more move.
            if all(count <= 4 * (comparison.visible[x] - count) for x, count in comparison.unexplained.items()):
                return False
        return True

    def _under_noise(self, arguments: Sequence[Any], size: float, seed: int) -> list[Any]:
        return self.run(arguments, np.array(size, np.float32), np.array(seed, np.uint32))[0]
