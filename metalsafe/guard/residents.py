"""Bounds how many compiled GPU programs exist at once, since macOS keeps much memory for each."""

import threading
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from metalsafe.guard.lifecycle import Lifecycle

FIRST_LIMIT, LAST_LIMIT = 128, 1024
_lock = threading.Lock()
_programs: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()
_needed_again = 0


def add(program: "Lifecycle", *, was_released: bool) -> None:
    """Each program that is needed again raises the limit, or a cycle of many would compile on every call."""
    global _needed_again
    with _lock:
        _needed_again += was_released
        excess = len(_programs) + 1 - min(FIRST_LIMIT + _needed_again, LAST_LIMIT)
        oldest = sorted(_programs, key=lambda x: x.schedule.last_seen)[:excess] if excess > 0 else []
        _programs.difference_update([old for old in oldest if old.release()])
        _programs.add(program)


def remove(program: "Lifecycle") -> None:
    with _lock:
        _programs.discard(program)


def all_programs() -> "list[Lifecycle]":
    with _lock:
        return list(_programs)
