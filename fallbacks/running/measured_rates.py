"""Measures this machine when that is first needed, and keeps its rates in the store.

They then never change, since other rates would give some programs another device, and so other bits.
"""

import dataclasses
import functools
import threading
import warnings
from typing import Any

from metalsafe.backend import hardware
from metalsafe.backend.target import Target
from metalsafe.errors import first_line, warn

_NEEDED = frozenset(f"{side}_{name}" for side in ("gpu", "cpu") for name in ("call", "open_trip", "flops", "bandwidth"))
_lock = threading.RLock()


def measured(target: Target) -> Target:
    """The target with this machine's own rates, if it has any. With no GPU to measure, it keeps the default ones."""
    if target.settings.placement == "cpu" or not hardware.has_speeds(target.settings, target.gpu):
        return target
    with _lock:
        return _measured(target)


@functools.lru_cache(maxsize=16)
def _measured(target: Target) -> Target:
    store = target.memory
    figures = store.read("machine", "rates", _parse) if store else {}
    if store and figures is None:
        from metalsafe.fallbacks.running.calibration import Calibration

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they are not of the user's program, and a filter may raise them
                figures = Calibration(target).figures
        except Exception as error:
            warn(f"cannot measure the GPU ({first_line(error)}), so programs are placed by typical speeds")
        else:
            figures = store.read("machine", "rates", _parse) or figures  # another process may have been quicker
            store.write("machine", "rates", {"figures": figures})
    machine = target.machine.with_figures(figures or {})
    return dataclasses.replace(target, machine=machine, is_measured=True, times_both=target.measures_speed)


def _parse(record: dict[str, Any]) -> dict[str, float]:
    figures = {name: float(figure) for name, figure in dict(record["figures"]).items()}
    if not all(0 < figure < 1e18 for figure in figures.values()) or not figures.keys() >= _NEEDED:
        raise ValueError("the record of this machine's rates is malformed")
    return figures
