"""Cuts GPU work into short calls: programs into segments, products into pieces, and loops into stretches."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from metalsafe.backend import costs
from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.memory import last_uses
from metalsafe.backend.target import Target
from metalsafe.fallbacks.planning.placement import Placer
from metalsafe.fallbacks.planning.speculation import outer_values
from metalsafe.fallbacks.running.stretches import FOLLOWED_TRIPS, LONGEST_CALL
from metalsafe.ir.builder import new_op
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.ir.passes import Pass
from metalsafe.ir.prune import prune
from metalsafe.ir.scans import scan_as_loop
from metalsafe.ir.trip_limits import counter, limited
from metalsafe.rewrites.algorithms.cuts import cuts
from metalsafe.rewrites.algorithms.geometry import is_unfit
from metalsafe.rewrites.repair import Repair

_NO_SHAPES_IN_PARAMETERS = frozenset({
    "dot_general", "conv_general_dilated", "cholesky", "lu", "triangular_solve", "geqrf", "householder_product", "sort",
})  # fmt: skip


class Kind(enum.Enum):
    SEGMENT = enum.auto()
    STRETCHES = enum.auto()
    DRIVEN = enum.auto()  # a loop whose every trip is or may be long, or a branch; the host drives it
    TOO_LONG = enum.auto()


class Part(NamedTuple):
    kind: Kind
    ops: list[Op]


class Cutter:
    """With rates that were not measured, it cuts only loops, and only so that the guard can pair a stretch."""

    def __init__(self, block: Block, repaired: Repair, target: Target) -> None:
        self._block, self._is_measured = block, target.is_measured
        self.placer = Placer(target.favouring_gpu(), repaired, {})
        self._cuts_loops = target.is_measured or target.store is not None
        self._call_seconds = target.machine.gpu.call + target.machine.crossing

    def seconds(self, op: Op) -> float:
        """On the GPU. All that is known of an exported function is that it fits one call."""
        if op.name == "call_exported":
            return LONGEST_CALL
        return self.placer.choice(op).gpu or 0.0

    def _kind(self, op: Op) -> Kind:
        seconds = self.seconds(op)
        if not op.blocks:
            return Kind.TOO_LONG if self._is_measured and seconds > 2 * LONGEST_CALL else Kind.SEGMENT
        is_long = self._longest(op) > LONGEST_CALL or _steps(op) > FOLLOWED_TRIPS
        if not self._cuts_loops or not (is_long or any(map(_has_unknown_time, op.walk()))):
            return Kind.SEGMENT
        has_long_trips = seconds > costs.trips(op) * LONGEST_CALL or self._holds_heavy_open_loop(op)
        return Kind.DRIVEN if op.name == "cond" or has_long_trips else Kind.STRETCHES

    def has_driven_loop(self) -> bool:
        return any(op.name in ("while", "scan") and self._kind(op) is Kind.DRIVEN for op in self._block.ops)

    def _holds_heavy_open_loop(self, op: Op) -> bool:
        """No stretch of the outer loop is then sure to be short, and a call for each of its trips costs little."""
        inner = (x for x in op.walk() if self._is_measured and x is not op and costs.is_open(x))
        sure_work = ([x for x in loop.blocks[1].ops if not any(map(costs.is_open, x.walk()))] for loop in inner)
        return any(sum(map(self.seconds, ops)) > self._call_seconds for ops in sure_work)

    def _longest(self, op: Op) -> float:
        """The estimate of a cond is that of its mean branch."""
        return self.seconds(op) * (len(op.blocks) if op.name == "cond" else 1)

    def divisible(self) -> Block | None:
        """The block with its long scans as while loops and its long products in pieces, if it has either."""
        pieces = {op: self.seconds(op) / LONGEST_CALL for op in self._block.ops if self._is_measured and _cut_of(op)}
        scans = {op for op in self._block.ops if op.name == "scan" and self._kind(op) is Kind.STRETCHES}
        if not scans and max(pieces.values(), default=0) <= 1:
            return None
        build = Pass()

        def body(*inputs: Value) -> list[Value]:
            values = build.values
            values.update(zip(self._block.inputs, inputs))
            for old in self._block.ops:
                op, count = build.copy(old, [values.get(x, x) for x in old.inputs]), pieces.get(old, 0)
                in_one_go = scan_as_loop if old in scans else Pass.visit
                results = _in_pieces(build, op, math.ceil(count * 1.1)) if count > 1 else in_one_go(build, op)
                values.update(zip(old.outputs, results))
            return [values.get(value, value) for value in self._block.outputs]

        return prune(build.block([value.fresh() for value in self._block.inputs], body))

    def parts(self) -> list[Part] | None:
        """None if the block can be one GPU call."""
        ops, limit = self._block.ops, LONGEST_CALL if self._is_measured else math.inf
        if sum(map(self.seconds, ops)) <= limit and all(self._kind(op) is Kind.SEGMENT for op in ops if op.blocks):
            return None
        parts: list[Part] = []
        total = 0.0
        for run in self._inseparable():
            seconds = sum(map(self.seconds, run))
            kind = self._kind(run[0]) if len(run) == 1 else Kind.TOO_LONG if seconds > 2 * limit else Kind.SEGMENT
            total += seconds
            if parts and kind is parts[-1].kind is Kind.SEGMENT and (total <= limit or seconds < limit / 100):
                parts[-1].ops.extend(run)
            else:
                parts.append(Part(kind, run))
                total = seconds
        return None if [part.kind for part in parts] == [Kind.SEGMENT] else parts

    def _inseparable(self) -> list[list[Op]]:
        """The runs of operations between which an array that the GPU cannot hold whole is alive."""
        runs: list[list[Op]] = []
        last, held_until = last_uses(self._block), -1
        for index, op in enumerate(self._block.ops):
            if index > held_until:
                runs.append([])
            runs[-1].append(op)
            held_until = max([held_until, *(last[value] for value in op.outputs if is_unfit(value))])
        return runs


def _has_unknown_time(op: Op) -> bool:
    return costs.is_open(op) or op.name == "call_exported"


def is_one_short_call(code: GpuCode) -> bool:
    cutter = Cutter(code.block, code.repair, dataclasses.replace(code.target, is_measured=True))
    return cutter.divisible() is None and cutter.parts() is None


def resumable(loop: Op) -> Block:
    """Takes a loop's carries, its outer values and a limit on its trips. Gives the carries and the trips made."""
    build, outer, count = Pass(), outer_values(loop), len(loop.inputs)

    def stretch(*inputs: Value) -> list[Value]:
        build.values.update(zip(outer, inputs[count:-1]))
        return limited(build, build.copy(loop, inputs[:count]), inputs[-1])

    with build.replacing(loop):
        inputs = [*(Value(*x.type) for x in loop.inputs), *(x.fresh() for x in outer), counter()]
        return prune(build.block(inputs, stretch))


