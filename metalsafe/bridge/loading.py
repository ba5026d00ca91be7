"""Puts the bridge's table in place of the plugin's own, when JAX has found its plugins."""

from collections.abc import Callable
from typing import Any

from metalsafe import settings
from metalsafe.bridge import table, trial
from metalsafe.compat import backends, patches
from metalsafe.system.plugins import BRIDGE

_PLATFORM = BRIDGE.plugin.platform
_ONCE_LOADED = ("bridge_shardy", "bridge_older_shardy", "bridge_copy", "bridge_layouts")

_held: dict[str, Callable[[Any], Any]] = {}  # the plugin's file, and what registers a table in its name
_needs_trial = True
_failure: str | None = None


def hold_back() -> None:
    """Keeps the plugin from registering itself, so that it is neither tried nor loaded before `load`."""
    patches.apply("bridge_table", _PLATFORM, _held.__setitem__)


def load() -> str | None:
    """Registers the plugin behind the bridge, or gives the cause if that cannot be used."""
    global _failure
    _failure = (_needs_trial and trial.verdict(settings.current()).failure) or _register()
    return _failure


def _register() -> str | None:
    for library, register in _held.items():
        if _PLATFORM not in backends.registered():
            try:
                register(table.capsule_for(library))
            except (table.Unbridgeable, RuntimeError) as error:
                return str(error)
        for name in _ONCE_LOADED:
            patches.apply(name, _PLATFORM)
    return None


def skip_trial() -> None:
    """For the process that is the trial."""
    global _needs_trial
    _needs_trial = False


def failure() -> str | None:
    """Why this process does without the bridge, if it has had to."""
    return _failure
