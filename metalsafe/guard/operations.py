"""Checks a program one operation at a time, where its end results cannot tell.

The GPU runs it in parts that give every value on the way. The CPU then computes each operation alone, from the GPU's
own operands. So rounding does not build up, however chaotic the program, and a difference names its operation.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metalsafe.backend import costs
from metalsafe.backend.lowering import GpuCode, cpu_function
from metalsafe.backend.memory import last_uses
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.guard import answers, noise
from metalsafe.guard.bisection import kind_of
from metalsafe.guard.comparison import STRONG_NOISE, Comparison
from metalsafe.guard.waiting import interruptibly
from metalsafe.ir.builder import new_op
from metalsafe.ir.nodes import Block, Op, Value, closed, with_sources
from metalsafe.ir.rounding import rounds
from metalsafe.rewrites.algorithms.cuts import cuts
from metalsafe.rewrites.algorithms.geometry import is_unfit

LEAST_PART_BYTES, MOST_PART_BYTES = 16 << 20, 256 << 20
LOOP_SECONDS = 1.0  # estimated, for the trips of one loop; ten times as long once it is known to be wrong
_LEAST_TRIPS, _TRIP_SECONDS = 3, 7e-4
SAMPLE_FLOPS = 1e10  # of one product
Compiling = Callable[[], contextlib.AbstractContextManager[None]]
Known = dict[Value, Datum]


class Unverifiable(Exception):
    """The GPU cannot give one of the values on the way."""


class _Rows(NamedTuple):
    """The part of an array that is compared."""

    value: Value
    axis: int | None = None
    rows: tuple[int, ...] = ()

    def of(self, array: Any) -> Any:
        return array if self.axis is None else np.take(array, self.rows, self.axis)

    def fresh(self) -> Value:
        shape = tuple(len(self.rows) if axis == self.axis else size for axis, size in enumerate(self.value.shape))
        return Value(shape, self.value.dtype)


class OperationCheck:
    """With `samples`, it checks one of each kind of operation, and some rows of a large product."""

    def __init__(self, code: GpuCode, compiling: Compiling, *, samples: bool) -> None:
        self._code, self._mover, self._compiling, self.samples = code, Mover(code.target), compiling, samples
        size = sum(value.nbytes for value in (*code.block.inputs, *code.block.outputs))
        self._part_bytes = min(max(size // 8, LEAST_PART_BYTES), MOST_PART_BYTES)
        self._parts: dict[Block, list[tuple[Op | _Part, list[Value]]]] = {}
        self._kinds: set[Any] = set()
        self._every_trip = False
        self.wrong: dict[Op, None] = {}
        self.difference = 0.0

    def run(self, inputs: Sequence[Datum], *, every_trip: bool) -> list[Datum]:
        """Fills `wrong`. The results are the program's, unless it has a loop.

        With `every_trip`, it compares all the trips that it makes, and otherwise ever fewer.
        """
        self._every_trip, self.difference = every_trip, 0.0
        return self._block(self._code.block, dict(zip(self._code.block.inputs, inputs)), compares=True)

    def _block(self, block: Block, known: Known, *, compares: bool, is_nested: bool = False) -> list[Datum]:
        if block not in self._parts:
            with self._compiling():
                self._parts[block] = list(self._divide(block))
        for part, finished in self._parts[block]:
            if isinstance(part, Op):
                known.update(zip(part.outputs, self._control(part, known, compares, is_nested)))
            else:
                with self._compiling():
                    on_gpu = part.compiled(compares)
                known.update(zip(part.block.outputs, on_gpu([known[x] for x in part.block.inputs])))
                if compares:
                    self._compare(part, known)
            for value in finished:
                known.pop(value, None)
        return [self._read(value, known) for value in block.outputs]

    def _read(self, value: Value, known: Known) -> Datum:
        return known[value] if value.constant is None else Datum(value.dtype, np.asarray(value.constant))

    def _control(self, op: Op, known: Known, compares: bool, is_nested: bool) -> list[Datum]:
        """A loop that is left early gives the state that it has reached, which serves the operations after it."""
        operands, host = [self._read(value, known) for value in op.inputs], self._mover.peek
        if op.name == "cond":
            branch = op.blocks[int(np.clip(host(operands[0]), 0, len(op.blocks) - 1))]
            return self._block(branch, dict(known), compares=compares, is_nested=is_nested)
        count, length = op.params.get("carries", len(operands)), op.params.get("length", sys.maxsize)
        state, xs = operands[:count], list(map(host, operands[count:]))
        stacks, due = [np.zeros(*value.type) for value in op.outputs[count:]], 0.0
        machine = self._code.target.machine
        seconds = machine.on_cpu(op) / costs.trips(op) + _TRIP_SECONDS + machine.gpu.call
        most = 0 if is_nested else int(LOOP_SECONDS * (1 + 9 * self._every_trip) / seconds)
        rows = range(length)[:: -1 if op.params.get("reverse") else 1][: max(most, _LEAST_TRIPS)]
        for trip, row in enumerate(rows):
            is_due = compares and (self._every_trip or trip >= due or row == rows[-1])
            due = max(due + 1, due * 1.25) if is_due else due
            for block in op.blocks:
                given = dict(zip(block.inputs, [*state, *(Datum(x.dtype, x[row, ...]) for x in xs)]))
                results = self._block(block, known | given, compares=is_due, is_nested=True)
                if block is not op.blocks[-1] and not host(results[0]):
                    return state
            state = results[:count]
            for stack, datum in zip(stacks, results[count:]):
                stack[row if trip else ...] = host(datum)
            if self.wrong:
                break
        return [*state, *(Datum(stack.dtype, stack) for stack in stacks)]

    def _compare(self, part: "_Part", known: Known) -> None:
        if not part.checked:
            return

        def fetch(wanted: Sequence[_Rows]) -> list[Any]:
            return [rows.of(self._mover.peek(self._read(rows.value, known))) for rows in wanted]

        def on_cpu(size: float, seed: int) -> list[Any]:
            noisy = interruptibly(
                lambda: part.alone([*operands, np.array(size, np.float32), np.array(seed, np.uint32)])
            )
            return [array for _, array in part.comparable(noisy)]

        operands = fetch(part.operands)
        owners, actual = zip(*part.comparable(fetch(part.results)))
        comparison = Comparison(actual.__getitem__, on_cpu(0, 0))
        comparison.explain(on_cpu, STRONG_NOISE)
        self.difference = max(self.difference, comparison.difference)
        self.wrong.update(dict.fromkeys(owners[number] for number in sorted(comparison.unexplained)))

    def _divide(self, block: Block) -> Iterator[tuple["Op | _Part", list[Value]]]:
        """Each part, and the values that nothing needs after it."""
        whole = {*block.outputs, *(value for op in block.ops if op.blocks for value in op.reads())}
        # These are never given, but computed again by whatever reads them.
        inner = {op: None for op in block.ops if _stays_inside(op) and whole.isdisjoint(op.outputs)}
        runs: list[list[Op]] = []
        size = 0
        for op in (op for op in block.ops if op not in inner):
            size += (own := sum(value.nbytes for value in op.outputs))
            if not runs or op.blocks or runs[-1][-1].blocks or size > self._part_bytes:
                runs, size = [*runs, []], own
            runs[-1].append(op)
        order = {op: index for index, op in enumerate(block.ops)}
        runs = [sorted(with_sources(run, inner), key=order.__getitem__) for run in runs]
        last = last_uses(Block([], [op for run in runs for op in run], block.outputs))
        for run, end in zip(runs, itertools.accumulate(map(len, runs))):
            finished = [value for op in run for value in (*op.reads(), *op.outputs) if last[value] < end]
            given = [op for op in run if op not in inner]
            checked = [op for op in given if not op.blocks and self._is_checked(op)]
            yield run[0] if run[0].blocks else _Part(run, given, checked, self._code, self.samples), finished

    def _is_checked(self, op: Op) -> bool:
        is_new = not self.samples or (kind := kind_of(op)) not in self._kinds
        if self.samples:
            self._kinds.add(kind)
        return is_new


class _Part:
    def __init__(self, ops: list[Op], given: list[Op], checked: list[Op], whole: GpuCode, samples: bool) -> None:
        self.block, self.checked, self._whole = closed(ops, [x for op in given for x in op.outputs]), checked, whole
        self.results: list[_Rows] = []
        inputs: dict[_Rows, Value] = {}
        inner: dict[Value, Value] = {}
        self._alone, is_given, is_checked = Block([], [], []), set(given), set(checked)

        def operand(rows: _Rows) -> Value:
            if rows.value in inner or (rows.value.constant is not None and rows.axis is None):
                return inner.get(rows.value, rows.value)
            return inputs.setdefault(rows, rows.fresh())

        for op in (op for op in ops if op in is_checked or op not in is_given):
            may_sample = samples and op in is_checked and inner.keys().isdisjoint(op.inputs)
            operands, results = (may_sample and _sample(op)) or (map(_Rows, op.inputs), list(map(_Rows, op.outputs)))
            copy = new_op(
                op.name, op.primitive, op.params, list(map(operand, operands)), [x.fresh().type for x in results]
            )
            copy.site, copy.signature = op.site, op.signature
            self._alone.ops.append(copy)
            if op in is_checked:
                self._alone.outputs += copy.outputs
                self.results += results
            else:
                inner.update(zip(op.outputs, copy.outputs))
        self.operands, self._alone.inputs = list(inputs), list(inputs.values())
        # A compiler may compute a rounded value twice, and round it otherwise for the operation than for us.
        rounded: set[Value] = set()
        for op in ops:
            rounded.update(op.outputs if rounds(op) or not rounded.isdisjoint(op.inputs) else ())
        self._rounded = {new for old, new in inputs.items() if old.value in rounded}

    def compiled(self, compares: bool) -> Callable[[Sequence[Datum]], list[Datum]]:
        """The GPU's program. It compiles the CPU's too, if that will be needed."""
        if "_on_gpu" not in vars(self) or (compares and self.checked and "alone" not in vars(self)):
            interruptibly(lambda: (self._on_gpu, compares and self.checked and self.alone))
        return self._on_gpu

    @functools.cached_property
    def _on_gpu(self) -> Callable[[Sequence[Datum]], list[Datum]]:
        code = GpuCode(self.block, self._whole.target, self._whole.name)
        if code.repair.blocked:
            raise Unverifiable(f"the GPU cannot compute its {next(iter(code.repair.blocked)).name} alone")
        return code.compile(code.lower(), Mover(code.target))

    @functools.cached_property
    def alone(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Each checked operation by itself on the CPU. It takes `operands`, and the noise's size and seed."""
        return cpu_function(noise.with_noise(self._alone, self._rounded), self._whole.target.cpu)

    def comparable(self, results: Sequence[Any]) -> Iterator[tuple[Op, Any]]:
        """The results in a form that is the same for all right answers, each with its operation."""
        remaining = iter(results)
        for op in self.checked:
            yield from ((op, x) for x in answers.comparable(op, [*itertools.islice(remaining, len(op.outputs))]))


def _stays_inside(op: Op) -> bool:
    return not op.blocks and (op.name in ("broadcast_in_dim", "iota") or any(map(is_unfit, op.outputs)))


def _sample(op: Op) -> tuple[list[_Rows], list[_Rows]] | None:
    if op.name not in ("dot_general", "conv_general_dilated") or costs.flops(op) <= SAMPLE_FLOPS:
        return None
    if (cut := max((x for x in cuts(op) if x.result is not None), key=lambda x: x.size, default=None)) is None:
        return None
    count = min(max(int(cut.size * SAMPLE_FLOPS / costs.flops(op)), 2), cut.size)
    rows = tuple(np.linspace(0, cut.size - 1, count).astype(int).tolist())
    return [_Rows(x, axis, rows) for x, axis in zip(op.inputs, cut.operands)], [_Rows(op.output, cut.result, rows)]
