"""Gives a program that is all on the GPU the cost analysis that the plugins lack."""

from collections.abc import Callable
from typing import Any

from metalsafe.compat.analysis import as_compiled, cost_of


class AnalysedLowering:
    def __init__(self, lowering: Any) -> None:
        self._lowering = lowering

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowering, name)

    def cost_analysis(self) -> dict[str, float]:
        return cost_of([self._lowering])

    def compile(self, *options: Any, **named: Any) -> Any:
        return _AnalysedExecutable(self._lowering.compile(*options, **named), self.cost_analysis)


class _AnalysedExecutable:
    """Passes for the executable, so that JAX's C++ dispatch takes that."""

    def __init__(self, executable: Any, analyse: Callable[[], dict[str, float]]) -> None:
        self._executable, self._analyse = executable, analyse

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._executable.__class__

    def cost_analysis(self) -> Any:
        return as_compiled(self._analyse())
