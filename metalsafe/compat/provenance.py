"""Remembers who lowered each module, so that the last check can tell one that went round metalsafe."""

import contextlib
import contextvars
import enum
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from metalsafe.compat import names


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
    note(lowering.compiler_ir("stablehlo"), origin)
    return lowering


def note(module: Any, origin: Origin) -> None:
    if _origins.get(module) is not Origin.OURS:  # JAX caches modules, so one that needed no repair can come by again
        _origins[module] = origin


def origin_of(module: Any) -> Origin:
    return _origins.get(module, Origin.UNSEEN) if isinstance(module, names.ir.Module) else Origin.UNSEEN


def symbols_of(module: Any) -> list[str]:
    """The name of a module and those of its functions. A module that is given as text or bytes has none."""
    if not isinstance(module, names.ir.Module):
        return []
    tables = [operation.attributes for operation in (module.operation, *module.body.operations)]
    return [str(table["sym_name"]).strip('"') for table in tables if "sym_name" in table]
