"""The ways to run one program: on the GPU, on the CPU, or split between them."""

import dataclasses
import functools
from collections.abc import Callable

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.fallbacks.planning import constants, unrolling
from metalsafe.fallbacks.planning.cutting import Cutter
from metalsafe.fallbacks.planning.grouping import Group, Where
from metalsafe.fallbacks.planning.invariants import lift_invariants
from metalsafe.fallbacks.planning.placement import Placer
from metalsafe.fallbacks.planning.planner import Planner
from metalsafe.fallbacks.planning.speculation import ScansThatCallBack
from metalsafe.fallbacks.running.steps import Step
from metalsafe.guard.history import Record
from metalsafe.ir.effects import block_calls
from metalsafe.ir.nodes import Block, Op, Value
from metalsafe.reasons import Why
from metalsafe.reports.choices import CPU, GPU, SPLIT, Side
from metalsafe.reports.steps import Stage
from metalsafe.rewrites.repair import Repair, repair


@dataclasses.dataclass(frozen=True)
class Estimate:
    fixed: float  # the time of calls, which is measured and so not in doubt
    work: float

    @property
    def seconds(self) -> float:
        return self.fixed + self.work


@dataclasses.dataclass(frozen=True)
class Program:
    """One that is ready to be lowered. It has `code` if JAX can run it as one GPU program, or else a `plan`."""

    block: Block
    planner: Planner
    stages: list[Stage]
    code: GpuCode | None = None
    record: Record | None = None  # of the code
    plan: Step | None = None

    @staticmethod
    def of(block: Block, planner: Planner, plan: Step) -> "Program":
        return Program(block, planner, plan.stages(), plan=plan)


