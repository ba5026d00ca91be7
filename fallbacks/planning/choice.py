"""Chooses how to run a whole program, by its estimates. A close choice is left to the GPU program's paired call."""

import functools
from collections.abc import Sequence

from metalsafe.backend import costs
from metalsafe.compat.arrays import SMALL_BYTES
from metalsafe.fallbacks.planning.candidates import Candidates
from metalsafe.guard import history
from metalsafe.ir.digest import digest
from metalsafe.ir.effects import block_calls
from metalsafe.reports.choices import CPU, GPU, Side

DOUBT = 2.0  # the factor by which estimated work may be off
LEAST_BYTES = 1 << 14  # a smaller argument crosses in no time
HOST = "host"  # the place of a NumPy array
Places = Sequence[Side | None]  # where each argument is, if that is known


def elsewhere(ways: Candidates, side: Side, places: Places) -> list[int]:
    """The positions of the arguments that this side must copy from the other device."""
    needs = zip(ways.needs[side], ((CPU, HOST), (GPU,)))
    return [index for needed, others in needs for index in needed if index < len(places) and places[index] in others]


class Chooser:
    """With `is_exact`, both devices give the same bits, so each call may go where its arguments are."""

    def __init__(self, ways: Candidates, *, is_exact: bool) -> None:
        self._ways, self.is_exact = ways, is_exact
        results = {value.type for value in ways.block.outputs}
        # An argument that is like a result probably comes from the call before, and so crosses only once.
        self._sizes = {
            index: value.nbytes
            for index, value in enumerate(ways.block.inputs)
            if value.nbytes >= LEAST_BYTES and (is_exact or value.type not in results)
        }

    def seconds(self, places: Places) -> dict[Side, float]:
        return {side: x.seconds + self._fetching(side, places) for side, x in self._ways.estimates.items()}

    def side(self, places: Places, *, remembers: bool = True) -> Side:
        """Where the arguments' places decide, the first call's decide for good, or the bits would depend on them."""
        ways, side = self._ways, self._by_estimate(places)
        if self.is_exact or (store := ways.target.memory) is None or len(ways.estimates) == 1:
            return side
        if side != CPU and store.holds("choices"):
            from metalsafe.guard import migration

            if (earlier := migration.device_for(ways.block, ways.target, store)) in ways.estimates:
                return earlier
        if not self.follows_arguments:
            return side
        name = digest(ways.block, ["whole"])
        if (record := history.read(store, name)) and record.device in ways.estimates:
            return record.device
        if remembers:
            history.update(store, name, device=side)
        return side

    @functools.cached_property
    def follows_arguments(self) -> bool:
        count = len(self._ways.block.inputs)
        return bool(self._sizes) and len({self._by_estimate([x] * count) for x in (CPU, GPU, HOST, None)}) > 1

    def _by_estimate(self, places: Places) -> Side:
        ways, seconds = self._ways, self.seconds(places)
        best = min(seconds, key=seconds.__getitem__)
        if self.is_exact and GPU in seconds and self._makes_large_array(places):
            return GPU
        # Only a program that is all on the GPU can lose to the CPU later, and be none the worse for having tried.
        if best != CPU or self.is_exact or GPU not in seconds or block_calls(ways.block):
            return best
        cpu, gpu = ways.estimates[CPU].work, ways.estimates[GPU].work
        is_clear = seconds[CPU] + cpu * (DOUBT - 1) <= seconds[GPU] - gpu * (1 - 1 / DOUBT)
        if is_clear and any(map(costs.is_open, ways.block.walk())):  # with many trips, only the work counts
            is_clear = cpu * DOUBT <= gpu / DOUBT
        return CPU if is_clear or ways.has_driven_loop else GPU  # the host would go on driving what has lost

    def _makes_large_array(self, places: Places) -> bool:
        """A new large array, such as a weight being loaded, starts on the GPU, where its users are likely to run."""
        block = self._ways.block
        resident = sum(value.nbytes for value, place in zip(block.inputs, places) if place in (CPU, GPU))
        return resident <= SMALL_BYTES < max((value.nbytes for value in block.outputs), default=0)

    def _fetching(self, side: Side, places: Places) -> float:
        if not self._sizes:
            return 0.0
        wanted = elsewhere(self._ways, side, places)
        return sum(self._sizes.get(index, 0) for index in wanted) / self._ways.target.machine.transfer_bandwidth
