"""Runs the selftest's tasks in a child process, and reports on them. This process never starts JAX."""

import json
import multiprocessing
import os
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from metalsafe import settings
from metalsafe.formatting import counted, table_text

FORMAT_VERSION = 1
_START_SECONDS = 300
_HAS_DEFECT = {"wrong": "wrong result", "error": "refused", "crash": "crash", "hang": "hang"}


class Died(Exception):
    """The child crashed or hung; the text says which."""


class Child:
    """Starts anew after each death."""

    def __init__(self) -> None:
        self._process: Any = None
        self._connection: Any = None

    def ask(self, task: str, *arguments: Any, seconds: float = _START_SECONDS) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
            if task != "describe":
                self.ask("describe")  # so that starting JAX does not count against the task's time
        try:
            self._connection.send((task, arguments))
            if self._connection.poll(seconds):
                return self._connection.recv()
            ending = "hang"
        except (EOFError, OSError):
            ending = "crash"
        self.stop()
        raise Died(ending)

    def outcome(self, task: str, rule: str) -> str:
        try:
            return self.ask(task, rule, seconds=settings.current().probe_timeout)
        except Died as died:
            return str(died)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(connection: Connection) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)  # the plugin's banners and crash dumps would break the progress bar
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    from metalsafe.commands.selftest import tasks

    while True:
        task, arguments = connection.recv()
        connection.send(getattr(tasks, task)(*arguments))


def main(output: Path, only: re.Pattern[str], emulator_options: dict[str, Any]) -> int:
    """0 if every cure works, 1 if some fail, and 2 if the test could not be made."""
    os.environ.update(METALSAFE="0", METALSAFE_REPORT="off")
    child = Child()
    try:
        return _run(child, output, only, emulator_options)
    except Died:
        print("metalsafe: JAX cannot start here. `metalsafe doctor` says why.", file=sys.stderr)
        return 2
    finally:
        child.stop()


def _run(child: Child, output: Path, only: re.Pattern[str], emulator_options: dict[str, Any]) -> int:
    if any(emulator_options.values()) or (sys.platform != "darwin" and not child.ask("describe")["machine"]["plugin"]):
        child.stop()
        _start_emulator(emulator_options)
    found = child.ask("describe")
    machine, defects = (
        found["machine"],
        {name: defect for name, defect in found["defects"].items() if only.search(name)},
    )
    if not machine["plugin"] or not defects:
        problem = (
            "no rule's name matches" if machine["plugin"] else "JAX finds no Apple GPU. `metalsafe doctor` says why"
        )
        print(f"metalsafe: {problem}.", file=sys.stderr)
        return 2
    rows = []
    for number, (rule, defect) in enumerate(defects.items()):
        _show_progress(number, len(defects), rule)
        rows.append({"rule": rule, "defect": defect, **{task: child.outcome(task, rule) for task in ("bare", "cured")}})
    _show_progress(len(defects), len(defects), "measuring")
    try:
        figures = child.ask("measure")
    except Died:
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


def _start_emulator(options: dict[str, Any]) -> None:
    from metalsafe.emulator import build
    from metalsafe.emulator import settings as emulator_settings

    chosen = emulator_settings.choose(options["plugin"], options["macos"], "values", options["faults"])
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
    if not saved:
        lines.append("The results could not be stored, so they will not be used. Check METALSAFE_CACHE_DIR.")
    elif failed:
        lines.append(f"From now on the CPU takes the place of {', '.join(failed)}. `metalsafe forget` undoes that.")
    return "\n".join(lines)
