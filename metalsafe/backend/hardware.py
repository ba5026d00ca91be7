"""Tells a real Apple GPU from a stand-in, whose timings mean nothing."""

import platform
from typing import Any

from metalsafe.settings import Settings
from metalsafe.system import clock


def is_stand_in(device: Any) -> bool:
    """Apple's runtime under qemu gives itself away by the system, and the other stand-ins by their kind."""
    return platform.system() != "Darwin" or device.device_kind == "cpu"


def has_speeds(settings: Settings, gpu: Any) -> bool:
    """Whether this machine's rates are worth measuring. `gpu` is None where there is none."""
    return settings.placement == "fastest" or (gpu is not None and (clock.virtual is not None or not is_stand_in(gpu)))


def measures_speed(settings: Settings, gpu: Any) -> bool:
    """Whether whole programs are placed by this machine's speed."""
    return settings.fallback != "error" and settings.placement in ("auto", "fastest") and has_speeds(settings, gpu)
