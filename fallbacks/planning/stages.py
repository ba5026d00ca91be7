"""Describes parts of a program for a report, in plain data that keeps no program alive."""

import collections
from collections.abc import Mapping, Sequence

from metalsafe.backend import costs
from metalsafe.ir.nodes import Op
from metalsafe.ir.source_lines import Place, place_of
from metalsafe.reasons import Reason
from metalsafe.reports.steps import Note, Stage
from metalsafe.rewrites.rewriter import Firing


def stage_of(kind: str, device: str, ops: Sequence[Op], seconds: float, notes: list[Note]) -> Stage:
    work = {op: costs.flops(op) for op in ops}
    heaviest = max(work, key=work.__getitem__, default=None)
    place = place_of(heaviest) if heaviest else notes[0].place if notes else None
    count = sum(1 for op in ops for _ in op.walk())
    return Stage(kind, device, count, sum(work.values()), seconds, place, notes)


def notes_on(reasons: Mapping[Op, Reason]) -> list[Note]:
    """One note for each place and kind of reason, naming its heaviest operation."""
    notes: dict[tuple[Place, Reason], tuple[float, Note]] = {}
    for op, reason in reasons.items():
        note, work = Note(op.name, place_of(op), reason, bool(op.site and op.site.pinned)), costs.flops(op)
        key = note.place, reason.kind
        if key not in notes or work > notes[key][0]:
            notes[key] = work, note
    return [note for _, note in notes.values()]


def rules_of(firings: Sequence[Firing]) -> collections.Counter[tuple[str, Place]]:
    """How many of the user's operations each rule repaired, by place."""
    unique = dict.fromkeys((firing.rule.name, firing.origin) for firing in firings)
    places = {origin: place_of(origin) for origin in {origin for _, origin in unique}}
    return collections.Counter((name, places[origin]) for name, origin in unique)
