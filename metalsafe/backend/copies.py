"""The one further copy that an array may have, on the device where it does not live. All programs share it.

A copy lasts while the array does, and while it is among the arguments of some program's latest call.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from metalsafe.backend import memory
from metalsafe.compat import patches
from metalsafe.compat.arrays import SMALL_BYTES
from metalsafe.reports.holdings import COPIED

BUDGET = 1 / 8  # of the machine's memory, for all copies together
# No lock guards these, since an array may die on any thread at any time. The worst that a race does is a second copy.
_copies: "weakref.WeakValueDictionary[int, Copy]" = weakref.WeakValueDictionary()  # by the id of the array
_needs: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # of programs that leave less room
_calls = itertools.count(1)


class Copy:
    __slots__ = ("__weakref__", "last_call", "original", "parts")

    def __init__(self, array: Any) -> None:
        self.original = weakref.ref(array, functools.partial(_forget, id(array)))
        self.parts: Sequence[Any] | None = None  # the arrays on the other device
        self.last_call = 0

    def kept(self) -> Sequence[Any] | None:
        """`jax.live_arrays` shows the copies too, so someone may have deleted one."""
        parts = self.parts
        return parts if parts and not parts[-1].is_deleted() and not parts[0].is_deleted() else None

    def drop(self, copied: dict[int, int] = COPIED) -> None:  # the default outlives the module's names at exit
        self.parts = None
        copied.pop(id(self), None)

    __del__ = drop


def copy_of(array: Any) -> Copy:
    """The place for a live array's copy. Whoever finds it empty fills it."""
    if (copy := _copies.get(id(array))) is None:
        _watch_changes()
        copy = _copies[id(array)] = Copy(array)
    return copy


def settled(copies: list[Copy]) -> list[Copy]:
    """Ends a call that used these. The program keeps what this gives until its next call."""
    call, has_grown = next(_calls), False
    for copy in copies:
        if id(copy) not in COPIED and (parts := copy.parts):
            size = sum(part.nbytes for part in parts)
            if size > SMALL_BYTES and copy.last_call in (0, call):
                copy.drop()  # most arrays cross only once, such as a batch
            else:
                COPIED[id(copy)], has_grown = size, True
        copy.last_call = call
    if has_grown:
        _trim()
    return copies


def make_room(program: Any, need: int) -> None:
    """Leaves so many bytes of the GPU's memory to a program, for as long as it exists."""
    if need > memory.gpu_bytes() - BUDGET * memory.installed_bytes():
        _needs[program] = need
        _trim()


def _trim() -> None:
    room = min(BUDGET * memory.installed_bytes(), memory.gpu_bytes() - max(_needs.values(), default=0))
    if (excess := sum(list(COPIED.values())) - max(room, 0)) > 0:
        copies = filter(None, [reference() for reference in _copies.valuerefs()])
        for copy in sorted(copies, key=lambda copy: copy.last_call):
            if excess > 0 and (size := COPIED.get(id(copy))):
                excess -= size
                copy.drop()


def _forget(key: int, _: Any = None) -> None:
    if copy := _copies.pop(key, None):
        copy.drop()


@functools.cache
def _watch_changes() -> None:
    for name in ("array_deleted", "array_replaced"):
        patches.apply(name, lambda array: _forget(id(array)))
