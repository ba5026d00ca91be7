"""The settings, from the environment and from `configure`. This module imports no JAX."""

import dataclasses
import math
import os
import re
import threading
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


@dataclasses.dataclass(eq=False)
class Change:
    """What one call of `configure` has set. Blocks in several threads can end in any order."""

    values: dict[str, Any]
    thread: threading.Thread
    is_block: bool = False


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
_OFF = ("off", "none", "no", "false", "0")

_lock = threading.RLock()
_start: Settings | None = None  # from the environment
_changes: list[Change] = []
_current: Settings | None = None


def current() -> Settings:
    """The settings in force. The environment is read when they are first needed."""
    global _start, _current
    if _current is None:
        with _lock:
            _start = _start or from_environment()
            _current = _current or _start
    return _current


def push(values: dict[str, Any]) -> Change:
    """Puts values from `parsed` in force."""
    global _current
    with _lock:
        _current = dataclasses.replace(current(), **values)
        _changes.append(change := Change(values, threading.current_thread()))
    return change


def end(block: Change) -> None:
    """Undoes a block, and what its own thread set inside it. Other blocks, and other threads' changes, stay."""
    global _current
    with _lock:
        if _start is not None and block in _changes:
            index = _changes.index(block)
            _changes[index:] = [x for x in _changes[index + 1 :] if x.is_block or x.thread is not block.thread]
            _current = dataclasses.replace(_start, **{k: v for change in _changes for k, v in change.values.items()})


def from_environment() -> Settings:
    given = {name: os.environ.get(variable(name), "").strip() for name in NAMES}
    return Settings(**{name: _parse(name, text, variable(name)) for name, text in given.items() if text})


def parsed(given: dict[str, Any]) -> dict[str, Any]:
    """The values for the arguments of `configure`."""
    if unknown := [name for name in given if name.lower() not in NAMES]:
        raise TypeError(f"{unknown[0]!r} is not a setting: use {_either(NAMES)}")
    return {name.lower(): _parse(name.lower(), value, name) for name, value in given.items()}


def variable(name: str) -> str:
    return f"METALSAFE_{name.upper()}"


def _parse(name: str, given: Any, label: str) -> Any:
    def invalid(good: str) -> ValueError:
        return ValueError(f"{label}={given!r} is not valid: use {good}")

    value = _unquoted(given) if isinstance(given, str) else given
    word = str(value).lower() if isinstance(value, str | bool | None) else None
    if name in CHOICES:
        # For `fallback` and `float64`, none could mean the default or its opposite.
        word = "off" if name == "guard" and word in _OFF else "auto" if name == "placement" and word == "none" else word
        if word not in CHOICES[name]:
            raise invalid(_either(CHOICES[name]))
        return word
    if name == "disable":
        items = [] if word in _OFF else [value] if isinstance(value, str) else value
        items = list(items) if isinstance(items, Iterable) else [None]
        if not all(isinstance(item, str) for item in items):
            raise invalid("names of rules or groups, separated by commas")
        return frozenset(re.findall(r"[^\s,;'\"\[\]]+", " ".join(items).lower().replace("-", "_"))) - {"none"}
    if name == "probe_timeout":
        try:
            seconds = math.nan if isinstance(value, bool) else float(word.removesuffix("s") if word else value)
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds <= 86400:
            raise invalid("a number of seconds, above 0 and up to 86400")
        return seconds
    if word in ("none", "") or (name == "report" and (word in _OFF or value == 0)):
        return None
    if name == "report" and word == "stderr":
        return word
    if not isinstance(value, str | os.PathLike) or (name == "report" and not str(value).lower().endswith(".json")):
        raise invalid("off, stderr or a path that ends in .json" if name == "report" else "the path of a folder")
    path = Path(value).expanduser().absolute()  # the script may change its folder before the path is used
    return str(path) if name == "report" else path


def _unquoted(text: str) -> str:
    """A notebook's `%env` and some .env files keep the quotes."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _either(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}"
