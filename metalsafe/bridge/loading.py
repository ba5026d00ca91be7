"""Puts the bridge's table in place of the plugin's own, at the moment when JAX loads its plugins."""

from collections.abc import Callable
from typing import Any

from metalsafe import settings
from metalsafe.bridge import table, trial
from metalsafe.compat import bridging, patches
from metalsafe.system.plugins import BRIDGE

_PLATFORM = BRIDGE.plugin.platform
_ONCE_LOADED = ("bridge_shardy", "bridge_older_shardy", "bridge_copy", "bridge_layouts")

_needs_trial = True
_failure: str | None = None


def install(is_wanted: Callable[[], bool], on_failure: Callable[[str], None]) -> None:
    """Nothing is tried or loaded until JAX starts its backends, and then only if the GPU `is_wanted`.

    `on_failure` gets the cause if the bridge cannot be used, and must make JAX start without the plugin.
    """

    def fail(cause: str) -> None:
        global _failure
        _failure = cause
        on_failure(cause)

    def before_loading() -> None:
        if is_wanted() and _needs_trial and (cause := trial.verdict(settings.current()).failure):
            fail(cause)

    def table_for(library: str) -> Any:
        if _failure or not is_wanted():
            return None
        try:
            capsule = table.capsule_for(library)
        except table.Unbridgeable as error:
            fail(str(error))
            return None
        for name in _ONCE_LOADED:
            patches.apply(name, _PLATFORM)
        return capsule

    if moved := bridging.missing():
        if is_wanted():
            fail(f"this JAX has moved {moved}")
        return
    patches.apply("bridge_trial", before_loading)
    patches.apply("bridge_table", _PLATFORM, table_for)


def skip_trial() -> None:
    """For the process that is the trial."""
    global _needs_trial
    _needs_trial = False


def failure() -> str | None:
    """Why this process does without the bridge, if it has had to."""
    return _failure
