"""What ran where in this whole process: `metalsafe.stats()` and METALSAFE_REPORT."""

import atexit
import collections
import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metalsafe import settings
from metalsafe.formatting import bytes_text, counted, table_text
from metalsafe.ir.source_lines import Place
from metalsafe.reasons import Reason
from metalsafe.reports.counters import COUNTERS
from metalsafe.reports.report import (
    FORMAT_VERSION,
    Note,
    Report,
    Stage,
    fallbacks_in,
    rule_rows,
    rule_table,
    share_text,
    walk,
)

PROGRAMS_KEPT, _PROGRAMS_SHOWN = 20, 3  # those with the most work

_lock = threading.Lock()
_counts = dict.fromkeys(
    ("programs", "gpu_programs", "cpu_programs", "split_programs", "gpu_segments", "cpu_segments"), 0
)
_flops = {"GPU": 0.0, "CPU": 0.0}
_rules: collections.Counter[tuple[str, Place]] = collections.Counter()
_fallbacks: dict[tuple[Place, Reason], Note] = {}
_largest: list[tuple[float, Report]] = []


def record(report: Report) -> None:
    """Counts a program, as it is compiled."""
    devices = {stage.device for stage, _ in walk(report.steps)}
    kind = "gpu" if devices <= {"GPU"} else "cpu" if devices == {"CPU"} else "split"
    record_stages(report.steps)
    with _lock:
        _counts["programs"] += 1
        _counts[f"{kind}_programs"] += 1
        work = report.flops_on("GPU") + report.flops_on("CPU")
        if (work, report) not in _largest:  # JAX often compiles a function again for weak types alone
            _largest.append((work, report))
        _largest.sort(key=lambda entry: -entry[0])
        del _largest[PROGRAMS_KEPT:]


def record_stages(stages: Sequence[Stage]) -> None:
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
            "gpu_share": _flops["GPU"] / total if total else float(not _counts["cpu_segments"]),
            "rules": rule_rows(_rules),
            "fallbacks": [note.to_dict() for note in _fallbacks.values()],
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
    with _lock:
        if _fallbacks:
            rows = [[str(note.place), note.operation, note.text] for note in _fallbacks.values()]
            parts.append(table_text([["On the CPU", "Operation", "Why"], *rows]))
        if _rules:
            parts.append(table_text(rule_table(_rules)))
        if _largest:
            parts += ["The largest programs:", *(report.plan_text() for _, report in _largest[:_PROGRAMS_SHOWN])]
    return "\n\n".join(parts)


@atexit.register
def _write() -> None:
    try:
        destination = settings.current().report
    except ValueError:  # the user has already seen this error
        return
    is_child = multiprocessing.parent_process() is not None
    if destination is None or (is_child and not _counts["programs"]):
        return
    if destination == "stderr":
        print(text(), file=sys.stderr)
        return
    path = Path(destination)
    path = path.with_suffix(f".{os.getpid()}.json") if is_child else path  # not over the parent's
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stats(), indent=2) + "\n")
    except OSError as error:
        print(f"metalsafe: cannot write the report to {path}: {error.strerror}. Here it is.\n{text()}", file=sys.stderr)
