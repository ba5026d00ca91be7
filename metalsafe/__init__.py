"""Runs JAX on a Mac's GPU with the same result as on the CPU.

    @metalsafe.jit
    def step(x): ...

Only the names in `__all__` are public. They load on first use, so that `metalsafe doctor` works where JAX cannot start.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

import _metalsafe_boot
from metalsafe.errors import FallbackError, FallbackWarning
from metalsafe.system import installation

if TYPE_CHECKING:
    from metalsafe.api import configure, explain, jit, on_cpu, scan
    from metalsafe.dispatch.hook import disable, enable
    from metalsafe.reports.report import Report
    from metalsafe.reports.stats import stats, summary
    from metalsafe.rewrites.rules.library import rule

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Report",
    "configure",
    "disable",
    "enable",
    "explain",
    "jit",
    "on_cpu",
    "rule",
    "scan",
    "stats",
    "summary",
]
_MODULES = {
    "disable": "dispatch.hook",
    "enable": "dispatch.hook",
    "Report": "reports.report",
    "rule": "rewrites.rules.library",
    "stats": "reports.stats",
    "summary": "reports.stats",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'metalsafe' has no attribute {name!r}")
    importlib.import_module("jax")  # first, since under METALSAFE=1 its import ends by importing modules of ours
    globals()[name] = found = getattr(importlib.import_module(f"metalsafe.{_MODULES.get(name, 'api')}"), name)
    return found


def __dir__() -> list[str]:
    return list(__all__)


def _start() -> None:
    """Beside a plugin the import is enough, since a script makes its inputs before it first uses metalsafe."""
    importlib.import_module("metalsafe.compat.jax_mps").watch()
    lacks_cpu = _metalsafe_boot.switch_is_off() and os.environ.get("JAX_PLATFORMS")  # our own children may
    if _metalsafe_boot.switch_is_on() or installation.has_real_plugin() or lacks_cpu:
        importlib.import_module("metalsafe.dispatch.hook").install()


_metalsafe_boot.after_importing_jax(_start)
