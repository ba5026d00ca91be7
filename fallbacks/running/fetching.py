"""Brings a call's arguments from the other device, where JAX would wait for them without letting Python run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend import hardware
from metalsafe.backend.target import Target
from metalsafe.compat.arrays import devices_of, placement_of, whole_on
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.reports.choices import CPU, Side


@dataclasses.dataclass(frozen=True)
class Fetching:
    """An observer that never ends. A GPU's array keeps its host copy, so a constant one crosses only once."""

    side: Side
    target: Target

    def is_needed(self, arguments: Sequence[Any]) -> bool:
        """Whether calls with arguments that are placed as these must stay out of JAX's C++ dispatch.

        The CPU's results soon arrive by themselves, except beside a stand-in, where its programs may call Python.
        """
        is_plain = not (hardware.is_stand_in(self.target.gpu) or jax.config.jax_transfer_guard_device_to_device)
        return not (is_plain and self.side != CPU) and bool(self._foreign(arguments))

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        if not (foreign := self._foreign(arguments)):
            return run(program, arguments)
        arguments = list(arguments)
        with jax.transfer_guard("allow"):
            for index in foreign:
                if not (array := arguments[index]).is_deleted():  # the call itself reports a deleted one
                    is_fetched = self.side == CPU and whole_on(array) and not array.weak_type
                    arguments[index] = np.asarray(array) if is_fetched else array.block_until_ready()
            return run(program, arguments)

    def _foreign(self, arguments: Sequence[Any]) -> list[int]:
        other = self.target.gpu if self.side == CPU else self.target.cpu
        return [index for index, argument in enumerate(arguments) if other in devices_of(placement_of(argument)[0])]
