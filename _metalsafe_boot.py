"""Imports metalsafe once a script has imported JAX. The files that setup.py installs call `start`.

It runs in processes that may never import JAX, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all else here
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

LAST_UNBRIDGED_JAX = (0, 5, 0)
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "none")


def _switch() -> str:
    return os.environ.get("METALSAFE", "").strip().strip("'\"").lower()  # a notebook's %env keeps the quotes


def switch_is_on() -> bool:
    value = _switch()
    if value and value not in ON + OFF:
        raise ValueError(f"METALSAFE={os.environ['METALSAFE']!r} is not valid: use 1 for on or 0 for off")
    return value in ON


def switch_is_off() -> bool:
    """Whether the user has asked for the bare plugin. An unset variable is neither on nor off."""
    return _switch() in OFF


def start() -> None:
    """For a process that has METALSAFE set, or jax-metal installed."""
    if not switch_is_off():
        after_importing_jax(_import_metalsafe)


def _import_metalsafe() -> None:
    # Without the bridge, jax-metal would stop a later JAX in the first library that computes as it is imported.
    if switch_is_on() or sys.modules["jax"].__version_info__[:3] > LAST_UNBRIDGED_JAX:
        import metalsafe

        metalsafe._start()


def after_importing_jax(action: Callable[[], None]) -> None:
    after_importing("jax", action)


def after_importing(package: str, action: Callable[[], None]) -> None:
    """Calls `action` now if the package is imported, and otherwise as the last step of importing it."""
    watcher = _WATCHERS.setdefault(package, _Watcher(package))
    if package in sys.modules and not watcher.importing:
        action()
        return
    if action not in watcher.actions:
        watcher.actions.append(action)
    if watcher not in sys.meta_path:
        sys.meta_path.insert(0, watcher)


class _Watcher:
    """A finder that lets the others find a package, and adds the actions to the loader that they give."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.actions: list[Callable[[], None]] = []
        self.importing = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.package:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.watcher.importing = True
        try:
            self.loader.exec_module(module)
        finally:
            self.watcher.importing = False
        while self.watcher.actions:
            self.watcher.actions[0]()
            del self.watcher.actions[0]  # only after it succeeds, so that a second import does not run unprotected
        sys.meta_path.remove(self.watcher)


_WATCHERS: dict[str, _Watcher] = {}
