"""Runs a test of a maintained plugin only on a JAX that its wheel accepts. CI has one for each."""

import pytest

from metalsafe.emulator import wheels
from metalsafe.emulator.plugins import STAND_INS


def needs_wheel(plugin):
    reason = f"{plugin} needs jax{STAND_INS[plugin].wheel.jax}"
    return pytest.mark.skipif(not wheels.accepts_this_jax(plugin), reason=reason)


NEWEST = [pytest.param(name, marks=needs_wheel(name)) for name in STAND_INS if "==" not in name]
each_plugin = pytest.mark.parametrize("plugin", NEWEST)
