"""A program that is all on the GPU: JAX's own lowering and executable, which the guard watches for one run."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.lowering import GpuCode
from metalsafe.compat.arrays import put, relabel, sharding_of
from metalsafe.compat.keys import is_key, wrap_keys
from metalsafe.compat.lowering import can_donate, constant_arguments
from metalsafe.dispatch.executable import PlanExecutable, stored_array
from metalsafe.dispatch.held import HeldExecutable, WithoutConstants
from metalsafe.fallbacks.running.guarded import Guard
from metalsafe.fallbacks.running.replaceable import Run
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason


class GuardedLowering:
    """If the guard finds the program at fault, `reroute` gives the plan that takes its place."""

    def __init__(
        self,
        lowering: Any,
        code: GpuCode,
        reroute: Callable[[dict[Op, Reason]], PlanExecutable],
        donated: Sequence[bool] = (),
    ) -> None:
        skipped, dtypes = len(constant_arguments(lowering)), [value.dtype for value in code.block.inputs]

        def replacement(avoid: dict[Op, Reason]) -> Any:
            return WithoutConstants(reroute(avoid), skipped) if skipped else reroute(avoid)

        def to_host(arguments: Sequence[Any]) -> list[Any]:
            return [np.asarray(stored_array(x), dtype) for x, dtype in zip(arguments[skipped:], dtypes)]

        gpu = code.target.gpu
        given_up = [skipped + i for i, flag in enumerate(donated) if flag and can_donate(gpu.platform)]
        first_call = functools.partial(_sparing, given_up, gpu)
        self._lowering, self._lock = lowering, threading.Lock()
        self._guard: Guard | None = Guard(code, replacement, to_host, first_call)
        self._executable: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowering, name)

    def compile(self, *options: Any, **named: Any) -> Any:
        with self._lock:
            if self._guard:
                held = self._guard.compile(lambda: self._lowering.compile(*options, **named))
                self._executable, self._guard = HeldExecutable(held), None
            return self._executable


def _sparing(donated: Sequence[int], gpu: Any, run: Run, program: Any, arguments: Sequence[Any]) -> Any:
    """Donates copies, since a run that is refused may have used them up, and its replacement needs the originals."""
    originals = {index: arguments[index] for index in donated if isinstance(arguments[index], jax.Array)}
    if not originals or any(array.is_deleted() for array in originals.values()):  # JAX has its own error for that
        return run(program, arguments)
    copies = {index: _copy(array, gpu) for index, array in originals.items()}
    results = jax.block_until_ready(run(program, [copies.get(i, argument) for i, argument in enumerate(arguments)]))
    for index, copy in copies.items():
        if copy.is_deleted():
            originals[index].delete()
    return results


def _copy(array: Any, gpu: Any) -> Any:
    """By way of the host, because a copy within the GPU would be one more program."""
    with jax.transfer_guard("allow"):
        stored = stored_array(array)
        copy = relabel(put(np.array(stored), gpu), stored.aval, sharding_of(gpu), False)
    return wrap_keys(copy, array.dtype) if is_key(array.dtype) else copy
