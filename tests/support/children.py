"""Runs scripts and the command in child processes that start as a user's would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ON_A_MAC = sys.platform == "darwin"
needs_emulator = pytest.mark.skipif(ON_A_MAC, reason="the emulator needs Linux")


def environment(cwd, **variables):
    """No emulator and none of this process's settings; a store of its own, and `support` to import."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("METALSAFE") or k == "METALSAFE_EMULATOR_CACHE"}
    return kept | {"METALSAFE_CACHE_DIR": str(cwd / "store"), "PYTHONPATH": str(Path(__file__).parents[1])} | variables


def python(*arguments, cwd, executable=sys.executable, **variables):
    command = [executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment(cwd, **variables), capture_output=True, text=True, timeout=900
    )


def metalsafe_command(*arguments, cwd, **variables):
    return python("-m", "metalsafe", *arguments, cwd=cwd, **variables)


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def run_on_gpu(script, *options, cwd, **variables):
    """Under `metalsafe run`: on the emulator, or on a Mac on its GPU."""
    return metalsafe_command("run", *([] if ON_A_MAC else ["--emulate"]), *options, script, cwd=cwd, **variables)
