"""Runs a Python script as if on a Mac with jax-metal."""

import argparse
import os
import runpy
import sys

from . import device

parser = argparse.ArgumentParser("python -m metalsafe.emulator", description=__doc__)
parser.add_argument("--macos", type=int, default=15, help="major version of macOS (default: 15)")
parser.add_argument("--depth", choices=["values", "compile", "nothing"], default="values", help="how much to check")
parser.add_argument(
    "--fault", action="append", default=[], metavar="OP=HOW", help="invent a defect, as in mps.sin=abort"
)
parser.add_argument("script")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

device.install(macos=options.macos, depth=options.depth, faults=dict(f.split("=") for f in options.fault))
sys.path[0] = os.path.dirname(os.path.abspath(options.script))
sys.argv = [options.script, *options.arguments]
try:
    runpy.run_path(options.script, run_name="__main__")
finally:
    for name in (device.NAME, "cpu"):
        programs = [program for program in device.compilations if program.platform == name and program.has_arguments]
        print(
            f"emulator: {name}: {len(programs)} programs, {sum(p.flops for p in programs):.0f} flops", file=sys.stderr
        )