def _steps(op: Op) -> int:
    """The user's own trips, also of a scan that has been unrolled into a while loop."""
    return costs.trips(op) * (op.params.get("unroll", 1) if op.name == "while" else 1)


def _cut_of(op: Op) -> Any:
    if op.name not in _NO_SHAPES_IN_PARAMETERS or any(map(is_unfit, (*op.inputs, *op.outputs))):
        return None
    return max((cut for cut in cuts(op) if cut.result is not None and cut.size > 1), key=lambda x: x.size, default=None)


def _in_pieces(build: Pass, op: Op, count: int) -> list[Value]:
    cut = _cut_of(op)
    step, pieces = math.ceil(cut.size / count), list[Sequence[Value]]()
    with build.replacing(op):
        for start in range(0, cut.size, step):
            end = min(start + step, cut.size)
            operands = [
                x if axis is None else build.call(lax.slice_in_dim, x, start_index=start, limit_index=end, axis=axis)[0]
                for x, axis in zip(op.inputs, cut.operands)
            ]
            types = [((*x.shape[: cut.result], end - start, *x.shape[cut.result + 1 :]), x.dtype) for x in op.outputs]
            piece = new_op(op.name, op.primitive, op.params, operands, types)
            piece.site = op.site
            pieces.append(build.add(piece))
        return [build.call(_joined, *results, axis=cut.result)[0] for results in zip(*pieces)]


def _joined(*pieces: Any, axis: int) -> Any:
    return lax.concatenate(pieces, axis)
