"""A program that is all on the GPU: JAX's own lowering and executable, which the guard watches for one run."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from metalsafe import jax_private
from metalsafe.fallbacks.code import GpuCode
from metalsafe.fallbacks.executable import PlanExecutable, stored_array
from metalsafe.guard import guard
from metalsafe.ir import Op


class GuardedLowering:
    """If the guard finds the program at fault, `reroute` gives the plan that takes its place."""

    def __init__(self, lowering: Any, code: GpuCode, reroute: Callable[[dict[Op, str]], PlanExecutable]) -> None:
        self.lowering = lowering
        self.watch: tuple[GpuCode, Callable[[dict[Op, str]], PlanExecutable]] | None = code, reroute
        self.instead: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lowering, name)

    def compile(self, *options: Any, **named: Any) -> Any:
        watch = self.watch
        if self.instead or watch is None:
            return self.instead or self.lowering.compile(*options, **named)
        try:
            return _FirstRun(guard.compiled(watch[0], lambda: self.lowering.compile(*options, **named)), self)
        except guard.Rerouted as rerouted:
            return self.replace(watch[1](rerouted.avoid))

    def replace(self, plan: PlanExecutable) -> Any:
        skipped = len(jax_private.constant_arguments(self.lowering))
        self.instead, self.watch = _WithoutConstants(plan, skipped) if skipped else plan, None
        return self.instead


class _WithoutConstants:
    """A plan in the place of an executable to which JAX passes some constants first."""

    def __init__(self, plan: PlanExecutable, skipped: int) -> None:
        self._plan, self._skipped = plan, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def unsafe_call(self, *arguments: Any) -> Any:
        return self._plan.unsafe_call(*arguments[self._skipped :])

    def call(self, *arguments: Any) -> Any:
        return self._plan.call(*arguments[self._skipped :])


class _FirstRun:
    """Passes for the executable, since JAX decides after a function's first call whether C++ will make the others."""

    def __init__(self, executable: Any, owner: GuardedLowering) -> None:
        self._executable, self._owner = executable, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._executable)

    @property
    def unsafe_call(self) -> Any:
        if self._owner.watch or self._owner.instead:
            return functools.partial(self._run, "unsafe_call")
        return self._executable.unsafe_call

    def call(self, *arguments: Any) -> Any:
        return self._run("call", *arguments)

    def _run(self, method: str, *arguments: Any) -> Any:
        owner, watch = self._owner, self._owner.watch
        if watch is None:
            return getattr(owner.instead or self._executable, method)(*arguments)
        code, reroute = watch
        own = arguments[len(arguments) - len(code.block.inputs) :]

        def on_host() -> list[Any]:
            return [np.asarray(stored_array(x), value.dtype) for x, value in zip(own, code.block.inputs)]

        try:
            results = guard.first_run(code, lambda: getattr(self._executable, method)(*arguments), on_host)
        except guard.Rerouted as rerouted:
            return getattr(owner.replace(reroute(rerouted.avoid)), method)(*arguments)
        owner.watch = None
        return results

    def create_cpp_call(self, *description: Any) -> Any:
        owner, slow = self._owner, jax_private.python_call(self, *description)
        fast = self._executable.create_cpp_call(*description) or slow
        return lambda *arguments, **named: (slow if owner.watch or owner.instead else fast)(*arguments, **named)
