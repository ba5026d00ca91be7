"""What ran where in this whole process, as `metalsafe.stats()` gives it and as a page to read."""

import collections
import heapq
import html
import threading
from collections.abc import Sequence
from typing import Any

from metalsafe.formatting import bytes_text, counted
from metalsafe.ir.source_lines import Place
from metalsafe.reports import holdings, probing
from metalsafe.reports.checks import Check, check_table
from metalsafe.reports.choices import Choice, choice_table
from metalsafe.reports.counters import COUNTERS
from metalsafe.reports.rendering import Table, as_html, as_text, rule_table, share_text
from metalsafe.reports.report import FORMAT_VERSION, Report, rule_rows
from metalsafe.reports.steps import Note, Stage, checks_in, choices_in, fallbacks_in, side_of, walk
from metalsafe.reports.wording import reason_text

PROGRAMS_KEPT, _PROGRAMS_SHOWN = 20, 3  # those with the most work
CHOICES_KEPT, _CHOICES_SHOWN = 200, 10  # those that take longest
CHECKS_KEPT, _CHECKS_SHOWN = 1000, 10  # the latest

_lock = threading.RLock()
_counts = dict.fromkeys(
    ("programs", "gpu_programs", "cpu_programs", "split_programs", "gpu_segments", "cpu_segments"), 0
)
_flops = {"GPU": 0.0, "CPU": 0.0}
_rules: collections.Counter[tuple[str, Place]] = collections.Counter()
_fallbacks: dict[tuple[Place, str], Note] = {}
_largest: list[tuple[float, Report]] = []
_choices: dict[Choice, None] = {}
_checks: collections.deque[Check] = collections.deque(maxlen=CHECKS_KEPT)


def record(report: Report) -> None:
    """Counts a program, as it is compiled."""
    with _lock:
        record_stages(report.steps)
        _keep_choices(report.whole_choices)
        _counts["programs"] += 1
        _counts[_kind(report)] += 1
        work = report.flops_on("GPU") + report.flops_on("CPU")
        # JAX often compiles a function again for weak types alone.
        if not any((work, report.name, report.steps) == (old, kept.name, kept.steps) for old, kept in _largest):
            _largest.append((work, report))
        _largest.sort(key=lambda entry: -entry[0])
        del _largest[PROGRAMS_KEPT:]


def replace(old: Stage, new: Sequence[Stage], reports: Sequence[Report]) -> None:
    """Puts other steps in the place of a GPU segment, which may be part of these programs."""
    with _lock:
        for report in reports:
            _counts[_kind(report)] -= 1
        if old.replacement is None:
            _counts["gpu_segments"] -= 1
            _flops["GPU"] = max(_flops["GPU"] - old.flops, 0)
        old.replacement = new
        record_stages(new)
        if old.choice:
            old.choice.device = side_of(new)
        for report in reports:
            _counts[_kind(report)] += 1
            for choice in report.whole_choices:
                choice.device = side_of(report.steps)


def _kind(report: Report) -> str:
    devices = {stage.device for stage, _ in walk(report.steps)}
    return "gpu_programs" if devices <= {"GPU"} else "cpu_programs" if devices == {"CPU"} else "split_programs"


def _keep_choices(choices: Sequence[Choice]) -> None:
    _choices.update(dict.fromkeys(choices))
    if len(_choices) > 2 * CHOICES_KEPT:
        for choice in _choices.keys() - {*_longest_choices(CHOICES_KEPT), *choices}:
            del _choices[choice]


def _longest_choices(count: int) -> list[Choice]:
    return heapq.nlargest(count, (x for x in _choices if x.seconds), key=lambda choice: max(choice.seconds.values()))


def record_stages(stages: Sequence[Stage]) -> None:
    with _lock:
        _keep_choices(choices_in(stages))
        _checks.extend(checks_in(stages))
        for stage, times in walk(stages):
            _rules.update(stage.rules)
            if stage.kind == "segment":
                _counts[f"{stage.device.lower()}_segments"] += 1
                _flops[stage.device] += stage.flops * times
        for note in fallbacks_in(stages):
            _fallbacks.setdefault((note.place, reason_text(note.reason.kind)), note)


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
            "checks": [check.to_dict() for check in _checks],
            "memory": holdings.to_dict(),
            "probing": probing.to_dict(),
            "largest_programs": [report.to_dict() for _, report in _largest],
        }


class Summary:
    """What `metalsafe.summary` gives. Print it, or show it in a notebook."""

    def __init__(self) -> None:
        with _lock:
            now, states = stats(), collections.Counter(check.state for check in _checks)
            self._lines = [
                f"metalsafe: {counted(now['programs'], 'program')}: {now['gpu_programs']} on the GPU, "
                f"{now['split_programs']} split, {now['cpu_programs']} on the CPU; {share_text(now['gpu_share'])} of "
                "the compiled work on the GPU",
                f"{counted(now['callbacks'], 'callback')} from plans; {counted(now['crossings'], 'array')} crossed, "
                f"{bytes_text(now['bytes_crossed'])} in all",
                holdings.line(now["memory"]),
                *(["GPU programs by state: " + ", ".join(f"{n} {x}" for x, n in states.items())] if states else []),
                *probing.lines(),
            ]
            moved = [[str(note.place), note.operation, note.text] for note in _fallbacks.values()]
            # Those that the user may have to act on are among those shown.
            checks = sorted(_checks, key=lambda check: check.state == "moved")[-_CHECKS_SHOWN:]
            tables: list[Table] = [
                [["On the CPU", "Operation", "Why"], *moved],
                choice_table(_longest_choices(_CHOICES_SHOWN)),
                check_table(checks),
                rule_table(_rules),
            ]
            self._tables = [table for table in tables if len(table) > 1]
            self._tracebacks = [text for note in _fallbacks.values() if (text := note.reason.fact("traceback"))]
            self._programs = [report for _, report in _largest[:_PROGRAMS_SHOWN]]

    def __repr__(self) -> str:
        programs = ["The largest programs:", *map(Report.plan_text, self._programs)] if self._programs else []
        return "\n\n".join([as_text("\n".join(self._lines), self._tables, None), *self._tracebacks, *programs])

    def _repr_html_(self) -> str:
        tracebacks = [f"<pre>{html.escape(text)}</pre>" for text in self._tracebacks]
        programs = [report._repr_html_() for report in self._programs]
        return "".join([as_html("\n".join(self._lines), self._tables, None), *tracebacks, *programs])


def summary() -> Summary:
    """The report of the run so far, which METALSAFE_REPORT=stderr prints at its end.

    >>> print(metalsafe.summary())
    """
    return Summary()
