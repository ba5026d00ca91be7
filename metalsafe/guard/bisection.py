"""Narrows a program that fails on the GPU down to the fewest operations that still fail.

It finds one such set. The rest of the program is planned again and guarded in turn, which finds any others.
"""

import bisect
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metalsafe.backend.lowering import GpuCode, cpu_function
from metalsafe.backend.memory import last_uses
from metalsafe.guard import history, reproducer
from metalsafe.guard.child import Failure, Symptom, Unavailable
from metalsafe.guard.history import Avoid
from metalsafe.guard.shortening import shortened
from metalsafe.ir.nodes import Block, Op, Value, closed
from metalsafe.reasons import Reason, Why

_TRIPS_TRIED = 16  # of a loop's body, each from the CPU's values
_SECONDS = 300  # then the smallest failing part so far is moved
Known = dict[Value, Any] | None  # the CPU's values; None where programs are only compiled
Test = Callable[[Sequence[Any] | None], Failure | None]  # of one part, on its arguments


class Fault(NamedTuple):
    ops: list[Op]
    failure: Failure


def narrow(code: GpuCode, arguments: Sequence[Any] | None, failure: Failure, test: Callable[[GpuCode], Test]) -> Fault:
    """`failure` is what the whole program showed."""
    search = _Search(code, failure, test)
    known = None if arguments is None else dict(zip(code.block.inputs, arguments))
    try:
        return search.narrow(code.block, known, failure) or search.smallest
    except (Unavailable, TimeoutError):
        return search.smallest


def at_fault(code: GpuCode, failure: Failure) -> Reason:
    return code.target.profile.reason(Why.AT_FAULT, symptom=str(failure))


def reasons(code: GpuCode, fault: Fault) -> Avoid:
    """The operations to move, with the path of a script that shows their fault, if there is one."""
    reason = at_fault(code, fault.failure)
    if path := reproducer.save(fault.ops, fault.failure, code.target):
        reason = reason.with_details(script=path)
    if len(fault.ops) == 1:
        kind = kind_of(fault.ops[0])
        return dict.fromkeys([*fault.ops, *(op for op in code.block.walk() if kind_of(op) == kind)], reason)
    return history.everything(Block([], fault.ops, []), reason)


def kind_of(op: Op) -> Any:
    """Equal for operations that differ only in their values."""
    return op if op.blocks else (op.primitive, str(op.params), *(value.type for value in (*op.inputs, *op.outputs)))


class _Search:
    def __init__(self, code: GpuCode, failure: Failure, test: Callable[[GpuCode], Test]) -> None:
        self._target, self._name, self._make_test = code.target, code.name, test
        self._deadline, self._is_wrong = time.monotonic() + _SECONDS, failure.symptom is Symptom.WRONG
        self.smallest = Fault(code.block.ops, failure)

    def _test(self, block: Block) -> Test:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return self._make_test(GpuCode(block, self._target, self._name))

    def _on_cpu(self, block: Block) -> Callable[[Sequence[Any]], list[Any]]:
        """A wrong value may depend on the trips before it. Any other fault needs only some values of the right type."""
        return cpu_function(block if self._is_wrong else shortened(block), self._target.cpu)

    def narrow(self, block: Block, known: Known, failure: Failure) -> Fault | None:
        """`failure` is what the whole block showed."""
        ops, last_use = block.ops, last_uses(block)
        failures: dict[tuple[int, int], Failure | None] = {(0, len(ops)): failure}

        def part(start: int, end: int) -> Block:
            return closed(ops[start:end], [x for op in ops[start:end] for x in op.outputs if last_use[x] >= end])

        def arguments(start: int, piece: Block) -> list[Any] | None:
            if known is None:
                return None
            if missing := [value for value in piece.inputs if value not in known]:
                before = closed(ops[:start], missing)
                known.update(zip(missing, self._on_cpu(before)([known[x] for x in before.inputs])))
            return [known[value] for value in piece.inputs]

        def fails(start: int, end: int) -> bool:
            if (start, end) not in failures:
                piece = part(start, end)
                failures[start, end] = self._test(piece)(arguments(start, piece)) if piece.outputs else None
            if (found := failures[start, end]) is not None:
                self.smallest = min(Fault(ops[start:end], found), self.smallest, key=_size)
            return found is not None

        if not ops:
            return None
        end = bisect.bisect_left(range(len(ops)), True, 1, key=lambda end: fails(0, end))
        start = end - 1
        if not fails(start, end):
            start = bisect.bisect_left(range(end), True, 1, end - 1, key=lambda x: not fails(x, end)) - 1
        piece, found = part(start, end), failures[start, end] or failure
        if len(piece.ops) == 1 and piece.ops[0].blocks:
            given = arguments(start, piece)
            if inside := self._inside(piece.ops[0], None if given is None else dict(zip(piece.inputs, given))):
                return inside
        return Fault(_leading_to_last(piece.ops), found)

    def _inside(self, op: Op, known: Known) -> Fault | None:
        """A fault in the blocks of a loop or a cond."""
        blocks = [closed(block.ops, block.outputs) for block in op.blocks]
        tests = [self._test(block) for block in blocks]

        def attempt(number: int, values: Known) -> Fault | None:
            block = blocks[number]
            arguments = None if values is None else [values[x] for x in block.inputs]
            found = tests[number](arguments) if block.ops else None
            return self.narrow(block, None if values is None else dict(values), found) if found else None

        if known is None:
            return next(filter(None, (attempt(number, None) for number in range(len(blocks)))), None)
        operands = [known[x] if x.constant is None else np.asarray(x.constant) for x in op.inputs]
        if op.name == "cond":
            taken = int(np.clip(operands[0], 0, len(blocks) - 1))
            # A branch that is not taken can only crash, and its loops might not end on these values.
            ends = [i for i, x in enumerate(blocks) if all(y.name != "while" for y in x.walk())]
            others = [] if self._is_wrong else ends
            return next(filter(None, (attempt(number, known) for number in dict.fromkeys([taken, *others]))), None)
        count, on_cpu = op.params.get("carries", len(operands)), [self._on_cpu(block) for block in blocks]
        state, length = operands[:count], op.params.get("length", _TRIPS_TRIED)
        for row in range(length)[:: -1 if op.params.get("reverse") else 1][:_TRIPS_TRIED]:
            for number, block in enumerate(op.blocks):
                values = known | dict(zip(block.inputs, [*state, *(xs[row, ...] for xs in operands[count:])]))
                if fault := attempt(number, values):
                    return fault
                results = on_cpu[number]([values[x] for x in blocks[number].inputs])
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