class Candidates:
    """`planner` makes a planner for a target. Without `direct`, even one GPU program is given as a plan."""

    def __init__(self, block: Block, target: Target, planner: Callable[[Target], Planner], *, direct: bool) -> None:
        self.block, self.target, self.planner, self._direct = block, target, planner, direct
        self._calls_back = bool(block_calls(block))

    @functools.cached_property
    def cpu_seconds(self) -> float:
        return self.target.machine.cpu_program(self.block)

    @functools.cached_property
    def has_driven_loop(self) -> bool:
        """Whether the host would drive one of its loops on the GPU, to keep each call short."""
        return Cutter(*self._unrolled, self.target).has_driven_loop()

    def usual(self) -> Program:
        """The one program of any placement but `fastest`."""
        if self.target.settings.placement != "cpu":
            return self._planned(*self._repaired, self.target)
        planner = self.planner(self.target)
        plan = planner.on_cpu(self.block, {}, self.cpu_seconds, "METALSAFE_PLACEMENT=cpu")
        return Program.of(self.block, planner, plan)

    def program(self, side: Side) -> Program:
        if side == CPU:
            block = self._repaired[0]
            planner, reasons = self.planner(self.target), self._favouring_gpu.reasons(Group(Where.CPU, block.ops))
            needs_cpu = {op: reason for op, reason in reasons.items() if reason.why != Why.FASTER_ON_CPU}
            plan = planner.on_cpu(self.block, needs_cpu, self.cpu_seconds)
            return Program.of(self.block, planner, plan)
        return self._planned(*self._unrolled if side == GPU else self._repaired, self._placers[side].target)

    @functools.cached_property
    def _unrolled(self) -> tuple[Block, Repair]:
        if self.unrollable:
            faster = unrolling.unrolled(self._repaired[0], self.unrollable)
            if not (again := repair(faster, self.target.profile)).blocked:
                return faster, again
        return self._repaired

    @functools.cached_property
    def estimates(self) -> dict[Side, Estimate]:
        """Without the time to fetch the arguments."""
        found = {side: self._estimate(placer) for side, placer in self._placers.items()}
        if GPU in found:
            saved = sum(seconds for _, seconds in self.unrollable.values())
            found[GPU] = Estimate(
                found[GPU].fixed, max(found[GPU].work - saved, found[GPU].work / unrolling.MOST_STEPS)
            )
        return {CPU: self._on_cpu, **found}

    @functools.cached_property
    def needs(self) -> dict[Side, tuple[list[int], list[int]]]:
        """For each side, the positions of the arguments that it reads on the GPU, and of those on the CPU."""
        positions = {value: index for index, value in enumerate(self._repaired[0].inputs)}
        found: dict[Side, tuple[list[int], list[int]]] = {CPU: ([], list(positions.values()))}
        for side, placer in self._placers.items():
            reads: dict[bool, set[Value]] = {True: set(), False: set()}
            for group in placer.layout(self._repaired[0]).groups:
                reads[_uses_gpu(group)].update(value for op in group.ops for value in op.reads())
            on_gpu, on_cpu = ([index for x, index in positions.items() if x in reads[key]] for key in (True, False))
            found[side] = on_gpu, on_cpu
        return found

    @functools.cached_property
    def unrollable(self) -> dict[Op, tuple[int, float]]:
        block, repaired = self._repaired
        return {} if repaired.blocked else unrolling.worthwhile(block, self.target.machine.gpu)

    @functools.cached_property
    def _repaired(self) -> tuple[Block, Repair]:
        block, target = ScansThatCallBack().run(self.block) if self._calls_back else self.block, self.target
        repaired = repair(block, target.profile)
        if repaired.blocked and (folded := constants.fold_blocked_constants(block, repaired.blocked, target)):
            block, repaired = folded, repair(folded, target.profile)
        if costly := {*repaired.blocked, *(repaired.optional if target.weighs_costs else ())}:
            lift_invariants(block, costly)
        return block, repaired

    @functools.cached_property
    def _favouring_gpu(self) -> Placer:
        return Placer(self.target.favouring_gpu(), self._repaired[1], {})

    @functools.cached_property
    def _on_cpu(self) -> Estimate:
        work = sum(self._favouring_gpu.choice(op).cpu for op in self._repaired[0].ops)
        return Estimate(self.target.machine.cpu.call, work)

    @functools.cached_property
    def _placers(self) -> dict[Side, Placer]:
        """Of the sides that use the GPU. A split is offered where it beats both devices, or the GPU needs help."""
        block, repaired = self._repaired
        greedy, weighing = self._favouring_gpu, Placer(self.target, repaired, {})
        useful = [placer for placer in (weighing, greedy) if any(map(_uses_gpu, placer.layout(block).groups))]
        if greedy.blocked:
            return {SPLIT: min(useful, key=lambda placer: self._estimate(placer).seconds)} if useful else {}
        best = min(self._estimate(greedy).seconds, self._on_cpu.seconds)
        is_better = weighing in useful and self._estimate(weighing).seconds < 0.9 * best
        return {GPU: greedy} | ({SPLIT: weighing} if is_better else {})

    def _estimate(self, placer: Placer) -> Estimate:
        machine, groups = self.target.machine, placer.layout(self._repaired[0]).groups
        on_gpu = sum(map(_uses_gpu, groups))
        waits = on_gpu * machine.crossing if len(groups) > 1 else 0.0
        counted = sum(group.where == Where.GPU for group in groups) * machine.gpu.call  # in the groups' own times
        work = (
            sum(map(placer.group_seconds, groups)) - counted + placer.bytes_between(groups) / machine.transfer_bandwidth
        )
        return Estimate(max(on_gpu, 1) * machine.gpu.call + waits, work)

    def _planned(self, block: Block, repaired: Repair, target: Target) -> Program:
        planner, placer, whole = self.planner(target), Placer(target, repaired, {}), Group(Where.GPU, block.ops)
        has_choice = repaired.blocked or target.measures_speed or (repaired.optional and target.weighs_costs)
        may_be_direct = self._direct and not self._calls_back and _has_plain_boundary(block, planner)
        if not may_be_direct or (has_choice and [group.where for group in placer.layout(block).groups] != [Where.GPU]):
            return Program.of(block, planner, planner.placed(block, placer))
        code, seconds = GpuCode(block, target, planner.name, repaired), placer.group_seconds(whole)
        if plan := planner.in_short_calls(code, seconds, reasons := placer.chosen_for_gpu(whole)):
            return Program.of(block, planner, plan)
        stage, record = planner.gpu_stage(code, seconds, reasons)
        if plan := planner.off_the_gpu(code, stage, record):
            return Program.of(block, planner, plan)
        return Program(block, planner, [stage], code=code, record=record)


def _uses_gpu(group: Group) -> bool:
    """The host drives a loop or a branch only for the sake of the GPU's work in it."""
    return group.where == Where.GPU or (group.where == Where.HOST and bool(group.ops[0].blocks))


def _has_plain_boundary(block: Block, planner: Planner) -> bool:
    """Whether the GPU takes and gives the program's arrays as they are. Parts would not match JAX's arguments."""
    profile, values = planner.target.profile, (*block.inputs, *block.outputs)
    plain = all(profile.holds(value.dtype) and planner.mover.is_plain(value.dtype) for value in values)
    return plain and all(value.size for value in block.outputs)  # plugins drop or refuse an empty result
