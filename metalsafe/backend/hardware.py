"""Tells a real Apple GPU from a stand-in, whose timings mean nothing."""

import sys
from typing import Any

from metalsafe.settings import Settings


def is_stand_in(device: Any) -> bool:
    """An emulator can pass for a Mac in all but the system that Python was built for and the kind of its device."""
    return sys.platform != "darwin" or device.device_kind == "cpu"


def measures_speed(settings: Settings, gpu: Any) -> bool:
    """Whether whole programs are placed by this machine's speed. `gpu` is None where there is none."""
    is_real = gpu is not None and not is_stand_in(gpu)
    return settings.fallback != "error" and (
        settings.placement == "fastest" or (settings.placement == "auto" and is_real)
    )
