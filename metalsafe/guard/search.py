"""Narrows a program that fails on the GPU down to the fewest operations that still fail.

It finds one such set. The rest of the program is planned again and guarded in turn, which finds any others.
"""

import bisect
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metalsafe.backend.lowering import GpuCode
from metalsafe.guard import reproducer, verdicts
from metalsafe.guard.probe import Failure, Symptom, Unavailable
from metalsafe.guard.trials import Depth, Trial, reference
from metalsafe.ir.nodes import Block, Op, Value, closed
from metalsafe.reasons import Reason, Why

_TRIPS_TRIED = 16  # of a loop's body, each from the CPU's values
_FALSE_ALARMS = 8  # rounding differences that are looked past in one block
_SECONDS = 300  # for a search that the user did not ask for; then the smallest failing part so far is moved
Known = dict[Value, Any] | None  # the CPU's values; None where programs are only compiled


class Fault(NamedTuple):
    ops: list[Op]
    failure: Failure


class _OutOfTime(Exception):
    pass


def narrow(code: GpuCode, arguments: Sequence[Any] | None, depth: Depth, failure: Failure) -> Fault | None:
    """`failure` is what a trial of this depth showed. None means that it was only rounding."""
    search = _Search(code, depth, failure)
    try:
        return search.narrow(
            code.block, None if arguments is None else dict(zip(code.block.inputs, arguments)), failure
        )
    except (Unavailable, _OutOfTime):
        if failure.symptom is Symptom.WRONG:
            raise
        return search.smallest


def reasons(code: GpuCode, fault: Fault) -> dict[Op, Reason]:
    """The operations to move, with the path of a script that shows their fault, if there is one."""
    reason = code.target.profile.reason(Why.AT_FAULT, symptom=str(fault.failure))
    if path := reproducer.save(fault.ops, fault.failure, code.target):
        reason = reason.with_details(script=str(path))
    if len(fault.ops) == 1:
        return dict.fromkeys([*fault.ops, *(op for op in code.block.walk() if _alike(op, fault.ops[0]))], reason)
    return verdicts.everything(Block([], fault.ops, []), reason)


def _alike(first: Op, second: Op) -> bool:
    def types(op: Op) -> list[Any]:
        return [value.type for value in (*op.inputs, *op.outputs)]

    same_kind = first.primitive is second.primitive and not first.blocks and not second.blocks
    return same_kind and types(first) == types(second) and str(first.params) == str(second.params)


