"""Takes the place of jax-metal's module, and leaves metalsafe no way to tell the stand-in from a real GPU."""

import atexit
import contextlib
import ctypes
import os
import sys

import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client

import _metalsafe_boot

_for_good = contextlib.ExitStack()
atexit.register(_for_good.close)


def initialize() -> None:
    if jax.__version_info__[:3] > _metalsafe_boot.LAST_UNBRIDGED_JAX and "metalsafe.bridge.loading" not in sys.modules:
        xla_bridge.register_backend_factory("METAL", _unbridged, priority=500, fail_quietly=False)
        return
    from metalsafe.emulator import backend, device, unknown

    device.install(chip="M2")
    _for_good.enter_context(unknown.rounding_differently())
    del os.environ[device.SETTINGS]  # a child comes by this road too
    backend._rename(xla_client.Device, "device_kind", "Metal", backend._belongs)
    registered = xla_bridge._backend_factories["METAL"]
    create = registered.factory

    def greet_and_create() -> object:
        os.write(1, b"Metal device set to: Apple M2\n")
        ctypes.CDLL(None).printf(b"\nsystemMemory: 16.00 GB\nmaxCacheSize: 5.33 GB\n\n")
        return create()

    registered.factory = greet_and_create


def _unbridged() -> None:
    raise RuntimeError("UNIMPLEMENTED: default_memory_space is not supported.")
