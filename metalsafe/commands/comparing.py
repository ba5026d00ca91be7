"""`metalsafe run --compare`: times a script on the CPU alone and under metalsafe."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metalsafe import settings
from metalsafe.commands.running import Script
from metalsafe.formatting import seconds_text, table_text
from metalsafe.system.plugins import APPLE_PLATFORMS

_PROGRAMS_SHOWN = 5
_STAND_IN = "The GPU is a stand-in that runs on the CPU, so these times mean nothing."
_NO_GPU = "JAX finds no Apple GPU here, so both runs were on the CPU. `metalsafe doctor` says why."


class _Failed(Exception):
    """A run ended with this exit status."""


def compare(script: Script, emulator_options: list[str] | None) -> int:
    emulated = [] if emulator_options is None else ["--emulate", *emulator_options]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        try:
            alone = _time("on the CPU alone", ["--plain", *script.words], JAX_PLATFORMS="cpu", METALSAFE_REPORT="off")
            ours = _time("under metalsafe", [*emulated, *script.words], METALSAFE_REPORT=str(report))
        except _Failed as failure:
            return failure.args[0]
        reports = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]  # the children's too
        if (wanted := settings.current().report) not in (None, "stderr") and report.exists():
            Path(wanted).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(report, wanted)
    choices = [choice for found in reports for choice in found.get("choices", ())]
    print(summary(alone, ours, choices, _STAND_IN if emulated else _caveat()))
    return 0


def _time(where: str, words: list[str], **variables: str) -> float:
    print(f"metalsafe: running it {where}", file=sys.stderr)
    begin = time.perf_counter()
    status = subprocess.run([sys.executable, "-m", "metalsafe", "run", *words], env=os.environ | variables).returncode
    if status:
        status = status if status > 0 else 128 - status  # as a shell gives a signal
        print(f"metalsafe: it failed {where}, with status {status}, so there is nothing to compare", file=sys.stderr)
        raise _Failed(status)
    return time.perf_counter() - begin


def _caveat() -> str | None:
    settings.push({"report": None})  # this process has nothing to report, and must not write over the script's
    import jax

    from metalsafe.backend.hardware import is_stand_in

    device = jax.devices()[0]
    return _NO_GPU if device.platform not in APPLE_PLATFORMS else _STAND_IN if is_stand_in(device) else None


def summary(alone: float, ours: float, choices: Sequence[dict[str, Any]], caveat: str | None) -> str:
    """`choices` are those of the run's report."""
    times = [["On the CPU alone", seconds_text(alone), ""]]
    times += [["Under metalsafe", seconds_text(ours), f"{ours / alone:.2f} of the CPU's time"]]
    winners = sorted((choice for choice in choices if _gain(choice) > 0), key=_gain, reverse=True)[:_PROGRAMS_SHOWN]
    head = ["Gained most", "Line", "Runs on", "A call there", "On the CPU", "Calls", "Saved", "Basis"]
    gains = table_text([head, *map(_row, winners)]) if winners else "No program is known to have gained from the GPU."
    return "\n\n".join(filter(None, ["\n" + table_text(times), gains, caveat]))


def _gain(choice: dict[str, Any]) -> float:
    seconds = choice["seconds"]
    if "CPU" not in seconds or choice["device"] not in seconds:
        return 0
    return (seconds["CPU"] - seconds[choice["device"]]) * max(choice["calls"], 1)


def _row(choice: dict[str, Any]) -> list[str]:
    place = f"{os.path.basename(choice['filename'])}:{choice['lineno']}"
    times = [seconds_text(choice["seconds"][device]) for device in (choice["device"], "CPU")]
    # JAX makes a settled program's calls without Python, so only the first are counted.
    totals = [f"{max(choice['calls'], 1):,} or more", f"{seconds_text(_gain(choice))} or more"]
    return [choice["name"], place, choice["device"], *times, *totals, choice["basis"]]
