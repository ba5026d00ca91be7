"""The invented machines, and the variable by which child processes inherit one. This module imports no JAX."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping

VARIABLE = "METALSAFE_EMULATOR_MACHINE"


@dataclasses.dataclass(frozen=True)
class Speeds:
    """One device, in seconds and per second. The default takes no time."""

    compile: float = 0.0  # for each program
    call: float = 0.0
    trip: float = 0.0  # for each trip of a loop
    operation: float = 0.0
    flops: float = math.inf  # of matrix products and convolutions
    elements: float = math.inf  # of all that has no rate of its own
    lapack: float | None = None  # flops of factorizations and triangular solves; by default, as for products


@dataclasses.dataclass(frozen=True)
class Machine:
    gpu: Speeds
    cpu: Speeds
    watchdog: float = math.inf  # the seconds beyond which a GPU call's results are garbage
    # What metalsafe finds in its store, in place of measuring. Only `call` is then charged, and no program is changed.
    rates: Mapping[str, float] | None = None


def _rates(side: str, call: float, step: float, flops: float) -> dict[str, float]:
    steps = dict.fromkeys(("trip", "open_trip", "branch", "operation"), step)
    speeds = dict.fromkeys(("flops", "stream", "bandwidth", "function_bandwidth"), flops)
    return {f"{side}_{name}": figure for name, figure in {"call": call, **steps, **speeds}.items()}


_QUICK_RATES = _rates("gpu", 1e-6, 1e-9, 1e15) | _rates("cpu", 2e-5, 1e-5, 1e10)
_QUICK_RATES |= {"crossing": 1e-7, "transfer_bandwidth": 1e14, "lapack_call": 1e-5}
_QUICK_RATES |= {"lapack_flops": 1e10, "large_lapack_flops": 1e10}


# None of these is a real Mac. The first three are slow enough that the real work is lost in the sleeps.
MACHINES = {
    # A GPU that multiplies well, and is slow to start a call or a trip, as jax-metal is reported to be.
    "slow_to_start": Machine(Speeds(0.03, 4e-3, 4e-3, 5e-5, 2.5e10, 4e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 2e9, 1e8)),
    # A GPU whose loops and calls cost little.
    "nimble": Machine(Speeds(0.03, 8e-4, 2e-4, 1e-5, 1e10, 8e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 1e9, 2e7)),
    # A CPU that multiplies better than the GPU does.
    "strong_cpu": Machine(Speeds(0.03, 3e-3, 2e-3, 4e-5, 2e9, 4e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 8e9, 5e7)),
    # A GPU that wins even the smallest program. It costs no real time, so the tests and the real programs use it.
    "quick_gpu": Machine(Speeds(call=1e-6), Speeds(call=1e-3), rates=_QUICK_RATES),
    # The rates that metalsafe assumes before it has measured any. Its GPU wins each choice that those leave close.
    "typical": Machine(Speeds(call=1e-6), Speeds(call=1e-3), rates={}),
}


def named(name: str) -> Machine | None:
    """Raises ValueError, with the good names, for a bad one."""
    key = re.sub(r"[\s-]+", "_", name.strip().lower())
    if key not in ("", "none", *MACHINES):
        raise ValueError(f"{name!r} is not valid as machine: use one of {', '.join(MACHINES)}, or none")
    return MACHINES.get(key)


def inherited() -> Machine | None:
    return named(os.environ.get(VARIABLE, ""))
