"""Gives the stand-in GPU and the CPU invented speeds, so that choosing between them can be tested.

Every program sleeps for as long as its operations would take on the invented machine, and `charged` adds those
sleeps up. The sum is free of noise, while metalsafe sees only real time, as it would on a Mac.

>>> device.install(depth="nothing")
>>> with clock.running(clock.MACHINES["slow_to_start"]) as charged:
...     np.asarray(program())
>>> charged["gpu"] + charged["cpu"]
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from metalsafe.system import clock

from . import host_calls, stablehlo, work

_FREE = {"constant", "reshape", "broadcast_in_dim", "return", "call", "optimization_barrier", "while", "case", "if"}
_WINDOWED = {"dynamic_slice", "slice", "gather"}
_SHORTEST_SLEEP = 2e-4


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


# None of these is a real Mac. They are slow enough that the real work is lost in the sleeps.
MACHINES = {
    # A GPU that multiplies well, and is slow to start a call or a trip, as jax-metal is reported to be.
    "slow_to_start": Machine(Speeds(0.03, 4e-3, 4e-3, 5e-5, 2.5e10, 4e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 2e9, 1e8)),
    # A GPU whose loops and calls cost little.
    "nimble": Machine(Speeds(0.03, 8e-4, 2e-4, 1e-5, 1e10, 8e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 1e9, 2e7)),
    # A CPU that multiplies better than the GPU does.
    "strong_cpu": Machine(Speeds(0.03, 3e-3, 2e-3, 4e-5, 2e9, 4e8), Speeds(0.02, 4e-4, 2e-4, 1e-5, 8e9, 5e7)),
}

# The seconds that each side has taken so far. Wait for a result before reading them.
charged = {"gpu": 0.0, "cpu": 0.0}
machine: Machine | None = None

_owed = dict.fromkeys(charged, 0.0)
_lock = threading.Lock()
_readings = itertools.count()


def install(invented: Machine | None, *, virtual: bool = False) -> None:
    """Programs that this process compiles from now on run at these speeds; with None, at their own.

    It needs `device.install`, best with depth "nothing" or "compile": at "values" it prices the model of the GPU's
    operations and not the operations themselves. Child processes do not inherit it.

    With `virtual`, nothing sleeps, and metalsafe reads the invented machine's time in place of the real one. It then
    takes the stand-in for a real GPU, and its choices do not depend on this computer's speed or load.
    """
    global machine
    machine, clock.virtual = invented, _now if virtual else None


def _now() -> float:
    """Each reading takes a moment, so that nothing takes no time."""
    return sum(charged.values()) + 1e-6 * next(_readings)


@contextlib.contextmanager
def running(invented: Machine, *, virtual: bool = False) -> Iterator[dict[str, float]]:
    """`install` for one block. It gives `charged`, set to zero, and has JAX compile afresh inside and afterwards."""
    before, was_virtual = machine, clock.virtual is not None
    install(invented, virtual=virtual)
    jax.clear_caches()
    charged.update(gpu=0.0, cpu=0.0)
    try:
        yield charged
    finally:
        install(before, virtual=was_virtual)
        jax.clear_caches()


def slowed(module: Any, side: str, host_callbacks: list[Any]) -> Any:
    """The module for XLA to compile in this one's place, after the time that compiling takes."""
    if machine is None:
        return module
    speeds = getattr(machine, side)
    _spend(side, speeds.compile)

    def delay(block: Any, seconds: float = 0.0) -> None:
        for op in [inner.operation for inner in block]:
            name = op.name.partition(".")[2]
            if name == "while":
                delay(op.regions[0].blocks[0])
                delay(op.regions[1].blocks[0], speeds.trip)
            elif name in ("case", "if"):
                for region in op.regions:
                    delay(region.blocks[0])
            if name not in _FREE:
                seconds += speeds.operation + _seconds(name, op, speeds)
        if seconds:
            host_calls.add(block, functools.partial(_spend, side, seconds), host_callbacks)

    module = stablehlo.copy(module)
    for name, function in stablehlo.functions(module).items():
        delay(function.entry_block, speeds.call if name == "main" else 0.0)
    return module


def _seconds(name: str, op: Any, speeds: Speeds) -> float:
    if flops := work.of_product(op):
        return flops / speeds.flops
    if flops := work.of_factorization(op):
        return flops / (speeds.lapack or speeds.flops)
    operands, results = list(op.operands), list(op.results)
    touched = results if name in _WINDOWED else operands[1:] if name == "dynamic_update_slice" else operands + results
    return max((math.prod(work.shape(value)) for value in touched), default=0) / speeds.elements


def _spend(side: str, seconds: float) -> None:
    """A sleep is too coarse for the shortest times, so they are owed until they add up."""
    with _lock:
        charged[side] += seconds
        due = _owed[side] + seconds
        _owed[side] = 0.0 if due > _SHORTEST_SLEEP else due
    if due > _SHORTEST_SLEEP and not clock.virtual:
        time.sleep(due)
