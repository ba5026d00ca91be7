"""Takes a jaxpr through the engine, up to the ways in which it could run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from metalsafe.backend.target import Target
from metalsafe.fallbacks.planning import constants
from metalsafe.fallbacks.planning.candidates import Candidates, Program
from metalsafe.fallbacks.planning.planner import Planner
from metalsafe.fallbacks.running.steps import Step
from metalsafe.ir.effects import has_effects
from metalsafe.ir.nodes import Block
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.reports import notices, stats
from metalsafe.reports.choices import Choice
from metalsafe.reports.report import Report
from metalsafe.reports.steps import Note, Stage, fallbacks_in
from metalsafe.rewrites.registry import own_operations


@dataclasses.dataclass(frozen=True)
class Prepared:
    name: str
    candidates: Candidates  # their block takes the jaxpr's arguments, and then `bound`
    bound: list[Any]

    def report(self, program: Program, choices: Sequence[Choice] = ()) -> Report:
        target, cpu_seconds = self.candidates.target, self.candidates.cpu_seconds
        return Report(self.name, target.profile.plugin.distribution, program.stages, cpu_seconds, choices)


def read(jaxpr: Any, platform: str, *, pinned: bool = False, prefers_cpu: bool = True) -> tuple[Block, set[Any]]:
    """The program, and the devices that it names. Where it differs by platform it is the CPU's, as promised."""
    reader = Reader(("cpu", platform) if prefers_cpu else (platform,), keep_whole=own_operations())
    block = reader.read(jaxpr, pinned=pinned)
    return (Pass().run(block) if any(op.blocks for op in block.ops) else block), reader.devices


def prepare(block: Block, target: Target, name: str, *, direct: bool = True, hoists: bool = True) -> Prepared:
    """Without `direct`, it gives a plan even for one GPU program. Without `hoists`, constants stay in it."""

    def announce_later(plan: Step) -> None:
        notices.announce(fallbacks_in(stages := plan.stages()), target.settings.fallback)
        stats.record_stages(stages)

    block, bound = constants.hoist_constants(block) if hoists else (block, [])
    planner = functools.partial(
        Planner, name=name, announce=announce_later, has_effects=any(map(has_effects, block.ops))
    )
    return Prepared(name, Candidates(block, target, planner, direct=direct and not bound), bound)


def unplanned_report(jaxpr: Any, name: str, notes: list[Note], flops: float, target: Target) -> Report:
    """Of a program that goes to the CPU whole, without being planned."""
    stage = Stage("segment", "CPU", len(jaxpr.eqns), flops, 0, None, notes)
    return Report(name, target.profile.plugin.distribution, [stage])


def announce(report: Report, target: Target) -> None:
    """Warns of a program's fallbacks, or refuses them, and counts it."""
    notices.announce(fallbacks_in(report.steps), target.settings.fallback)
    stats.record(report)
