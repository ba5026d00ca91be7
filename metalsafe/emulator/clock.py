"""Gives the stand-in GPU and the CPU invented speeds, so that choosing between them can be tested.

Every program sleeps for as long as its operations would take on the invented machine, and `charged` adds those
sleeps up. The sum is free of noise, while metalsafe sees only real time, as it would on a Mac.

>>> device.install(depth="nothing")
>>> with clock.running(clock.MACHINES["slow_to_start"]) as charged:
...     np.asarray(program())
>>> charged["gpu"] + charged["cpu"]
"""

import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from metalsafe.system import clock
from metalsafe.system.store import Store

from . import backend, host_calls, machines, stablehlo, watchdog, work
from .machines import MACHINES, Machine, Speeds

__all__ = ["MACHINES", "Machine", "Speeds", "charged", "inherit", "install", "running", "slowed"]

_FREE = {"constant", "reshape", "broadcast_in_dim", "return", "call", "optimization_barrier", "while", "case", "if"}
_WINDOWED = {"dynamic_slice", "slice", "gather"}
_CALLEES = {"call": "callee", "composite": "decomposition"}
_SHORTEST_SLEEP = 2e-4

# The seconds that each side has taken so far. Wait for a result before reading them.
charged = {"gpu": 0.0, "cpu": 0.0}
machine: Machine | None = None

_owed = dict.fromkeys(charged, 0.0)
_lock = threading.Lock()
_readings = itertools.count()


def install(invented: Machine | None, *, virtual: bool = False) -> None:
    """Programs that this process compiles from now on run at these speeds; with None, at their own.

    It needs `device.install`, best with depth "nothing" or "compile": at "values" it prices the model of the GPU's
    operations and not the operations themselves. A machine that states its `rates` needs no stand-in.

    With `virtual`, nothing sleeps, and metalsafe reads the invented machine's time in place of the real one. It then
    takes the stand-in for a real GPU, and its choices do not depend on this computer's speed or load.
    """
    global machine
    machine, clock.virtual = invented, _now if virtual else None
    if invented and invented.rates is not None:
        _state_rates()


def inherit() -> None:
    """Installs the machine that the environment names, on the virtual clock, unless this process has chosen one."""
    if machine is None and (invented := machines.inherited()):
        install(invented, virtual=True)


@functools.cache
def _state_rates() -> None:
    read = Store.read

    def read_with_rates(store: Store, kind: str, name: str, parse: Callable[[dict[str, Any]], Any]) -> Any:
        if machine and machine.rates is not None and (kind, name) == ("machine", "rates"):
            return dict(machine.rates)
        return read(store, kind, name, parse)

    def charge(executable: Any) -> None:
        if machine and machine.rates is not None:
            side = "cpu" if executable.client.platform == "cpu" else "gpu"
            _spend(side, getattr(machine, side).call)

    Store.read = read_with_rates  # type: ignore[method-assign, assignment]
    backend.before_runs(charge)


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
    if machine is None or machine.rates is not None:
        return module
    speeds, module = getattr(machine, side), stablehlo.copy(module)
    functions, timer = stablehlo.functions(module), watchdog.Timer(machine.watchdog, functools.partial(_spend, side))
    _spend(side, speeds.compile)

    def delay(block: Any, seconds: float = 0.0) -> None:
        if seconds := seconds + straight(block):
            host_calls.add(block, functools.partial(timer.add, seconds), host_callbacks)

    def straight(block: Any) -> float:
        """The seconds of a block but for those of its loops and branches, which it delays."""
        seconds = 0.0
        for op in [inner.operation for inner in block]:
            name = op.name.partition(".")[2]
            if name == "while":
                delay(op.regions[0].blocks[0])
                delay(op.regions[1].blocks[0], speeds.trip)
            elif name in ("case", "if"):
                for region in op.regions:
                    delay(region.blocks[0])
            elif name in _CALLEES:
                seconds += of_function(op.attributes[_CALLEES[name]].value)
            if name not in _FREE:
                seconds += speeds.operation + _seconds(name, op, speeds)
        return seconds

    @functools.cache
    def of_function(name: str) -> float:
        return straight(functions[name].entry_block)

    if side == "gpu" and machine.watchdog < math.inf:
        timer.judge(functions["main"].entry_block, speeds.call + of_function("main"), host_callbacks)
    else:
        delay(functions["main"].entry_block, speeds.call)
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
