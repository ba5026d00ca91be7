"""Groups a block's operations into the fewest runs on one device, in linear time, reordering independent work."""

import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence

from metalsafe.ir.nodes import Op

# Worth starting early, so that they run while the other device works.
_HEAVY = frozenset({"dot_general", "conv_general_dilated"})


class Where(enum.Enum):
    GPU = "GPU"
    CPU = "CPU"
    HOST = "host"  # Python calls it, or drives its blocks


@dataclasses.dataclass(eq=False)
class Group:
    where: Where
    ops: list[Op]


class Graph:
    """Which operations must come before which. `in_order` are those that must also keep their order."""

    def __init__(self, ops: Sequence[Op], in_order: Sequence[Op]) -> None:
        self.ops = ops
        self.reads = {op: op.reads() for op in ops}
        self.before: dict[Op, dict[Op, None]] = {op: {} for op in ops}
        self.after: dict[Op, list[Op]] = {op: [] for op in ops}
        for op in ops:
            self.before[op].update((x.maker, None) for x in self.reads[op] if x.maker in self.before)  # type: ignore[misc]
        for earlier, later in itertools.pairwise(in_order):
            self.before[later][earlier] = None
        for op, sources in self.before.items():
            for source in sources:
                self.after[source].append(op)

    def groups(self, where: Mapping[Op, Where]) -> list[Group]:
        options = [self._waves(where, order) for order in ((Where.GPU, Where.CPU), (Where.CPU, Where.GPU))]
        return min(options, key=len)

    def _waves(self, where: Mapping[Op, Where], order: tuple[Where, Where]) -> list[Group]:
        """Takes all that one device can do before it needs another, then changes over."""
        waiting = {op: len(sources) for op, sources in self.before.items()}
        ready: dict[Where, list[Op]] = {place: [] for place in Where}
        for op in self.ops:
            if not waiting[op]:
                ready[where[op]].append(op)
        groups: list[Group] = []
        position: dict[Op, int] = {}
        while place := next((place for place in (Where.HOST, *order) if ready[place]), None):
            groups.append(Group(place, []))
            while ready[place]:
                position[op := ready[place].pop()] = len(groups) - 1
                for user in self.after[op]:
                    waiting[user] -= 1
                    if not waiting[user]:
                        ready[where[user]].append(user)
                if place == Where.HOST:
                    break
        self._delay(groups, position)
        for op in self.ops:  # within a group, the user's order
            groups[position[op]].ops.append(op)
        return [group for group in groups if group.ops]

    def _delay(self, groups: Sequence[Group], position: dict[Op, int]) -> None:
        """Leaves light work until the group that needs it, where its operands take no more room than its results."""
        for op in reversed(self.ops):
            place = groups[position[op]].where
            if place == Where.HOST or op.blocks or op.name in _HEAVY or not self.after[op]:
                continue
            first_use = min(position[user] for user in self.after[op])
            kept = sum(value.nbytes for value in op.inputs if value.constant is None)
            if groups[first_use].where == place and kept <= sum(value.nbytes for value in op.outputs):
                position[op] = first_use

    def islands(self, group: Group) -> list[list[Op]]:
        """The parts of a group that share no value."""
        unseen, found = set(group.ops), []
        for start in group.ops:
            if start in unseen:
                unseen.remove(start)
                island = [start]
                for op in island:
                    neighbours = [other for other in (*self.before[op], *self.after[op]) if other in unseen]
                    unseen.difference_update(neighbours)
                    island += neighbours
                found.append(island)
        return found
