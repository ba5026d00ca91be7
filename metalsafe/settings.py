"""The settings, from the environment and from `configure`. This module imports no JAX."""

import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CHOICES = {
    "placement": ("auto", "fastest", "gpu", "cpu"),
    "fallback": ("warn", "quiet", "error"),
    "guard": ("remember", "probe", "off"),
    "float64": ("cpu", "float32"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    placement: str = "auto"
    fallback: str = "warn"
    guard: str = "remember"
    float64: str = "cpu"
    disable: frozenset[str] = frozenset()
    report: str | None = None
    cache_dir: Path | None = None
    probe_timeout: float = 60.0


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
_current: Settings | None = None


def current() -> Settings:
    """The settings in force. The environment is read when they are first needed."""
    global _current
    if _current is None:
        _current = from_environment()
    return _current


def use(settings: Settings) -> None:
    global _current
    _current = settings


def from_environment() -> Settings:
    given = {name: os.environ.get(variable(name), "").strip() for name in NAMES}
    return Settings(**{name: _parse(name, text, variable(name)) for name, text in given.items() if text})


def changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    if unknown := sorted(changes.keys() - NAMES):
        raise TypeError(f"{unknown[0]!r} is not a setting: use {_either(NAMES)}")
    return dataclasses.replace(settings, **{name: _parse(name, value, name) for name, value in changes.items()})


def variable(name: str) -> str:
    return f"METALSAFE_{name.upper()}"


def _parse(name: str, value: Any, label: str) -> Any:
    def invalid(good: str) -> ValueError:
        return ValueError(f"{label}={value!r} is not valid: use {good}")

    if name in CHOICES:
        if not isinstance(value, str) or value.lower() not in CHOICES[name]:
            raise invalid(_either(CHOICES[name]))
        return value.lower()
    if name == "disable":
        names = value.replace(",", " ").split() if isinstance(value, str) else value or ()
        names = list(names) if isinstance(names, Iterable) else [None]
        if not all(isinstance(item, str) for item in names):
            raise invalid("names of rules or groups, separated by commas")
        return frozenset(names)
    if name == "probe_timeout":
        try:
            seconds = float(value)
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds <= 86400:
            raise invalid("a number of seconds, above 0 and up to 86400")
        return seconds
    if value is None or (name == "report" and value in ("off", "0", False)):
        return None
    if name == "report" and value == "stderr":
        return value
    if not isinstance(value, str | os.PathLike) or (name == "report" and not str(value).lower().endswith(".json")):
        raise invalid("off, stderr or a path that ends in .json" if name == "report" else "the path of a folder")
    path = Path(value).expanduser().absolute()  # the script may change its folder before the path is used
    return str(path) if name == "report" else path


def _either(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}"
