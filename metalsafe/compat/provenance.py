"""Remembers who lowered each module, so that the last check can tell one that went round metalsafe."""

import contextlib
import contextvars
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any


class Origin(enum.Enum):
    OURS = enum.auto()  # metalsafe wrote it
    LEFT = enum.auto()  # metalsafe saw the program, and left it to JAX
    UNSEEN = enum.auto()


_origins: "weakref.WeakKeyDictionary[Any, Origin]" = weakref.WeakKeyDictionary()
_vouching = contextvars.ContextVar("vouching", default=False)


@contextlib.contextmanager
def vouching() -> Iterator[None]:
    """What is lowered or compiled in here needs no further check."""
    token = _vouching.set(True)
    try:
        yield
    finally:
        _vouching.reset(token)


def is_vouched_for() -> bool:
    return _vouching.get()


def lowered(origin: Origin, lower: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Calls one of JAX's functions that give a lowering, and notes the origin of its module."""
    with vouching():
        lowering = lower(*arguments, **options)
    note(lowering.stablehlo(), origin)
    return lowering


def note(module: Any, origin: Origin) -> None:
    _origins[module] = origin


def origin_of(module: Any) -> Origin:
    return Origin.UNSEEN if isinstance(module, str | bytes) else _origins.get(module, Origin.UNSEEN)
