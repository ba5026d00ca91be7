"""Adds the stand-in GPU by the route that JAX uses to find a real plugin. That is how child processes get it."""

import os
import sys


def initialize() -> None:
    is_real = "METALSAFE_EMULATOR" not in os.environ or "METALSAFE_EMULATOR_GUEST" in os.environ
    if is_real and "metalsafe" not in sys.modules:
        return  # beside a real plugin, importing metalsafe would turn it on
    from metalsafe.emulator import backend, clock, device, settings

    chosen = settings.inherited()
    if chosen and chosen.depth != "runtime" and not backend.is_registered(chosen.platform):
        device.install(**chosen.options)
    clock.inherit()
