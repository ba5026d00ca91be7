"""Plans a GPU segment that is long as the parts into which cutting.py divides it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from metalsafe.backend import costs
from metalsafe.backend.lowering import GpuCode
from metalsafe.fallbacks.planning.cutting import Cutter, Kind, Part, resumable
from metalsafe.fallbacks.planning.speculation import outer_values
from metalsafe.fallbacks.running.steps import GpuSegment, Plan, Step
from metalsafe.fallbacks.running.stretches import Stretch, Stretches
from metalsafe.guard.history import Avoid
from metalsafe.ir.nodes import Block, Value, closed
from metalsafe.reasons import Reason, Why
from metalsafe.rewrites.repair import repair

if TYPE_CHECKING:
    from metalsafe.fallbacks.planning.planner import Planner


def plan(planner: "Planner", code: GpuCode, reasons: Avoid) -> Step | None:
    """None if the block can be one GPU call."""
    block, target = code.block, code.target
    cutter = Cutter(block, code.repair, target)
    if finer := cutter.divisible():
        block, cutter = finer, Cutter(finer, repair(finer, target.profile), target)
    if (parts := cutter.parts()) is None:
        return None
    needed, steps = set(block.outputs), list[tuple[Step, Sequence[Value], Sequence[Value]]]()
    for part in reversed(parts):
        own = closed(part.ops, [value for op in part.ops for value in op.outputs if value in needed])
        if part.kind in (Kind.STRETCHES, Kind.DRIVEN):
            (op,) = part.ops
            own = Block([*op.inputs, *outer_values(op)], [op], op.outputs)
        needed.update(own.inputs)
        notes = {op: reasons[op] for op in part.ops if op in reasons}
        steps.append((_step(planner, cutter, part, own, notes), own.inputs, own.outputs))
    return Plan(block.inputs, steps[::-1], block.outputs, planner.mover)


def _step(planner: "Planner", cutter: Cutter, part: Part, block: Block, notes: Avoid) -> Step:
    machine, first = planner.target.machine, part.ops[0]
    gpu, cpu = machine.gpu.call + sum(map(cutter.seconds, part.ops)), machine.cpu_program(block)
    if part.kind is Kind.STRETCHES:
        return Stretches(planner.on_gpu(resumable(first), gpu, notes, Stretch), len(first.inputs), planner.mover)
    if part.kind is Kind.DRIVEN:
        return planner.on_host(first, cutter.placer, Reason(Why.LONG_TRIPS))
    if part.kind is Kind.TOO_LONG:
        return planner.on_cpu(block, {max(part.ops, key=costs.flops): Reason(Why.TOO_LONG)}, cpu)
    if planner.target.times_both and cpu < machine.gpu.call:
        return planner.on_cpu(block, {}, cpu)
    return planner.on_gpu(block, gpu, notes, GpuSegment)
