"""Compares random programs on the emulated GPU with the CPU, and prints each fault as a small Python program.

A program is "unsettled" if it differs only where rounding, or what JAX leaves to the backend, decides the result,
and "invalid" if the CPU cannot run it either. Neither is a fault. The exit status is 1 after any fault.
"""

import argparse
import sys

from .large import GENERATORS
from .runner import Options, report, results

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--first", type=int, default=0, help="the number of the first, to repeat one or to go on")
    parser.add_argument("--macos", type=int, default=15, choices=(14, 15, 26, 27))
    parser.add_argument("--disable", default="", metavar="RULES", help="rules or groups to switch off")
    parser.add_argument("--attempts", type=int, default=120, help="how many smaller programs to try after a fault")
    parser.add_argument("--split", action="store_true", help="test plans: the CPU takes the place of half of the rules")
    parser.add_argument("--placement", default="gpu", help="the value of METALSAFE_PLACEMENT")
    parser.add_argument(
        "--sizes",
        default="small",
        choices=GENERATORS,
        help="large: real sizes and ranks, compiled and neither run nor shrunk. "
        "low-limits: small programs, with the rules for arrays over 4 GiB and 16 axes applied at far lower limits",
    )
    options = vars(parser.parse_args())
    first, count = options.pop("first"), options.pop("count")
    sys.exit(not report(results(range(first, first + count), Options(**options))))
