"""Turns metalsafe on once a script has imported JAX. metalsafe.pth calls `start` when METALSAFE is set.

It runs in every Python process that has the variable, so it imports next to nothing.
"""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ON, OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def switch_is_on() -> bool:
    value = os.environ.get("METALSAFE", "").strip().lower()
    if value not in ON + OFF:
        raise ValueError(f"METALSAFE={os.environ['METALSAFE']!r} is not valid: use 1 for on or 0 for off")
    return value in ON


def start() -> None:
    if os.environ.get("METALSAFE", "").strip().lower() not in OFF:
        after_importing_jax(_enable)


def _enable() -> None:
    if switch_is_on():
        import metalsafe.dispatch.hook

        metalsafe.dispatch.hook.enable()


def after_importing_jax(action: Callable[[], None]) -> None:
    """Calls `action` now if JAX is imported, and otherwise as the last step of importing it."""
    if "jax" in sys.modules and not _WATCHER.importing:
        action()
        return
    if action not in _WATCHER.actions:
        _WATCHER.actions.append(action)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class _Watcher:
    """A finder that lets the others find JAX, and adds the actions to the loader that they give."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []
        self.importing = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "jax":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        _WATCHER.importing = True
        try:
            self.loader.exec_module(module)
        finally:
            _WATCHER.importing = False
        while _WATCHER.actions:
            _WATCHER.actions[0]()
            del _WATCHER.actions[0]  # only after it succeeds, so that a second import does not run unprotected
        sys.meta_path.remove(_WATCHER)


_WATCHER = _Watcher()
