"""Takes a jaxpr through the engine, up to the ways in which it could run."""

import dataclasses
import functools
from typing import Any

from metalsafe.backend import costs, memory
from metalsafe.backend.target import Target
from metalsafe.errors import warn
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.planning.candidates import Candidates, Program
from metalsafe.fallbacks.planning.choice import Chooser, Places, elsewhere
from metalsafe.fallbacks.planning.planner import Planner
from metalsafe.fallbacks.running.steps import Step
from metalsafe.ir.effects import has_effects
from metalsafe.ir.nodes import Block
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.ir.rounding import rounds
from metalsafe.ir.source_lines import current_place, place_of
from metalsafe.reports import notices, stats
from metalsafe.reports.choices import CPU, Choice, Side
from metalsafe.reports.report import Report
from metalsafe.reports.steps import Note, Stage, fallbacks_in, side_of
from metalsafe.rewrites.registry import own_operations


@dataclasses.dataclass(frozen=True)
class Prepared:
    name: str
    candidates: Candidates  # their block takes the jaxpr's arguments, and then `bound`
    bound: list[Any]
    chooser: Chooser | None  # where programs are placed by speed
    reports: list[Report]  # those made so far, which change when the guard moves a segment

    def program(self, side: Side | None, places: Places) -> tuple[Program, Report]:
        ways, choices = self.candidates, []
        program = ways.program(side) if side else ways.usual()
        if self.chooser and len(ways.estimates) > 1:
            # A program of one segment has one choice, to which the paired call adds its times.
            own = program.stages[0].choice if len(program.stages) == 1 else None
            place = place_of(max(ways.block.ops, key=costs.flops)) if ways.block.ops else current_place()
            choices = [choice := own or Choice(self.name, place, side_of(program.stages), {})]
            choice.seconds = self.chooser.seconds(places) | choice.seconds
        plugin = ways.target.profile.plugin.distribution
        need = 0 if side_of(program.stages) == CPU else memory.needed_bytes(ways.block)
        report = Report(self.name, plugin, program.stages, ways.cpu_seconds, choices, need, memory.gpu_bytes())
        self.reports.append(report)
        return program, report

    def bytes_fetched(self, side: Side, places: Places) -> int:
        """Of the arguments that are copied to the other device."""
        ways = self.candidates
        side = side if side in ways.needs else list(ways.needs)[-1]
        return sum(ways.block.inputs[index].nbytes for index in elsewhere(ways, side, places))


def read(jaxpr: Any, platform: str, *, pinned: bool = False, prefers_cpu: bool = True) -> tuple[Block, set[Any]]:
    """The program, and the devices that it names. Where it differs by platform it is the CPU's, as promised."""
    reader = Reader(("cpu", platform) if prefers_cpu else (platform,), keep_whole=own_operations())
    block = reader.read(jaxpr, pinned=pinned)
    return (Pass().run(block) if any(op.blocks for op in block.ops) else block), reader.devices


def prepare(block: Block, target: Target, name: str, *, direct: bool = True, hoists: bool = True) -> Prepared:
    """Without `direct`, it gives a plan even for one GPU program. Without `hoists`, constants stay in it."""
    reports: list[Report] = []

    def announce_later(plan: Step, replaced: Stage | None) -> None:
        notices.announce(fallbacks_in(stages := plan.stages()), target.settings.fallback)
        if replaced:
            stats.replace(replaced, stages, reports)
        else:
            stats.record_stages(stages)

    block, bound = constants.hoist_constants(block) if hoists else (block, [])
    if is_exact := target.times_both and not any(map(rounds, block.walk())):
        target = dataclasses.replace(target, times_both=False)
    planner = functools.partial(
        Planner, name=name, announce=announce_later, has_effects=any(map(has_effects, block.ops))
    )
    ways = Candidates(block, target, planner, direct=direct and not bound)
    return Prepared(name, ways, bound, Chooser(ways, is_exact=is_exact) if target.measures_speed else None, reports)


def unplanned_report(jaxpr: Any, name: str, notes: list[Note], flops: float, target: Target) -> Report:
    """Of a program that goes to the CPU whole, without being planned."""
    stage = Stage("segment", "CPU", len(jaxpr.eqns), flops, 0, None, notes)
    return Report(name, target.profile.plugin.distribution, [stage])


def announce(report: Report, target: Target) -> None:
    """Warns of a program's fallbacks, or refuses them, and counts it."""
    notices.announce(fallbacks_in(report.steps), target.settings.fallback)
    if target.gpu and (problem := report.memory_problem):
        warn(problem)
    stats.record(report)
