"""Runs the selftest's tasks in a child process, and reports on them. This process never starts JAX."""

import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from metalsafe import settings
from metalsafe.errors import first_line
from metalsafe.formatting import counted, table_text
from metalsafe.system.worker import Died, Raised, TimedOut, Worker, WorkerError

FORMAT_VERSION = 1
_MEASURING_SECONDS = 300
_REAL_TIME = {"METALSAFE_EMULATOR_MACHINE": None}
_NOTICE = (
    "The selftest crashes the plugin on purpose, in child processes. macOS may say that Python quit unexpectedly, "
    "which does no harm: choose Ignore."
)
_HAS_DEFECT = {"wrong": "wrong result", "error": "refused", "crash": "crash", "hang": "hang"}


def main(output: Path, only: re.Pattern[str], emulator_options: dict[str, Any]) -> int:
    """0 if every cure works, 1 if some fail, and 2 if the test could not be made."""
    try:
        with Worker("metalsafe.commands.selftest.tasks", prepare="describe", environment=_REAL_TIME) as child:
            return _run(child, output, only, emulator_options)
    except WorkerError as error:
        print(f"metalsafe: JAX cannot start here ({first_line(error)}). `metalsafe doctor` says why.", file=sys.stderr)
        return 2


def _outcome(child: Worker, task: str, rule: str) -> str:
    try:
        return child.ask_again_if_killed(task, rule, seconds=settings.current().probe_timeout)
    except TimedOut:
        return "hang"
    except Died as died:
        return "skipped" if died.was_killed else "crash"
    except Raised:
        return "error"


def _run(child: Worker, output: Path, only: re.Pattern[str], emulator_options: dict[str, Any]) -> int:
    is_mac = platform.system() == "Darwin"
    if any(emulator_options.values()) or not (is_mac or child.ask("describe")["machine"]["plugin"]):
        child.stop()
        _start_emulator(emulator_options)
    found = child.ask("describe")
    machine, defects = (
        found["machine"] | {"paravirtual": _is_paravirtual(found["machine"])},
        {name: defect for name, defect in found["defects"].items() if only.search(name)},
    )
    if not machine["plugin"] or not defects:
        problem = (
            "no rule's name matches" if machine["plugin"] else "JAX finds no Apple GPU. `metalsafe doctor` says why"
        )
        print(f"metalsafe: {problem}.", file=sys.stderr)
        return 2
    if is_mac and not machine["emulated"]:
        print(_NOTICE, file=sys.stderr, flush=True)
    rows = []
    for number, (rule, defect) in enumerate(defects.items()):
        _show_progress(number, len(defects), rule)
        rows.append(
            {"rule": rule, "defect": defect, **{task: _outcome(child, task, rule) for task in ("bare", "cured")}}
        )
    _show_progress(len(defects), len(defects), "measuring")
    try:
        figures = child.ask("measure", seconds=_MEASURING_SECONDS)
    except WorkerError:
        figures = {}
    print(file=sys.stderr)
    failed = [row["rule"] for row in rows if row["cured"] in _HAS_DEFECT]
    seen = [row["defect"] for row in rows if row["bare"] in _HAS_DEFECT]
    # An emulator's timings are a CPU's, and would only mislead the cost model.
    saved = child.ask("save", list(defects), failed, seen, {} if machine["emulated"] else figures)
    print(_summary(machine, rows, failed, saved))
    report = json.dumps({"version": FORMAT_VERSION, "machine": machine, "rules": rows, "figures": figures}, indent=2)
    try:
        output.write_text(report + "\n")
    except OSError as error:
        print(f"metalsafe: cannot write {output}: {error.strerror}. Here it is.\n{report}", file=sys.stderr)
        return 2
    print(f"Wrote {output}, which holds nothing personal. Attach it to a report.")
    return int(bool(failed))


def _is_paravirtual(machine: dict[str, Any]) -> bool:
    """A virtual Mac, such as a hosted CI runner, has no GPU of its own, and its defects need not be a real one's."""
    if machine["emulated"]:
        return False
    sysctl = shutil.which("sysctl") or "/usr/sbin/sysctl"
    answer = subprocess.run([sysctl, "-n", "kern.hv_vmm_present"], capture_output=True, text=True)
    return answer.stdout.strip() == "1"


def _start_emulator(options: dict[str, Any]) -> None:
    from metalsafe.emulator import build
    from metalsafe.emulator import settings as emulator_settings

    chosen = emulator_settings.choose(options["plugin"], options["macos"], "values", options["faults"], options["chip"])
    if chosen.needs_host:
        build.host_command()
    emulator_settings.announce(chosen)


def _show_progress(done: int, total: int, label: str) -> None:
    filled = 30 * done // total
    line = f"[{'#' * filled}{'.' * (30 - filled)}] {done}/{total} {label}"
    if sys.stderr.isatty():
        print(f"\r{line[:79]:79}", end="", file=sys.stderr, flush=True)
    elif done % 10 == 0:
        print(line, file=sys.stderr, flush=True)


def _summary(machine: dict[str, Any], rows: list[dict[str, str]], failed: list[str], saved: bool) -> str:
    def cells(row: dict[str, str]) -> list[str]:
        cure = {"right": "works", "skipped": "not tried"}.get(row["cured"]) or f"FAILS: {_HAS_DEFECT[row['cured']]}"
        return [row["rule"], _HAS_DEFECT.get(row["bare"], "no defect" if row["bare"] == "right" else "not tried"), cure]

    where = f"{machine['plugin']} on macOS {machine['macos']}{', emulated' * machine['emulated']}"
    present = sum(row["bare"] in _HAS_DEFECT for row in rows)
    working = sum(row["cured"] == "right" for row in rows)
    cures = f"{working} of the cures work, {len(failed)} fail"
    lines = [
        table_text([["Rule", "Bare plugin", "Cure"], *map(cells, rows)]),
        f"\n{where}: {counted(present, 'defect')} of {len(rows)} seen; {cures}.",
    ]
    if machine["paravirtual"]:
        lines.append("This Mac is a virtual machine, so its GPU is paravirtual. A real one may differ, also in speed.")
    if not saved:
        lines.append("The results could not be stored, so they will not be used. Check METALSAFE_CACHE_DIR.")
    elif failed:
        lines.append(f"From now on the CPU takes the place of {', '.join(failed)}. `metalsafe forget` undoes that.")
    return "\n".join(lines)
