"""Puts the guard around one GPU program's compilation and first run."""

from collections.abc import Callable, Sequence
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.guard import watch
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason


class Guard:
    """`reroute` gives the compiled plan that avoids some operations, and `to_host` a call's inputs as NumPy arrays."""

    def __init__(
        self, code: GpuCode, reroute: Callable[[dict[Op, Reason]], Any], to_host: Callable[[Sequence[Any]], list[Any]]
    ) -> None:
        self._code, self._reroute, self._to_host = code, reroute, to_host

    def compile(self, compile_here: Callable[[], Any]) -> Replaceable[Any]:
        try:
            program = watch.compiled(self._code, compile_here)
        except watch.Rerouted as rerouted:
            return Replaceable(self._reroute(rerouted.avoid))
        return Replaceable(program, self if self._code.target.store else None)

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        try:
            results = watch.first_run(self._code, lambda: run(program, arguments), lambda: self._to_host(arguments))
        except watch.Rerouted as rerouted:
            avoid = rerouted.avoid
        else:
            held.settle(program)
            return results
        return run(held.swap(program, lambda: self._reroute(avoid)), arguments)
