"""Measures this machine when that is first needed, and keeps its rates in the store.

A busy moment can only make a device look slow. So the rates are checked again as the process that measured them ends,
after a day, and then monthly. They change, and the stored choices go with them, only if a device has proved much
faster. Otherwise they stay exactly as they are, so that later runs repeat their results.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from metalsafe.backend.target import Target
from metalsafe.errors import first_line, warn
from metalsafe.fallbacks.running.calibration import Calibration
from metalsafe.system.store import Store

DAY = 86400.0
_TIMES = ("gpu_call", "cpu_call", "gpu_open_trip", "cpu_open_trip")
_SPEEDS = ("gpu_flops", "cpu_flops", "gpu_bandwidth", "cpu_bandwidth")
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class _Record:
    figures: dict[str, float]
    check_after: float


def measured(target: Target) -> Target:
    """The target with this machine's own rates. With no GPU to measure, it keeps the default ones."""
    with _lock:
        return _measured(target) if target.memory else target


@functools.lru_cache(maxsize=16)
def _measured(target: Target) -> Target:
    store = target.memory
    assert store is not None
    record = store.read("machine", "rates", _parse)
    if record is None or not time.time() < record.check_after <= time.time() + 31 * DAY:
        try:
            calibration = Calibration(target)
        except Exception as error:
            warn(f"cannot measure the GPU ({first_line(error)}), so programs are placed by typical speeds")
            return target
        if record is None:
            atexit.register(_look_again, calibration, target, store, os.getpid())
        record = _save(store, calibration.figures, record, wait=30 * DAY if record else DAY)
    return dataclasses.replace(target, machine=target.machine.with_figures(record.figures))


def _save(store: Store, figures: dict[str, float], old: _Record | None, wait: float) -> _Record:
    record = _Record(old.figures if old and not _is_much_faster(figures, old.figures) else figures, time.time() + wait)
    store.write("machine", "rates", vars(record))
    return record


def _is_much_faster(new: Mapping[str, float], old: Mapping[str, float]) -> bool:
    return any(new[name] < old[name] / 2 for name in _TIMES) or any(new[name] > 2 * old[name] for name in _SPEEDS)


def _look_again(calibration: Calibration, target: Target, store: Store, process: int) -> None:
    if os.getpid() == process and (record := store.read("machine", "rates", _parse)) and calibration.was_busy():
        with contextlib.suppress(Exception):  # the program is over, and tomorrow's check will say what is wrong
            _save(store, Calibration(target).figures, record, wait=DAY)


def _parse(record: dict[str, Any]) -> _Record:
    figures = {name: float(figure) for name, figure in dict(record["figures"]).items()}
    if not all(0 < figure < 1e18 for figure in figures.values()) or not figures.keys() >= {*_TIMES, *_SPEEDS}:
        raise ValueError("the record of this machine's rates is malformed")
    return _Record(figures, float(record["check_after"]))