class _Search:
    def __init__(self, code: GpuCode, depth: Depth, failure: Failure) -> None:
        self._target, self._name, self._depth = code.target, code.name, depth
        self._deadline = math.inf if depth is Depth.VALUES else time.monotonic() + _SECONDS
        self.smallest = Fault(code.block.ops, failure)

    def _trial(self, block: Block) -> Trial:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        return Trial(GpuCode(block, self._target, self._name), self._depth)

    def narrow(self, block: Block, known: Known, failure: Failure) -> Fault | None:
        """`failure` is what the whole block showed."""
        ops, first = block.ops, 0
        last_use = {value: index for index, op in enumerate(ops) for value in op.reads()}
        last_use.update(dict.fromkeys(block.outputs, len(ops)))
        failures: dict[tuple[int, int], Failure | None] = {(0, len(ops)): failure}

        def part(start: int, end: int) -> Block:
            return closed(ops[start:end], [x for op in ops[start:end] for x in op.outputs if last_use.get(x, 0) >= end])

        def arguments(start: int, piece: Block) -> list[Any] | None:
            if known is None:
                return None
            if missing := [value for value in piece.inputs if value not in known]:
                before = closed(ops[:start], missing)
                compute = reference(before, self._target, self._depth)
                known.update(zip(missing, compute([known[x] for x in before.inputs])))
            return [known[value] for value in piece.inputs]

        def fails(start: int, end: int) -> bool:
            if (start, end) not in failures:
                piece = part(start, end)
                failures[start, end] = self._trial(piece).failure(arguments(start, piece)) if piece.outputs else None
            if (found := failures[start, end]) is None:
                return False
            if found.symptom is Symptom.WRONG:  # while looking for a crash, that may be mere rounding
                return failure.symptom is Symptom.WRONG
            self.smallest = min(Fault(ops[start:end], found), self.smallest, key=_size)
            return True

        for _ in range(_FALSE_ALARMS):
            if first == len(ops) or not fails(first, len(ops)):
                return None
            end = bisect.bisect_left(range(len(ops)), True, first + 1, key=lambda end: fails(first, end))
            start = end - 1
            if not fails(start, end):
                start = bisect.bisect_left(range(end), True, first + 1, end - 1, key=lambda x: not fails(x, end)) - 1
            piece, found = part(start, end), failures[start, end] or failure
            if fault := self._confirmed(piece, arguments(start, piece), found):
                return fault
            first = end
        return None

    def _confirmed(self, piece: Block, arguments: list[Any] | None, failure: Failure) -> Fault | None:
        known = None if arguments is None else dict(zip(piece.inputs, arguments))
        if len(piece.ops) == 1 and piece.ops[0].blocks and (inside := self._inside(piece.ops[0], known, failure)):
            return inside
        if failure.symptom is Symptom.WRONG and arguments is not None:
            trial = self._trial(piece)
            if trial.failure(arguments) is None or trial.is_only_rounding(arguments):
                return None
        return Fault(_leading_to_last(piece.ops), failure)

    def _inside(self, op: Op, known: Known, failure: Failure) -> Fault | None:
        """A fault in the blocks of a loop or a cond."""
        blocks = [closed(block.ops, block.outputs) for block in op.blocks]
        trials = [self._trial(block) for block in blocks]

        def attempt(number: int, values: Known) -> Fault | None:
            block = blocks[number]
            arguments = None if values is None else [values[x] for x in block.inputs]
            found = trials[number].failure(arguments) if block.ops else None
            return self.narrow(block, None if values is None else dict(values), found) if found else None

        if known is None:
            return next(filter(None, (attempt(number, None) for number in range(len(blocks)))), None)
        operands = [known[x] if x.constant is None else np.asarray(x.constant) for x in op.inputs]
        if op.name == "cond":
            taken = int(np.clip(operands[0], 0, len(blocks) - 1))
            # A branch that is not taken can only crash, and its loops might not end on these values.
            ends = [i for i, x in enumerate(blocks) if all(y.name != "while" for y in x.walk())]
            others = [] if failure.symptom is Symptom.WRONG else ends
            return next(filter(None, (attempt(number, known) for number in dict.fromkeys([taken, *others]))), None)
        count = op.params.get("carries", len(operands))
        state, length = operands[:count], op.params.get("length", _TRIPS_TRIED)
        for row in range(length)[:: -1 if op.params.get("reverse") else 1][:_TRIPS_TRIED]:
            for number, block in enumerate(op.blocks):
                values = known | dict(zip(block.inputs, [*state, *(xs[row, ...] for xs in operands[count:])]))
                if fault := attempt(number, values):
                    return fault
                results = trials[number].on_cpu([values[x] for x in blocks[number].inputs])
                if block is not op.blocks[-1] and not results[0]:
                    return None
            state = results[:count]
        return None


def _size(fault: Fault) -> int:
    return sum(1 for op in fault.ops for _ in op.walk())


def _leading_to_last(ops: Sequence[Op]) -> list[Op]:
    """Where several operations fail only together, those that merely stand between them are left out."""
    needed, kept = set(ops[-1].reads()), [ops[-1]]
    for op in reversed(ops[:-1]):
        if op is ops[0] or not needed.isdisjoint(op.outputs):
            needed.update(op.reads())
            kept.append(op)
    return kept[::-1]
