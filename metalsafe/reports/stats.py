"""What ran where in this whole process, as `metalsafe.stats()` gives it and as text."""

import collections
import heapq
import threading
from collections.abc import Sequence
from typing import Any

from metalsafe.formatting import bytes_text, counted, table_text
from metalsafe.ir.source_lines import Place
from metalsafe.reasons import Reason
from metalsafe.reports import probing
from metalsafe.reports.choices import Choice, choice_table
from metalsafe.reports.counters import COUNTERS
from metalsafe.reports.rendering import rule_table, share_text
from metalsafe.reports.report import FORMAT_VERSION, Report, rule_rows
from metalsafe.reports.steps import Note, Stage, choices_in, fallbacks_in, walk

PROGRAMS_KEPT, _PROGRAMS_SHOWN = 20, 3  # those with the most work
CHOICES_KEPT, _CHOICES_SHOWN = 200, 10  # those that take longest

_lock = threading.Lock()
_counts = dict.fromkeys(
    ("programs", "gpu_programs", "cpu_programs", "split_programs", "gpu_segments", "cpu_segments"), 0
)
_flops = {"GPU": 0.0, "CPU": 0.0}
_rules: collections.Counter[tuple[str, Place]] = collections.Counter()
_fallbacks: dict[tuple[Place, Reason], Note] = {}
_largest: list[tuple[float, Report]] = []
_choices: list[Choice] = []


def record(report: Report) -> None:
    """Counts a program, as it is compiled."""
    devices = {stage.device for stage, _ in walk(report.steps)}
    kind = "gpu" if devices <= {"GPU"} else "cpu" if devices == {"CPU"} else "split"
    record_stages(report.steps)
    with _lock:
        _counts["programs"] += 1
        _counts[f"{kind}_programs"] += 1
        work = report.flops_on("GPU") + report.flops_on("CPU")
        # JAX often compiles a function again for weak types alone.
        if not any((work, report.name, report.steps) == (old, kept.name, kept.steps) for old, kept in _largest):
            _largest.append((work, report))
        _largest.sort(key=lambda entry: -entry[0])
        del _largest[PROGRAMS_KEPT:]


def record_choice(choice: Choice) -> None:
    with _lock:
        _choices.append(choice)
        if len(_choices) > 2 * CHOICES_KEPT:
            _choices[:] = _longest_choices(CHOICES_KEPT)


def _longest_choices(count: int) -> list[Choice]:
    return heapq.nlargest(count, _choices, key=lambda choice: max(choice.seconds.values()) * max(choice.calls, 1))


def record_stages(stages: Sequence[Stage]) -> None:
    for choice in choices_in(stages):
        record_choice(choice)
    with _lock:
        for stage, times in walk(stages):
            _rules.update(stage.rules)
            if stage.kind == "segment":
                _counts[f"{stage.device.lower()}_segments"] += 1
                _flops[stage.device] += stage.flops * times
        for note in fallbacks_in(stages):
            _fallbacks.setdefault((note.place, note.reason.kind), note)


def stats() -> dict[str, Any]:
    """Counters of what has run where since the process began, as plain data.

    >>> metalsafe.stats()["fallbacks"]
    [{'operation': 'eigh', 'filename': 'fit.py', 'lineno': 12, 'reason': ...}]

    Programs, segments, rules and `gpu_share` count each compilation once. The rest count the runs of plans.
    """
    with _lock:
        total = sum(_flops.values())
        return {
            "version": FORMAT_VERSION,
            **_counts,
            **COUNTERS.to_dict(),
            "gpu_share": _flops["GPU"] / total
            if total
            else float(_counts["gpu_segments"] > 0 and not _counts["cpu_segments"]),
            "rules": rule_rows(_rules),
            "fallbacks": [note.to_dict() for note in _fallbacks.values()],
            "choices": [choice.to_dict() for choice in _longest_choices(CHOICES_KEPT)],
            "probing": probing.to_dict(),
            "largest_programs": [report.to_dict() for _, report in _largest],
        }


def text() -> str:
    now = stats()
    parts = [
        f"metalsafe: {counted(now['programs'], 'program')}: {now['gpu_programs']} on the GPU, {now['split_programs']} "
        f"split, {now['cpu_programs']} on the CPU; {share_text(now['gpu_share'])} of the compiled work on the GPU\n"
        f"{counted(now['callbacks'], 'callback')} from plans; {counted(now['crossings'], 'array')} crossed, "
        f"{bytes_text(now['bytes_crossed'])} in all"
    ]
    parts += probing.lines()
    with _lock:
        if _fallbacks:
            rows = [[str(note.place), note.operation, note.text] for note in _fallbacks.values()]
            parts.append(table_text([["On the CPU", "Operation", "Why"], *rows]))
        if _choices:
            parts.append(table_text(choice_table(_longest_choices(_CHOICES_SHOWN))))
        if _rules:
            parts.append(table_text(rule_table(_rules)))
        if _largest:
            parts += ["The largest programs:", *(report.plan_text() for _, report in _largest[:_PROGRAMS_SHOWN])]
    return "\n\n".join(parts)
