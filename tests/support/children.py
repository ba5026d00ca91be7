"""Runs scripts and the command in child processes that start as a user's would."""

import importlib.util
import os
import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ON_A_MAC = platform.system() == "Darwin"
needs_emulator = pytest.mark.skipif(ON_A_MAC, reason="the emulator needs Linux")

_PACKAGE = Path(importlib.util.find_spec("metalsafe").origin).parent
_PATHS = [Path(__file__).parents[1], _PACKAGE / "emulator" / "site", os.environ.get("PYTHONPATH")]
# By these a child can import `support`, and gets the tests' invented machine.
MACHINE = {"METALSAFE_EMULATOR_MACHINE": "quick_gpu", "PYTHONPATH": os.pathsep.join(map(str, filter(None, _PATHS)))}


def environment(cwd, **variables):
    """No emulator and none of this process's settings, but the invented machine and a store of its own."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("METALSAFE") or k == "METALSAFE_EMULATOR_CACHE"}
    return kept | MACHINE | {"METALSAFE_CACHE_DIR": str(cwd / "store")} | variables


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
