"""What the benchmarks share."""

import itertools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

ON_A_MAC = sys.platform == "darwin"
Call = Callable[[], Any]


def start() -> None:
    """On Linux the GPU is a second CPU client that checks nothing, so only metalsafe's own costs show."""
    import metalsafe

    os.environ.update(METALSAFE_PLACEMENT="gpu", METALSAFE_FALLBACK="quiet")
    if not ON_A_MAC:
        from metalsafe.emulator import device

        device.install(depth="nothing")
    metalsafe.disable()  # or the first use of metalsafe.jit would cover jax.jit too, which it is compared with


def ratio(ours: Call, theirs: Call, calls: int, rounds: int = 9) -> float:
    """The best time of each, over interleaved rounds, after one call to warm up."""
    best = [float("inf")] * 2
    for number in range(rounds + 1):
        for side, call in enumerate((ours, theirs)):
            begin = time.perf_counter()
            for _ in range(calls if number else 1):
                jax.block_until_ready(call())
            if number:
                best[side] = min(best[side], time.perf_counter() - begin)
    return best[0] / best[1]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if ON_A_MAC else 1024)


def resident_bytes() -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, each row as soon as it is known."""

    def text(cell: object) -> str:
        return f"{cell:.1e}" if isinstance(cell, float) else f"{cell:,}" if isinstance(cell, int) else str(cell)

    for row in itertools.chain([head, ["---"] * len(head)], rows):
        print("|", " | ".join(map(text, row)), "|", flush=True)
    print()
