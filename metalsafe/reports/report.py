"""What metalsafe does with one program: the rules that fire, and where each part runs."""

import collections
import dataclasses
import html
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from metalsafe.formatting import bytes_text, counted, flops_text, seconds_text, table_text
from metalsafe.ir.source_lines import Place
from metalsafe.reasons import Reason, Why
from metalsafe.reports.choices import CPU, GPU, Choice, choice_table
from metalsafe.reports.wording import reason_text

FORMAT_VERSION = 1
_NOTES_SHOWN, _PLACES_SHOWN, _ROWS_SHOWN = 3, 2, 60


class Note(NamedTuple):
    operation: str
    place: Place
    reason: Reason
    asked: bool = False  # the user chose the CPU, so it is no fallback

    @property
    def text(self) -> str:
        return reason_text(self.reason)

    def to_dict(self) -> dict[str, Any]:
        return {"operation": self.operation, **self.place._asdict(), "reason": self.text}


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

    def holding(self, steps: Sequence["Stage"]) -> "Stage":
        return dataclasses.replace(self, steps=steps) if steps else self

    def to_dict(self) -> dict[str, Any]:
        fields = ("kind", "device", "operations", "flops", "seconds", "bytes_in", "bytes_out", "trips")
        return {name: getattr(self, name) for name in fields} | {
            **(self.place._asdict() if self.place else {"filename": None, "lineno": None}),
            "reasons": [note.to_dict() for note in self.notes],
            "steps": [step.to_dict() for step in self.steps],
        }


def walk(stages: Sequence[Stage], times: int = 1) -> Iterator[tuple[Stage, int]]:
    """Every stage, and how often it runs in one call."""
    for stage in stages:
        yield stage, times
        yield from walk(stage.steps, times * stage.trips)


def fallbacks_in(stages: Sequence[Stage]) -> list[Note]:
    """What needs the CPU. A move that the user asked for, or that is made for speed, is no fallback."""
    notes = (note for stage, _ in walk(stages) if stage.device == "CPU" for note in stage.notes)
    return [note for note in notes if not note.asked and note.reason.why != Why.FASTER_ON_CPU]


