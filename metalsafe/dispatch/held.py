"""A replaceable program in the shape of JAX's own executable."""

import functools
from collections.abc import Sequence
from typing import Any

from metalsafe.compat.lowering import python_call
from metalsafe.fallbacks.running.replaceable import Replaceable


def _unsafe_call(executable: Any, arguments: Sequence[Any]) -> Any:
    return executable.unsafe_call(*arguments)


def _call(executable: Any, arguments: Sequence[Any]) -> Any:
    return executable.call(*arguments)


class HeldExecutable:
    """Passes for the executable that it holds, so that JAX's C++ dispatch takes that over once nothing watches it."""

    def __init__(self, held: Replaceable[Any]) -> None:
        self._held = held

    def __getattr__(self, name: str) -> Any:
        return getattr(self._held.program, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._held.program.__class__

    @property
    def unsafe_call(self) -> Any:
        if self._held.is_watched:
            return lambda *arguments: self._held.call(_unsafe_call, arguments)
        return self._held.program.unsafe_call

    def call(self, *arguments: Any) -> Any:
        return self._held.call(_call, arguments)

    def create_cpp_call(self, *description: Any) -> Any:
        held, slow = self._held, python_call(self, *description)
        settled = functools.cache(lambda: held.program.create_cpp_call(*description) or slow)
        return lambda *arguments, **named: (slow if held.is_watched else settled())(*arguments, **named)


class WithoutConstants:
    """A plan in the place of an executable to which JAX passes some constants first."""

    def __init__(self, plan: Any, skipped: int) -> None:
        self._plan, self._skipped = plan, skipped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def unsafe_call(self, *arguments: Any) -> Any:
        return self._plan.unsafe_call(*arguments[self._skipped :])

    def call(self, *arguments: Any) -> Any:
        return self._plan.call(*arguments[self._skipped :])
