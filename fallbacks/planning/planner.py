"""Turns the placement of a block into a plan of steps."""

from collections.abc import Callable, Mapping, Sequence

import jax

from metalsafe.backend import costs
from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Mover
from metalsafe.fallbacks.planning import speculation
from metalsafe.fallbacks.planning.grouping import Group, Where
from metalsafe.fallbacks.planning.memory_cuts import within_memory
from metalsafe.fallbacks.planning.placement import Placer
from metalsafe.fallbacks.planning.stages import notes_on, rules_of, stage_of
from metalsafe.fallbacks.running.loops import DrivenCond, DrivenScan, DrivenWhile
from metalsafe.fallbacks.running.steps import Callback, Conversion, CpuSegment, GpuSegment, Plan, Speculation, Step
from metalsafe.fallbacks.running.stretches import LONGEST_CALL
from metalsafe.guard import watch
from metalsafe.guard.history import Avoid, Record
from metalsafe.guard.lifecycle import show
from metalsafe.guard.watch import engine_failure
from metalsafe.ir.effects import Calls, block_calls, calls
from metalsafe.ir.nodes import CALLBACKS, Block, Op, Value, closed, with_sources
from metalsafe.ir.source_lines import current_place
from metalsafe.reasons import Reason, Why
from metalsafe.reports.checks import Check
from metalsafe.reports.choices import CPU, GPU, Choice
from metalsafe.reports.steps import Note, Stage
from metalsafe.rewrites.repair import Repair

Announce = Callable[[Step, Stage | None], None]


