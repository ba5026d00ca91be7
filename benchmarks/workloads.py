"""Runs the unmodified programs of benchmarks/programs under metalsafe, checks their results and says what ran where.

Each is compared with a run on the CPU alone, and on a Mac timed against it. They need one of that folder's
requirements files.
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import ON_A_MAC, print_table
from metalsafe.formatting import bytes_text
from metalsafe.reports.rendering import share_text

FOLDER = Path(__file__).parent / "programs"


def _run(script: Path, options: list[str], **variables: str) -> tuple[float, dict[str, Any]]:
    begin = time.perf_counter()
    command = [sys.executable, "-m", "metalsafe", "run", *options, str(script)]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{script.name} failed:\n{run.stderr[-2000:]}")
    return time.perf_counter() - begin, json.loads(run.stdout.splitlines()[-1])


def _is_right(script: Path, results: dict[str, Any], expected: dict[str, Any]) -> bool:
    tolerance = ast.literal_eval(re.findall(r"^TOLERANCE = (\{.*?\})", script.read_text(), re.M)[0])
    return all(
        np.shape(results[name]) == np.shape(want) and np.allclose(results[name], want, **tolerance)
        for name, want in expected.items()
    )


def _row(script: Path, emulator: list[str]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        seconds, results = _run(script, emulator, METALSAFE_REPORT=str(report), METALSAFE_CACHE_DIR=folder)
        stats = json.loads(report.read_text())
    cpu_seconds, expected = _run(script, ["--plain"], JAX_PLATFORMS="cpu")
    row = [f"`{script.stem}`", "right" if _is_right(script, results, expected) else "WRONG", stats["gpu_segments"]]
    row += [stats["cpu_segments"], f"{stats['crossings']:,}", bytes_text(stats["bytes_crossed"])]
    row += [share_text(stats["gpu_share"])]
    return [*row, f"{seconds / cpu_seconds:.2f}"] if ON_A_MAC else row


def main() -> None:
    names = sorted(path.stem for path in FOLDER.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--macos", default="15", help="for the emulator")
    parser.add_argument("--machine", default="quick_gpu", help="the emulator's invented machine")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no workload {min(unknown)}")
    emulator = [] if ON_A_MAC else ["--emulate", "--macos", options.macos, "--machine", options.machine]
    rows = [_row(FOLDER / f"{name}.py", emulator) for name in options.names or names]
    head = ["Workload", "Result", "GPU segments", "CPU segments", "Arrays crossed", "Bytes", "Work on the GPU"]
    print_table([*head, "Time against the CPU"] if ON_A_MAC else head, rows)
    sys.exit(any("WRONG" in row for row in rows))


if __name__ == "__main__":
    main()
