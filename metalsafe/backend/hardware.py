"""Tells a real Apple GPU from a stand-in, whose timings mean nothing."""

import sys
from typing import Any


def is_stand_in(device: Any) -> bool:
    """An emulator can pass for a Mac in all but the system that Python was built for and the kind of its device."""
    return sys.platform != "darwin" or device.device_kind == "cpu"
