"""Brings a call's arguments from the other device, so that one which is passed again and again crosses only once."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend import hardware
from metalsafe.backend.target import Target
from metalsafe.compat.arrays import devices_of, placement_of, put, relabel, sharding_of, whole_on
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.reports.choices import CPU, Side

_FEW_ARRAYS, _FEW_BYTES = 4, 1 << 18  # copying these to the GPU on each call costs less than a call from Python


class Fetching:
    """An observer that never ends. JAX's own copy would wait for the other device without letting Python run."""

    def __init__(self, side: Side, target: Target, donated: Sequence[bool], sizes: Sequence[int] = ()) -> None:
        """Only the GPU's side needs the arguments' `sizes`."""
        self._target, self._donated, self._sizes = target, donated, sizes
        self._here, self._other = (target.cpu, target.gpu) if side == CPU else (target.gpu, target.cpu)
        self._copies: dict[int, tuple[weakref.ref[Any], Any]] = {}  # by position: the latest argument, and its copy

    def is_needed(self, arguments: Sequence[Any]) -> bool:
        """Whether calls with arguments that are placed as these must stay out of JAX's C++ dispatch."""
        foreign = self._foreign(arguments)
        # The CPU's results arrive without Python's help, except beside a stand-in, which may slow them from Python.
        if not foreign or self._here is self._target.cpu or hardware.is_stand_in(self._target.gpu):
            return bool(foreign)
        is_little = len(foreign) <= _FEW_ARRAYS and sum(self._sizes[index] for index in foreign) <= _FEW_BYTES
        return not is_little or bool(jax.config.jax_transfer_guard_device_to_device)

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        if not (foreign := self._foreign(arguments)):
            return run(program, arguments)
        arguments = list(arguments)
        with jax.transfer_guard("allow"):
            for index in foreign:
                if not arguments[index].is_deleted():  # the call itself reports a deleted one
                    arguments[index] = self._copy(index, arguments[index])
            return run(program, arguments)

    def _foreign(self, arguments: Sequence[Any]) -> list[int]:
        return [index for index, x in enumerate(arguments) if self._other in devices_of(placement_of(x)[0])]

    def _copy(self, index: int, array: Any) -> Any:
        if not whole_on(array) or placement_of(array)[1]:  # JAX moves keys itself, and decides on a committed array
            return array.block_until_ready()
        if (kept := self._copies.get(index)) and kept[0]() is array:
            return kept[1]
        copy = relabel(put(np.asarray(array), self._here), array.aval, sharding_of(self._here), False)
        if not self._donated[index]:
            copies = self._copies
            copies[index] = weakref.ref(array, lambda _: copies.pop(index, None)), copy
        return copy
