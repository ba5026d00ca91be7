"""Weighs the ways to run one program, given where a call's arguments are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.backend import costs
from metalsafe.compat.arrays import devices_of, placement_of
from metalsafe.dispatch.pipeline import Prepared
from metalsafe.fallbacks.running.contest import Contest, Extra
from metalsafe.ir.digest import digest
from metalsafe.ir.source_lines import current_place, place_of
from metalsafe.reports.choices import CPU, Choice

_WORTH_WEIGHING = 1 << 14  # bytes in an argument; smaller ones cross in no time


class Weighing:
    """With `returns_to_gpu`, the results must end on the GPU, wherever they are computed."""

    def __init__(self, prepared: Prepared, *, returns_to_gpu: bool = False) -> None:
        self._ways = ways = prepared.candidates
        self._returns_to_gpu, block, target = returns_to_gpu, ways.block, ways.target
        steady = not any(map(costs.is_open, block.walk()))
        # New rates start new contests.
        name = lambda: digest(block, [repr(target.machine), f"{target.settings.float64} {returns_to_gpu}"])  # noqa: E731
        self.contest = Contest(ways.estimates, target.memory, name, steady=steady)
        place = place_of(max(block.ops, key=costs.flops)) if block.ops else current_place()
        self.choice = Choice(prepared.name, place, CPU, {})

    def transfers(self, arguments: Sequence[Any]) -> Extra:
        """An argument that the call before took or gave crosses only once, so it does not count."""
        block, target = self._ways.block, self._ways.target
        on_gpu, on_host = {}, {}
        for index, (argument, value) in enumerate(zip(arguments, block.inputs)):
            if value.nbytes >= _WORTH_WEIGHING and (self._returns_to_gpu or index not in self.contest.record.fed_back):
                devices = devices_of(placement_of(argument)[0])
                if target.gpu in devices:
                    on_gpu[index] = value.nbytes
                elif devices or isinstance(argument, np.ndarray) or getattr(argument, "is_np_array", False):
                    on_host[index] = value.nbytes
        extra = {
            side: (sum(on_host.get(i, 0) for i in for_gpu) + sum(on_gpu.get(i, 0) for i in for_cpu))
            / target.machine.transfer_bandwidth
            for side, (for_gpu, for_cpu) in (self._ways.needs.items() if on_gpu or on_host else ())
        }
        if self._returns_to_gpu:
            back = sum(value.nbytes for value in block.outputs) / target.machine.transfer_bandwidth
            extra[CPU] = extra.get(CPU, 0) + target.machine.crossing + back
        return extra

    def update_choice(self, extra: Extra) -> Choice:
        """Brings `choice` up to date."""
        contest, choice = self.contest, self.choice
        turn = contest.peek(extra)
        is_clear = turn.final and turn.side == CPU and contest.clear_winner(extra) == CPU
        times = {side: x.seconds if is_clear else contest.expected(side) for side, x in dict(contest.estimates).items()}
        choice.device, choice.seconds = turn.side, {side: x + extra.get(side, 0) for side, x in times.items()}
        choice.measured = frozenset() if is_clear else frozenset(contest.record.seconds)
        return choice
