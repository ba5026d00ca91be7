"""Cuts a plan's GPU segments where that frees large operands, which a segment holds until its end."""

import itertools
from collections.abc import Collection, Sequence

from metalsafe.backend.costs import VIEWS
from metalsafe.fallbacks.planning.grouping import Group, Where
from metalsafe.fallbacks.running.steps import LARGE_BYTES
from metalsafe.ir.nodes import Block, Op, Value, captures
from metalsafe.rewrites.algorithms.geometry import ELEMENTWISE, REDUCTIONS, is_unfit

MOST_MEMORY = 1.5  # times the peak of the whole program on the CPU
# The operations whose results a compiler need not store. Less is assumed of a GPU's than XLA does for the CPU.
_FUSED_ON_GPU = ELEMENTWISE | VIEWS | {"iota", "slice"}
_FUSED_ON_CPU = _FUSED_ON_GPU | {"transpose", "rev", "pad", "concatenate", "dynamic_slice"}


def within_memory(block: Block, groups: Sequence[Group]) -> Sequence[Group]:
    """The same operations in the same order, cut only where the plan would otherwise exceed MOST_MEMORY."""
    ops = [op for group in groups for op in group.ops]
    if len(groups) < 2 or sum(value.nbytes for op in ops for value in op.outputs) < LARGE_BYTES:
        return groups
    arguments = sum(value.nbytes for value in (*block.inputs, *captures([block])))
    room = MOST_MEMORY * (arguments + max(_Arrays(ops, block.outputs, _FUSED_ON_CPU).live)) - arguments
    home = {value: group for group in groups for op in group.ops for value in op.outputs}
    passed = {x for group in groups for op in group.ops for x in op.reads() if home.get(x, group) is not group}
    arrays, parts, first = _Arrays(ops, block.outputs, _FUSED_ON_GPU, passed), list[Group](), 0
    for group in groups:
        end = first + len(group.ops)
        starts = arrays.starts(first, end, room) if group.where == Where.GPU else [first]
        parts += [Group(group.where, ops[a:b]) for a, b in itertools.pairwise([*starts, end])]
        first = end
    return parts


class _Arrays:
    """Which results of a sequence of operations are stored, and for how long. Those in `passed` must be."""

    def __init__(
        self, ops: Sequence[Op], results: Sequence[Value], fused: frozenset[str], passed: Collection[Value] = ()
    ) -> None:
        whole = {x for op in ops if op.name not in fused and op.name not in REDUCTIONS for x in op.reads()}
        whole.update(results, passed)
        until = dict.fromkeys(results, len(ops))
        self._freed: list[list[tuple[int, int]]] = [[] for _ in range(len(ops) + 1)]  # where made, and the bytes
        change, ties = [0] * (len(ops) + 2), [0] * (len(ops) + 2)
        for index, op in reversed(list(enumerate(ops))):
            is_stored = op.name not in fused or not whole.isdisjoint(op.outputs)
            for value in op.outputs:
                last = until.setdefault(value, index)
                if is_stored:
                    change[index] += value.nbytes
                    change[last + 1] -= value.nbytes
                    self._freed[last].append((index, value.nbytes))
                if is_unfit(value) or (not is_stored and value.nbytes >= LARGE_BYTES / 4):
                    ties[index + 1] += 1
                    ties[last + 1] -= 1
            # What is not stored is computed again by each of its readers, from its own operands.
            needed = index if is_stored else max(until[value] for value in op.outputs)
            until.update({value: max(until.get(value, 0), needed) for value in op.reads()})
        self.live = list(itertools.accumulate(change))  # the bytes during each operation
        self._ties = list(itertools.accumulate(ties))  # the arrays that a cut before it would have to store

    def starts(self, first: int, end: int, room: float) -> list[int]:
        """The positions at which the parts of one segment begin."""
        starts, unused = [first], 0
        possible = [first, *(index for index in range(first + 1, end) if not self._ties[index]), end]
        for a, b in itertools.pairwise(possible):
            if unused >= LARGE_BYTES and unused + max(self.live[a:b]) > room + LARGE_BYTES / 4:
                starts.append(a)
                unused = 0
            unused += sum(size for freed in self._freed[a:b] for made, size in freed if made < starts[-1])
        return starts