class Planner:
    """`announce` is told of each plan that is made later than the first, and of the stage whose place it takes."""

    def __init__(self, target: Target, name: str, announce: Announce, *, has_effects: bool) -> None:
        self.target, self.mover = target, Mover(target)
        self.name, self._announce, self._has_effects = name, announce, has_effects

    def plan(self, block: Block, repaired: Repair, avoid: Avoid) -> Step:
        placer, on_cpu = Placer(self.target, repaired, avoid), self.target.machine.cpu_program(block)
        if self.target.times_both and placer.layout(block).seconds > on_cpu:  # what is left does not pay for the GPU
            return self.on_cpu(block, placer.reasons(Group(Where.CPU, block.ops)), on_cpu)
        return self.placed(block, placer)

    def replacing(self, code: GpuCode, stage: Stage, avoid: Avoid) -> Step:
        """For a GPU segment that has been found at fault, or with nothing to avoid, slower."""
        if avoid:
            return self._later(code.block, lambda: self.plan(code.block, code.repair, avoid), stage)
        self._announce(step := self.slower(code, stage), stage)
        return step

    def slower(self, code: GpuCode, stage: Stage) -> Step:
        step = self.on_cpu(code.block, {}, self.target.machine.cpu_program(code.block))
        assert step.stage is not None
        step.stage.choice = stage.choice
        if stage.choice:
            stage.choice.device = CPU
        return step

    def _later(self, block: Block, make: Callable[[], Step], replaced: Stage | None = None) -> Step:
        """Makes and compiles a plan while the program runs. If the engine fails at that, the block goes to the CPU."""
        try:
            self._announce(plan := make(), replaced)
            plan.compile()
            return plan
        except Exception as error:
            if isinstance(error, jax.errors.JaxRuntimeError) or not (reason := engine_failure(error, self.target)):
                raise
        plan = self.on_cpu(block, {max(block.ops, key=costs.flops): reason} if block.ops else {}, 0.0)
        plan.compile()
        self._announce(plan, replaced)
        return plan

    def placed(self, block: Block, placer: Placer, outer: Sequence[Value] = (), **options: bool) -> Plan:
        """A plan that takes the block's inputs and then `outer`."""
        layout = placer.layout(block, **options)
        groups = within_memory(block, layout.groups)
        moved = placer.bytes_in(block, groups)
        order = {op: index for index, op in enumerate(block.ops)}
        remade, needed = set(layout.remade), set(block.outputs)
        steps: list[tuple[Step, Sequence[Value], Sequence[Value]]] = []
        for group in reversed(groups):
            if group.where == Where.HOST:
                (op,) = group.ops
                reads, writes = [*op.inputs, *speculation.outer_values(op)], op.outputs
                step = self.on_host(op, placer)
            else:
                ops = sorted(with_sources(group.ops, remade), key=order.__getitem__)
                segment = closed(ops, [x for op in group.ops for x in op.outputs if x in needed])
                reads, writes = segment.inputs, segment.outputs
                step = self._segment(segment, group, placer)
            for stage in [step.stage] if step.stage else step.stages()[:1]:
                stage.bytes_in += moved[group]
                stage.bytes_out += moved[None] if not steps else 0
            needed.update(reads)
            steps.append((step, reads, writes))
        return Plan([*block.inputs, *outer], steps[::-1], block.outputs, self.mover)

    def _segment(self, block: Block, group: Group, placer: Placer) -> Step:
        seconds = placer.group_seconds(group)
        if group.where == Where.CPU:
            return self.on_cpu(block, placer.reasons(group), seconds)
        if not block_calls(block):
            return self.on_gpu(block, seconds, placer.chosen_for_gpu(group))

        def careful() -> Step:
            return self._later(block, lambda: self.placed(block, placer, careful=True))

        reasons = {op: Reason(Why.FLAGGED_CALLBACK) for op in block.walk() if op.name in CALLBACKS}
        quiet = self.on_gpu(speculation.quiet(block), seconds, placer.chosen_for_gpu(group) | reasons)
        return Speculation(quiet, careful, self.mover, eager=self._has_effects)

    def on_cpu(self, block: Block, reasons: Mapping[Op, Reason], seconds: float, wish: str = "") -> Step:
        """`wish` is the setting by which the user asked for this."""
        step = CpuSegment(block, self.mover, self.name, self.target.compiler_options)
        notes = (
            [Note("everything", current_place(), Reason.of(Why.SETTING, setting=wish), asked=True)]
            if wish
            else notes_on(reasons)
        )
        step.stage = stage_of("segment", "CPU", block.ops, seconds, notes)
        return step

    def on_gpu(self, block: Block, seconds: float, reasons: Avoid, form: type[GpuSegment] | None = None) -> Step:
        """With a `form`, the block is one part of a cut, and is not cut again."""
        code = GpuCode(block, self.target, self.name)
        # A segment knows less of its operands than the whole program did, so it may need the CPU after all.
        if code.repair.blocked:
            return self.placed(block, Placer(self.target, code.repair, code.repair.blocked))
        if form is None and (step := self.in_short_calls(code, seconds, reasons)):
            return step
        stage, record = self.gpu_stage(code, seconds, reasons)
        step = self.off_the_gpu(code, stage, record)
        return step or (form or GpuSegment)(code, record, stage, self.mover, self.replacing)

    def gpu_stage(self, code: GpuCode, seconds: float, reasons: Avoid) -> tuple[Stage, Record]:
        stage, record = stage_of("segment", "GPU", code.block.ops, seconds, notes_on(reasons)), watch.record_of(code)
        stage.rules, stage.check = rules_of(code.repair.firings), Check(self.name, stage.place)
        if self.target.times_both:
            stage.choice = Choice(self.name, stage.place or current_place(), GPU, {})
        show(stage, code, record)
        return stage, record

    def off_the_gpu(self, code: GpuCode, stage: Stage, record: Record) -> Step | None:
        """What takes the place of a segment that an earlier call found at fault, or slower."""
        if avoid := record.avoid(code.block):
            return self.plan(code.block, code.repair, avoid)
        return self.slower(code, stage) if self.target.times_both and record.device == CPU else None

    def in_short_calls(self, code: GpuCode, seconds: float, reasons: Avoid) -> Step | None:
        """None if the block can be one GPU call."""
        block, target = code.block, self.target
        may_be_long = any(op.blocks or op.name == "call_exported" for op in block.ops)
        if not (may_be_long or (target.is_measured and seconds > LONGEST_CALL)):
            return None
        if target.store and target.store.holds("programs") and watch.record_of(code).avoid(block):
            return None  # version 0.1 stored its verdicts against uncut programs
        from metalsafe.fallbacks.planning import short_calls

        return short_calls.plan(self, code, reasons)

    def on_host(self, op: Op, placer: Placer, why: Reason | None = None) -> Step:
        step: Step
        if op.blocks:
            step, reason = self._driven(op, placer)
            why = placer.fault_in(op) or why
        elif op.name in CALLBACKS:
            step, reason = Callback(op, self.mover), Reason(Why.CALLBACK)
        else:
            step, reason = Conversion(op.output.dtype, self.mover), Reason(Why.HOST_CONVERSION)
        kind = "callback" if op.name in CALLBACKS else {"cond": "branch", "scan": "loop", "while": "loop"}.get(op.name)
        step.stage = stage_of(kind or "conversion", "host", [], placer.choice(op).host, notes_on({op: why or reason}))
        # The segment that runs ahead of the host already counts every trip.
        step.stage.trips = costs.trips(op) if op.blocks and not _runs_ahead(op, placer) else 1
        return step

    def _driven(self, op: Op, placer: Placer) -> tuple[Step, Reason]:
        outer = speculation.outer_values(op)
        reason = Reason(Why.CALLS_BACK) if calls(op) else Reason(Why.HOLDS_CPU_WORK)
        if op.name == "cond":
            return DrivenCond([self.placed(block, placer, outer) for block in op.blocks], self.mover), reason
        if op.name == "scan":
            return DrivenScan(op, self.placed(op.blocks[0], placer, outer), self.mover), reason
        ahead = condition = None
        if _runs_ahead(op, placer):
            ahead = self.on_gpu(speculation.until_callback(op), placer.choice(op).host, {})
            reason = Reason(Why.RUNS_AHEAD)
        if not ahead or block_calls(op.blocks[0]):  # otherwise only the body can have stopped it
            condition = self.placed(op.blocks[0], placer, outer, is_condition=True)
        body = self.placed(op.blocks[1], placer, outer, careful=bool(ahead))
        return DrivenWhile(op, condition, body, ahead, self.mover), reason


def _runs_ahead(op: Op, placer: Placer) -> bool:
    choice = placer.choice(op)
    return op.name == "while" and calls(op) == Calls.SOMETIMES and choice.gpu is not None and choice.gpu <= choice.host
