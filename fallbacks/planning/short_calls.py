"""Plans a GPU segment that is long as the parts into which cutting.py divides it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from metalsafe.backend import costs
from metalsafe.backend.lowering import GpuCode
from metalsafe.fallbacks.planning.cutting import Cutter, Kind, Part, resumable
from metalsafe.fallbacks.planning.placement import Placer
from metalsafe.fallbacks.planning.speculation import outer_values
from metalsafe.fallbacks.running.steps import GpuSegment, Plan, Step
from metalsafe.fallbacks.running.stretches import Stretch, Stretches
from metalsafe.guard.history import Avoid
from metalsafe.ir.nodes import Block, Op, Value, closed
from metalsafe.reasons import Reason, Why
from metalsafe.rewrites.repair import Repair, repair

if TYPE_CHECKING:
    from metalsafe.fallbacks.planning.planner import Planner


def plan(planner: "Planner", code: GpuCode, reasons: Avoid) -> Step | None:
    """None if the block can be one GPU call."""
    block, target = code.block, code.target

    def cutter(block: Block, repaired: Repair) -> tuple[Cutter, Placer]:
        placer = Placer(target.favouring_gpu(), repaired, {})
        return Cutter(block, lambda op: _gpu_seconds(placer, [op]), target), placer

    whole, placer = cutter(block, code.repair)
    if finer := whole.divisible():
        block, (whole, placer) = finer, cutter(finer, repair(finer, target.profile))
    if (parts := whole.parts()) is None:
        return None
    needed, steps = set(block.outputs), list[tuple[Step, Sequence[Value], Sequence[Value]]]()
    for part in reversed(parts):
        own = closed(part.ops, [value for op in part.ops for value in op.outputs if value in needed])
        if part.kind in (Kind.STRETCHES, Kind.DRIVEN):
            (op,) = part.ops
            own = Block([*op.inputs, *outer_values(op)], [op], op.outputs)
        needed.update(own.inputs)
        notes = {op: reasons[op] for op in part.ops if op in reasons}
        steps.append((_step(planner, placer, part, own, notes), own.inputs, own.outputs))
    return Plan(block.inputs, steps[::-1], block.outputs, planner.mover)


def _step(planner: "Planner", placer: Placer, part: Part, block: Block, notes: Avoid) -> Step:
    machine, first = planner.target.machine, part.ops[0]
    gpu, cpu = machine.gpu.call + _gpu_seconds(placer, part.ops), machine.cpu.call + machine.all_on_cpu(block)
    if part.kind is Kind.STRETCHES:
        return Stretches(planner.on_gpu(resumable(first), gpu, notes, Stretch), len(first.inputs), planner.mover)
    if part.kind is Kind.DRIVEN:
        return planner.on_host(first, placer, Reason(Why.LONG_TRIPS))
    if part.kind is Kind.TOO_LONG:
        return planner.on_cpu(block, {max(part.ops, key=costs.flops): Reason(Why.TOO_LONG)}, cpu)
    if planner.target.times_both and cpu < machine.gpu.call:
        return planner.on_cpu(block, {}, cpu)
    return planner.on_gpu(block, gpu, notes, GpuSegment)


def _gpu_seconds(placer: Placer, ops: Sequence[Op]) -> float:
    return sum(placer.choice(op).gpu or 0.0 for op in ops)
