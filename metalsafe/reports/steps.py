"""The steps of a program as plain data, which keeps no program alive."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from metalsafe.ir.source_lines import Place
from metalsafe.reasons import FAULTS, Reason, Why
from metalsafe.reports.checks import Check
from metalsafe.reports.choices import CPU, GPU, SPLIT, Choice, Side
from metalsafe.reports.wording import reason_text


class Note(NamedTuple):
    operation: str
    place: Place
    reason: Reason
    asked: bool = False  # the user chose the CPU, so it is no fallback

    @property
    def text(self) -> str:
        return reason_text(self.reason)

    def to_dict(self) -> dict[str, Any]:
        found = {"operation": self.operation, **self.place._asdict(), "reason": self.text}
        return found | {"traceback": text} if (text := self.reason.fact("traceback")) else found


@dataclasses.dataclass
class Stage:
    """One step of a plan. Its figures are estimates for one run of that step."""

    kind: str  # segment, callback, conversion, branch or loop
    device: str  # GPU, CPU or host
    operations: int
    flops: float
    seconds: float
    place: Place | None
    notes: list[Note]
    rules: collections.Counter[tuple[str, Place]] = dataclasses.field(default_factory=collections.Counter)
    bytes_in: int = 0  # that cross between the devices before it
    bytes_out: int = 0  # that cross after it, as results
    trips: int = 1
    steps: Sequence["Stage"] = ()
    # Of a GPU segment, which the guard keeps up to date:
    check: Check | None = dataclasses.field(default=None, compare=False)
    choice: Choice | None = dataclasses.field(default=None, compare=False)
    replacement: Sequence["Stage"] | None = None

    def holding(self, steps: Sequence["Stage"]) -> "Stage":
        return dataclasses.replace(self, steps=steps) if steps else self

    def to_dict(self) -> dict[str, Any]:
        fields = ("kind", "device", "operations", "flops", "seconds", "bytes_in", "bytes_out", "trips")
        return {name: getattr(self, name) for name in fields} | {
            **(self.place._asdict() if self.place else {"filename": None, "lineno": None}),
            "reasons": [note.to_dict() for note in self.notes],
            "steps": [step.to_dict() for step in current(self.steps)],
        }


def current(stages: Sequence[Stage]) -> Iterator[Stage]:
    """With what has since taken a segment's place."""
    for stage in stages:
        yield from [stage] if stage.replacement is None else current(stage.replacement)


def walk(stages: Sequence[Stage], times: int = 1) -> Iterator[tuple[Stage, int]]:
    """Every stage, and how often it runs in one call."""
    for stage in current(stages):
        yield stage, times
        yield from walk(stage.steps, times * stage.trips)


def side_of(stages: Sequence[Stage]) -> Side:
    devices = {stage.device for stage, _ in walk(stages) if stage.kind == "segment"}
    return CPU if devices == {CPU} else SPLIT if CPU in devices else GPU


def checks_in(stages: Sequence[Stage]) -> Iterator[Check]:
    for stage in stages:
        yield from [stage.check] if stage.check else ()
        yield from checks_in([*stage.steps, *(stage.replacement or ())])


def fallbacks_in(stages: Sequence[Stage]) -> list[Note]:
    """What needs the CPU. A move that the user asked for, or that is made for speed, is no fallback.

    A loop or a branch that the host drives is one only if the GPU was at fault in it.
    """
    notes = (x for stage, _ in walk(stages) for x in stage.notes if stage.device == "CPU" or x.reason.why in FAULTS)
    return [note for note in notes if not note.asked and note.reason.why != Why.FASTER_ON_CPU]


def choices_in(stages: Sequence[Stage]) -> list[Choice]:
    """The parts of a program that were placed by their speed."""
    found = []
    for stage, _ in walk(stages):
        found += [stage.choice] if stage.choice else []
        for note in stage.notes:
            if note.reason.why in (Why.FASTER_ON_CPU, Why.FASTER_ON_GPU):
                times = dict(note.reason.details)
                found.append(Choice(note.operation, note.place, stage.device, {GPU: times["gpu"], CPU: times["cpu"]}))
    return found