def choices_in(stages: Sequence[Stage]) -> list[Choice]:
    """The parts of a program that were placed by their estimated speed."""
    found = []
    for stage, _ in walk(stages):
        for note in stage.notes:
            if note.reason.why in (Why.FASTER_ON_CPU, Why.FASTER_ON_GPU):
                times = dict(note.reason.details)
                found.append(Choice(note.operation, note.place, stage.device, {GPU: times["gpu"], CPU: times["cpu"]}))
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `metalsafe.explain` gives. Print it, show it in a notebook, or call `to_dict()`."""

    name: str
    plugin: str
    steps: Sequence[Stage]
    cpu_seconds: float | None = None  # the estimate for plain CPU JAX
    whole_choices: Sequence[Choice] = ()  # the one that placed the whole program, if it was placed by speed

    @property
    def rules(self) -> collections.Counter[tuple[str, Place]]:
        return sum((stage.rules for stage, _ in walk(self.steps)), collections.Counter())

    @property
    def choices(self) -> list[Choice]:
        return [*self.whole_choices, *choices_in(self.steps)]

    def flops_on(self, device: str) -> float:
        return sum(stage.flops * times for stage, times in walk(self.steps) if stage.device == device)

    @property
    def gpu_share(self) -> float:
        gpu, cpu = self.flops_on("GPU"), self.flops_on("CPU")
        return gpu / (gpu + cpu) if gpu + cpu else float(all(stage.device != "CPU" for stage, _ in walk(self.steps)))

    @property
    def segments(self) -> list[Stage]:
        return [stage for stage, _ in walk(self.steps) if stage.kind == "segment"]

    @property
    def crossings(self) -> int:
        return sum((bool(stage.bytes_in) + bool(stage.bytes_out)) * times for stage, times in walk(self.steps))

    @property
    def bytes_crossing(self) -> int:
        return sum((stage.bytes_in + stage.bytes_out) * times for stage, times in walk(self.steps))

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.steps)

    @property
    def advice(self) -> str | None:
        on_gpu = any(stage.device == "GPU" for stage in self.segments)
        if not on_gpu and any(note.reason.fact("dtype") == "float64" for note in fallbacks_in(self.steps)):
            return "It all runs on the CPU, for its float64. Use float32, or METALSAFE_FLOAT64=float32, to use the GPU."
        if not on_gpu or self.whole_choices or self.cpu_seconds is None or self.seconds < 2 * self.cpu_seconds:
            return None
        return (
            f"Plain CPU would probably be faster (estimated {seconds_text(self.cpu_seconds)} against "
            f"{seconds_text(self.seconds)}): there is too little work per call or loop trip to pay for starting the "
            "GPU. Use larger batches, or METALSAFE_PLACEMENT=fastest."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "name": self.name,
            "plugin": self.plugin,
            "rules": rule_rows(self.rules),
            "steps": [stage.to_dict() for stage in self.steps],
            "fallbacks": [note.to_dict() for note in fallbacks_in(self.steps)],
            "choices": [choice.to_dict() for choice in self.choices],
            "segments": len(self.segments),
            "crossings": self.crossings,
            "bytes_crossing": self.bytes_crossing,
            "gpu_share": self.gpu_share,
            "advice": self.advice,
        }

    @property
    def headline(self) -> str:
        crossing = f"{bytes_text(self.bytes_crossing)} cross" if self.crossings else "nothing crosses"
        segments = counted(len(self.segments), "segment")
        return (
            f"{self.name} on {self.plugin}: {share_text(self.gpu_share)} of the work on the GPU, {segments}, {crossing}"
        )

    def _tables(self) -> list[list[list[str]]]:
        rows = list(_rows(self.steps, 0, any(choice.device == CPU for choice in self.whole_choices)))
        if len(rows) > _ROWS_SHOWN:
            rows[_ROWS_SHOWN:] = [["...", "", "", "", "", f"{len(rows) - _ROWS_SHOWN} more rows in to_dict()"]]
        plan = [["Device", "Step", "Work", "Crosses", "Line", "Why"], *rows]
        chosen = [choice_table(self.whole_choices)] if self.whole_choices else []
        return [plan, *chosen, *([rule_table(self.rules)] if self.rules else [])]

    def _text(self, tables: list[list[list[str]]]) -> str:
        advice = [textwrap.fill(f"Advice: {self.advice}", 100)] if self.advice else []
        return "\n\n".join([self.headline, *map(table_text, tables), *advice])

    def plan_text(self) -> str:
        return self._text(self._tables()[:1])

    def __repr__(self) -> str:
        return self._text(self._tables())

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            style = "text-align: left; white-space: pre-wrap"
            return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"

        parts = [f"<p><b>{html.escape(self.headline)}</b></p>"]
        for head, *rows in self._tables():
            parts.append(f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>")
        return "".join([*parts, *([f"<p><b>Advice:</b> {html.escape(self.advice)}</p>"] if self.advice else [])])


def share_text(share: float) -> str:
    """Never rounds to all or none."""
    return ">99%" if 0.99 < share < 1 else "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _rows(stages: Sequence[Stage], depth: int, is_chosen: bool = False) -> Iterator[list[str]]:
    for stage in stages:
        what = counted(stage.operations, "operation") if stage.kind == "segment" else stage.kind
        what += f" of {stage.trips:,} trips" if stage.trips > 1 else ""
        crossing = [f"{bytes_text(n)} {way}" for n, way in ((stage.bytes_in, "in"), (stage.bytes_out, "out")) if n]
        work = flops_text(stage.flops) if stage.kind == "segment" else ""
        whys = _whys(stage.notes)
        unexplained = "too little work to pay for a crossing" * (stage.device == "CPU")
        unexplained = "the whole program is faster on the CPU" if is_chosen else unexplained
        first, *others = whys or [(str(stage.place or ""), unexplained)]
        yield ["  " * depth + stage.device, what, work, ", ".join(crossing), *first]
        yield from (["", "", "", "", *why] for why in others)
        yield from _rows(stage.steps, depth + 1)


def _whys(notes: Sequence[Note]) -> list[tuple[str, str]]:
    """A place and a text for each reason."""
    by_reason: dict[Reason, list[Note]] = {}
    for note in notes:
        by_reason.setdefault(note.reason.kind, []).append(note)
    whys = []
    for first, *others in list(by_reason.values())[:_NOTES_SHOWN]:
        more = f" (and {counted(len(others), 'more place')})" if others else ""
        whys.append((str(first.place), f"{first.operation}: {first.text}{more}"))
    hidden = len(by_reason) - _NOTES_SHOWN
    return whys + [("", f"and {counted(hidden, 'more reason')}")] * (hidden > 0)


def rule_rows(rules: collections.Counter[tuple[str, Place]]) -> list[dict[str, Any]]:
    return [{"rule": name, **place._asdict(), "count": count} for (name, place), count in rules.items()]


def rule_table(rules: collections.Counter[tuple[str, Place]]) -> list[list[str]]:
    by_rule: dict[str, collections.Counter[Place]] = collections.defaultdict(collections.Counter)
    for (name, place), count in rules.items():
        by_rule[name][place] += count
    rows = [["Rule", "Times", "Where"]]
    for name, places in sorted(by_rule.items(), key=lambda item: -item[1].total()):
        shown = ", ".join(str(place) for place, _ in places.most_common(_PLACES_SHOWN))
        more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
        rows.append([name, f"{places.total():,}", shown + more])
    return rows
