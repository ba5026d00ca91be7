"""The steady memory and the second start of programs/safetensors_resume.py, each as a ratio to plain CPU JAX.

It needs the packages of programs/requirements-current.txt. It exits with 1 if a ratio is over its limit.
"""

import contextlib
import ctypes
import gc
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import ON_A_MAC, print_table, resident_bytes

PROGRAM = Path(__file__).parent / "programs" / "safetensors_resume.py"
WIDTHS = (512, 1620)  # 75 MB and 760 MB of weights and moments
MOST_MEMORY, MOST_TIME = 1.15, 1.3


def _stage(side: str, *arguments: str) -> None:
    """In a child. Its last line is the resident memory while the program's state is still alive."""
    if side != "cpu":
        import metalsafe

        if not ON_A_MAC:
            from metalsafe.emulator import clock, device

            device.install(depth="nothing", plugin=None if side == "invented" else side)
            if side == "invented":  # its GPU gets the heavy work, but its clock keeps programs out of the cache
                clock.install(clock.MACHINES["nimble"], virtual=True)
        metalsafe.enable()
    sys.argv = [str(PROGRAM), *arguments]
    scope = runpy.run_path(str(PROGRAM), run_name="__main__")
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Linux keeps freed memory, in an amount that differs from run to run
    print(resident_bytes(), len(scope))


def _run(side: str, folder: str, width: int, stage: str, **variables: str) -> tuple[float, int]:
    """The seconds and the bytes."""
    variables |= {"JAX_PLATFORMS": "cpu"} if side == "cpu" else {"METALSAFE_PLACEMENT": "fastest"}
    variables |= {"METALSAFE": str(int(side != "cpu")), "METALSAFE_CACHE_DIR": f"{folder}/{side}"}
    command = [sys.executable, "-m", "benchmarks.checkpoints", side, folder, str(width), stage]
    begin = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return time.perf_counter() - begin, int(output.split()[-2])


def steady_memory(width: int) -> list[list[object]]:
    """A first run also holds the CPU's programs that it compared the GPU's with. The limit is for a later run."""
    with tempfile.TemporaryDirectory() as folder:
        _run("cpu", folder, width, "train")
        first, later, cpu = (_run(side, folder, width, "resume")[1] / 1e6 for side in ("invented", "invented", "cpu"))
    return [
        [f"Resident memory at width {width:,}, {run}", f"{size:.0f} MB", f"{cpu:.0f} MB", f"{size / cpu:.2f}", limit]
        for run, size, limit in [("first run", first, ""), ("later run", later, str(MOST_MEMORY))]
    ]


def second_start(plugin: str, limit: str, width: int = WIDTHS[0], rounds: int = 2) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        _run("cpu", folder, width, "train")
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        times = [[_run(x, folder, width, "resume", **cache)[0] for x in (plugin, "cpu")] for _ in range(rounds + 1)]
    ours, theirs = map(min, zip(*times[1:]))
    label = f"A later run with JAX's compilation cache, on {plugin}"
    return [label, f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.2f}", limit]


def main() -> None:
    # jax-metal cannot store a program, so each run compiles the GPU's again. jax-graft can.
    plugins = {"the installed plugin": ""} if ON_A_MAC else {"jax-graft": str(MOST_TIME), "jax-metal": ""}
    rows = [row for width in WIDTHS for row in steady_memory(width)]
    rows += [second_start(plugin, limit) for plugin, limit in plugins.items()]
    print_table(["Measure", "metalsafe", "CPU JAX", "Ratio", "Limit"], rows)
    sys.exit(any(limit and float(str(ratio)) > float(str(limit)) for *_, ratio, limit in rows))


if __name__ == "__main__":
    _stage(*sys.argv[1:]) if sys.argv[1:] else main()
