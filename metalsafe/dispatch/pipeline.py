"""Takes a jaxpr through the whole engine: read, repair, place and plan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.planning.grouping import Group, Where
from metalsafe.fallbacks.planning.invariants import lift_invariants
from metalsafe.fallbacks.planning.placement import Placer
from metalsafe.fallbacks.planning.planner import Planner, gpu_stage
from metalsafe.fallbacks.planning.speculation import ScansThatCallBack
from metalsafe.fallbacks.running.steps import Step
from metalsafe.guard import watch
from metalsafe.ir.effects import block_calls, has_effects
from metalsafe.ir.nodes import Block, Op
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.reports.report import Report
from metalsafe.rewrites.registry import own_operations
from metalsafe.rewrites.repair import Repair, repair


@dataclasses.dataclass(frozen=True)
class Program:
    """A program that is ready to be lowered. It has `code` if JAX can run it as one GPU program, or else a `plan`."""

    block: Block  # takes the jaxpr's arguments, and then `bound`
    bound: list[Any]
    planner: Planner
    report: Report
    code: GpuCode | None = None
    plan: Step | None = None


def read(jaxpr: Any, platform: str, *, pinned: bool = False, prefers_cpu: bool = True) -> tuple[Block, set[Any]]:
    """The program, and the devices that it names. Where it differs by platform it is the CPU's, as promised."""
    reader = Reader(("cpu", platform) if prefers_cpu else (platform,), keep_whole=own_operations())
    block = reader.read(jaxpr, pinned=pinned)
    return (Pass().run(block) if any(op.blocks for op in block.ops) else block), reader.devices


def prepare(
    block: Block, target: Target, name: str, announce: Callable[[Step], None], *, direct: bool = True
) -> Program:
    """Without `direct`, it gives a plan even for one GPU program."""
    block, bound = constants.hoist_constants(block)
    planner = Planner(target, name, announce, has_effects=any(map(has_effects, block.ops)))
    report = functools.partial(Report, name, target.profile.plugin.distribution)
    cpu_seconds = target.machine.cpu_call + target.machine.all_on_cpu(block)
    if target.settings.placement == "cpu":
        plan = planner.on_cpu(block, {}, cpu_seconds, "METALSAFE_PLACEMENT=cpu")
        return Program(block, bound, planner, report(plan.stages()), plan=plan)
    if calls_back := block_calls(block):
        block = ScansThatCallBack().run(block)
    block, repaired = _repaired(block, target)
    placer = Placer(target, repaired, {})
    whole = Group(Where.GPU, block.ops)
    has_choice = repaired.blocked or calls_back or (repaired.optional and target.weighs_costs)
    one_program = not has_choice or [group.where for group in placer.layout(block).groups] == [Where.GPU]
    if direct and one_program and not calls_back and not bound and _has_plain_boundary(block, planner):
        code = GpuCode(block, target, name, repaired)
        if not (faults := watch.known_faults(code)):
            stage = gpu_stage(code, placer.group_seconds(whole), placer.chosen_for_gpu(whole))
            return Program(block, bound, planner, report([stage], cpu_seconds), code=code)
        placer = Placer(target, repaired, faults)
    plan = planner.placed(block, placer)
    return Program(block, bound, planner, report(plan.stages(), cpu_seconds), plan=plan)


def _repaired(block: Block, target: Target) -> tuple[Block, Repair]:
    repaired = repair(block, target.profile)
    if repaired.blocked and (folded := constants.fold_blocked_constants(block, repaired.blocked, target)):
        block, repaired = folded, repair(folded, target.profile)
    costly: set[Op] = {*repaired.blocked, *(repaired.optional if target.weighs_costs else ())}
    if costly:
        lift_invariants(block, costly)
    return block, repaired


def _has_plain_boundary(block: Block, planner: Planner) -> bool:
    """Whether the GPU takes and gives the program's arrays as they are. Parts would not match JAX's arguments."""
    profile, values = planner.target.profile, (*block.inputs, *block.outputs)
    plain = all(profile.holds(value.dtype) and planner.mover.is_plain(value.dtype) for value in values)
    return plain and all(value.size for value in block.outputs)  # plugins drop or refuse an empty result
