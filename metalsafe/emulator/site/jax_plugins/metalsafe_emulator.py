"""Gives child processes the stand-in, by the route that JAX uses to find the real plugin."""

import json
import os

from jax._src import xla_bridge


def initialize() -> None:
    from metalsafe.emulator import device

    if device.SETTINGS in os.environ and device.NAME not in xla_bridge._backend_factories:
        device.install(**json.loads(os.environ[device.SETTINGS]))
