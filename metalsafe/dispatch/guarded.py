"""A program that is all on the GPU: JAX's own lowering and executable, which the guard watches for one run."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metalsafe.backend.lowering import GpuCode
from metalsafe.compat.lowering import constant_arguments
from metalsafe.dispatch.executable import PlanExecutable, stored_array
from metalsafe.dispatch.held import HeldExecutable, WithoutConstants
from metalsafe.fallbacks.running.guarded import Guard
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason


class GuardedLowering:
    """If the guard finds the program at fault, `reroute` gives the plan that takes its place."""

    def __init__(self, lowering: Any, code: GpuCode, reroute: Callable[[dict[Op, Reason]], PlanExecutable]) -> None:
        skipped, dtypes = len(constant_arguments(lowering)), [value.dtype for value in code.block.inputs]

        def replacement(avoid: dict[Op, Reason]) -> Any:
            return WithoutConstants(reroute(avoid), skipped) if skipped else reroute(avoid)

        def to_host(arguments: Sequence[Any]) -> list[Any]:
            return [np.asarray(stored_array(x), dtype) for x, dtype in zip(arguments[skipped:], dtypes)]

        self._lowering, self._lock = lowering, threading.Lock()
        self._guard: Guard | None = Guard(code, replacement, to_host)
        self._executable: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowering, name)

    def compile(self, *options: Any, **named: Any) -> Any:
        with self._lock:
            if self._guard:
                held = self._guard.compile(lambda: self._lowering.compile(*options, **named))
                self._executable, self._guard = HeldExecutable(held), None
            return self._executable
