"""Brings a call's arguments from the other device, so that one which is passed again and again crosses only once."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from metalsafe.backend import copies, hardware
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import fetch
from metalsafe.compat.arrays import placement_of, put, relabel
from metalsafe.compat.keys import is_key, wrap_keys
from metalsafe.compat.names import ArrayImpl
from metalsafe.dispatch.executable import stored_array

_FEW_ARRAYS, _FEW_BYTES = 4, 1 << 18  # copying these to the GPU on each call costs less than a call from Python


class Fetching:
    """JAX's own copy would wait for the other device without letting Python run. `used` are the positions it reads."""

    def __init__(self, device: Any, target: Target, donated: Sequence[bool], used: Collection[int]) -> None:
        self._here, self._donated, self._used = device, donated, sorted(used)
        self._other = target.gpu if device is target.cpu else target.cpu
        # The CPU's results arrive without Python's help, except beside a stand-in, which may slow them from Python.
        self._jax_may_copy = device is target.gpu and not hardware.is_stand_in(device)
        self._copies: list[copies.Copy] = []  # of the latest call

    def is_needed(self, arguments: Sequence[Any]) -> bool:
        """Whether calls with arguments that are placed as these must stay out of JAX's C++ dispatch."""
        foreign = self._foreign(arguments)
        if not (0 < len(foreign) <= _FEW_ARRAYS and self._jax_may_copy) or any(self._donated[i] for i in foreign):
            return bool(foreign)
        is_little = sum(stored_array(arguments[index]).nbytes for index in foreign) <= _FEW_BYTES
        is_free = not any(placement_of(arguments[index])[1] for index in foreign)
        return not (is_little and is_free) or bool(jax.config.jax_transfer_guard_device_to_device)

    def here(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The copies stay until `end_call`, so that running the program again costs no second crossing."""
        arguments, claimed = list(arguments), []
        for index in self._foreign(arguments):
            array = arguments[index]
            stored = array if type(array) is ArrayImpl else stored_array(array)
            if self._donated[index] or stored.is_deleted():
                arguments[index] = copy_on(self._here, array)
                continue
            claimed.append(copy := copies.copy_of(stored))
            if (parts := copy.kept()) is None:
                parts = copy.parts = [copy_on(self._here, stored)]
            arguments[index] = parts[0] if stored is array else _typed_like(array, parts[0])
        self._copies = claimed
        return arguments

    def end_call(self) -> None:
        if self._copies:
            copies.settled(self._copies)

    def _foreign(self, arguments: Sequence[Any]) -> list[int]:
        # Thousands of arrays may share a few shardings, and only telling those apart by identity is quick.
        shardings = [getattr(arguments[index], "sharding", None) for index in self._used]
        kinds = dict(zip(map(id, shardings), shardings))
        foreign = {key for key, sharding in kinds.items() if sharding and self._other in sharding.device_set}
        return [index for index, sharding in zip(self._used, shardings) if id(sharding) in foreign] if foreign else []


def copy_on(device: Any, array: Any, *, shares_nothing: bool = False) -> Any:
    """By way of the host, because a copy within the GPU would be one more program."""
    stored = stored_array(array)
    with jax.transfer_guard("allow"):
        copy = put(fetch(stored).copy() if shares_nothing else fetch(stored), device)
    if stored.aval.weak_type:
        copy = relabel(copy, copy.aval.update(weak_type=True), copy.sharding, False)
    return _typed_like(array, copy)


def _typed_like(array: Any, stored: Any) -> Any:
    return wrap_keys(stored, array.dtype) if is_key(array.dtype) else stored
