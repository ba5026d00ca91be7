"""Puts the guard around one GPU program's compilation and first run."""

from collections.abc import Callable, Sequence
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.fallbacks.running.replaceable import Replaceable, Run
from metalsafe.guard import watch
from metalsafe.ir.nodes import Op
from metalsafe.reasons import Reason


class Guard:
    """`reroute` gives the compiled plan that avoids some operations, and `to_host` a call's inputs as NumPy arrays.

    `first_call` makes the watched call, and must leave the arguments whole if that fails.
    """

    def __init__(
        self,
        code: GpuCode,
        reroute: Callable[[dict[Op, Reason]], Any],
        to_host: Callable[[Sequence[Any]], list[Any]],
        first_call: Callable[[Run, Any, Sequence[Any]], Any] = lambda run, program, arguments: run(program, arguments),
    ) -> None:
        self._reroute, self._to_host, self._first_call = reroute, to_host, first_call
        self._watch = watch.Watch(code, code.target.store) if code.target.store else None

    def compile(self, compile_here: Callable[[], Any]) -> Replaceable[Any]:
        if self._watch is None:
            return Replaceable(compile_here())
        try:
            program = self._watch.compile(compile_here)
        except watch.Rerouted as rerouted:
            return Replaceable(self._reroute(rerouted.avoid))
        return Replaceable(program, self)

    def observe(self, held: Replaceable[Any], program: Any, run: Run, arguments: Sequence[Any]) -> Any:
        assert self._watch is not None
        try:
            results = self._watch.first_run(
                lambda: self._first_call(run, program, arguments), lambda: self._to_host(arguments)
            )
        except watch.Rerouted as rerouted:
            avoid = rerouted.avoid
        else:
            held.settle(program)
            return results
        return run(held.swap(program, lambda: self._reroute(avoid)), arguments)
