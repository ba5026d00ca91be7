"""Brings a call's arguments from the other device, so that one which is passed again and again crosses only once."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.backend import hardware
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import fetch
from metalsafe.compat.arrays import devices_of, placement_of, put, relabel, sharding_of
from metalsafe.compat.keys import is_key, wrap_keys
from metalsafe.dispatch.executable import stored_array

_FEW_ARRAYS, _FEW_BYTES = 4, 1 << 18  # copying these to the GPU on each call costs less than a call from Python


class Fetching:
    """JAX's own copy would wait for the other device without letting Python run."""

    def __init__(self, device: Any, target: Target, donated: Sequence[bool]) -> None:
        self._here, self._donated = device, donated
        self._other = target.gpu if device is target.cpu else target.cpu
        # The CPU's results arrive without Python's help, except beside a stand-in, which may slow them from Python.
        self._jax_may_copy = device is target.gpu and not hardware.is_stand_in(device)
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by position: the latest argument, and its copy

    def is_needed(self, arguments: Sequence[Any]) -> bool:
        """Whether calls with arguments that are placed as these must stay out of JAX's C++ dispatch."""
        foreign = self._foreign(arguments)
        if not foreign or not self._jax_may_copy or any(self._donated[index] for index in foreign):
            return bool(foreign)
        is_little = (
            len(foreign) <= _FEW_ARRAYS and sum(stored_array(arguments[i]).nbytes for i in foreign) <= _FEW_BYTES
        )
        is_free = not any(placement_of(arguments[index])[1] for index in foreign)
        return not (is_little and is_free) or bool(jax.config.jax_transfer_guard_device_to_device)

    def here(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not (foreign := self._foreign(arguments)):
            return arguments
        arguments = list(arguments)
        for index in foreign:
            arguments[index] = self._copy(index, arguments[index])
        return arguments

    def _foreign(self, arguments: Sequence[Any]) -> list[int]:
        return [index for index, x in enumerate(arguments) if self._other in devices_of(placement_of(x)[0])]

    def _copy(self, index: int, array: Any) -> Any:
        if not array.is_deleted() and (kept := self._copies.get(index)) and kept[0]() is array:
            return kept[1]
        copy = copy_on(self._here, array)
        if not self._donated[index]:
            copies = self._copies
            copies[index] = weakref.ref(array, lambda _: copies.pop(index, None)), copy
        return copy


def copy_on(device: Any, array: Any, *, shares_nothing: bool = False) -> Any:
    """By way of the host, because a copy within the GPU would be one more program."""
    stored = stored_array(array)
    with jax.transfer_guard("allow"):
        copy = put(fetch(stored).copy() if shares_nothing else fetch(stored), device)
    copy = relabel(copy, copy.aval.update(weak_type=stored.aval.weak_type), sharding_of(device), False)
    return wrap_keys(copy, array.dtype) if is_key(array.dtype) else copy
