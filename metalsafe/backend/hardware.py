"""Tells a real Apple GPU from a stand-in, whose timings mean nothing."""

import sys
from typing import Any

from metalsafe.settings import Settings
from metalsafe.system import clock


def is_stand_in(device: Any) -> bool:
    """An emulator can pass for a Mac in all but the system that Python was built for and the kind of its device."""
    return sys.platform != "darwin" or device.device_kind == "cpu"


def has_speeds(settings: Settings, gpu: Any) -> bool:
    """Whether this machine's rates are worth measuring. `gpu` is None where there is none."""
    return settings.placement == "fastest" or (gpu is not None and (clock.virtual is not None or not is_stand_in(gpu)))


def measures_speed(settings: Settings, gpu: Any) -> bool:
    """Whether whole programs are placed by this machine's speed."""
    return settings.fallback != "error" and settings.placement in ("auto", "fastest") and has_speeds(settings, gpu)
