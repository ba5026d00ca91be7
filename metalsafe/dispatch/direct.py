"""A program for one device: JAX's own lowering and executable, whose calls its C++ dispatch can make."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Datum
from metalsafe.compat.analysis import as_compiled, cost_of
from metalsafe.compat.fast_path import Function
from metalsafe.compat.lowering import can_donate, give_unnamed_results, python_call, used_arguments
from metalsafe.dispatch.executable import Executable, Lowering, Signature, memory_of, stored_array
from metalsafe.dispatch.fetching import Fetching, copy_on
from metalsafe.fallbacks.planning.candidates import Program
from metalsafe.guard.history import Avoid
from metalsafe.guard.lifecycle import Lifecycle
from metalsafe.guard.paired_call import CpuSide

FindFunction = Callable[[], Function | None]


class _Direct(Executable):
    """It passes for the executable that calls go to now."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner(), name)

    def inner(self) -> Any:
        raise NotImplementedError

    def for_cpp_dispatch(self, arguments: Sequence[Any], find_function: FindFunction) -> Any:
        """JAX's executable, if C++ may make all calls with such arguments from now on."""
        raise NotImplementedError

    def create_cpp_call(self, *description: Any) -> Any:
        """For `Compiled`, whose calls are counted here, so that it needs no timer."""
        slow, entries = (
            python_call(self, *description),
            functools.lru_cache(1)(lambda x: x.create_cpp_call(*description)),
        )

        def call(*arguments: Any, **named: Any) -> Any:
            executable = self.unwatched(jax.tree.leaves((arguments, named)))
            return ((executable and entries(executable)) or slow)(*arguments, **named)

        return call

    def unwatched(self, arguments: Sequence[Any]) -> Any:
        """JAX's executable, if it may make this one call."""
        raise NotImplementedError


class DeviceExecutable(_Direct):
    """Fetches arguments from the other device, and deletes donated ones wherever they are, as the CPU would."""

    def __init__(self, executable: Any, device: Any, target: Target, signature: Signature) -> None:
        super().__init__(signature)
        self._executable, self._device, self._donates = executable, device, can_donate(device.platform)
        self._fetching = Fetching(device, target, signature.donated, used_arguments(executable))

    def inner(self) -> Any:
        return self._executable

    def unsafe_call(self, *arguments: Any) -> Any:
        try:
            results = self._executable.unsafe_call(*self._fetching.here(arguments))
        finally:
            self.end_call()
        self.delete_donated(arguments)
        return results

    def end_call(self) -> None:
        self._fetching.end_call()

    def call_keeping(self, arguments: Sequence[Any]) -> Any:
        """Donates copies, since the run may have to be made again."""
        given = list(self._fetching.here(arguments))
        for index in self.donated if self._donates else ():
            if given[index] is arguments[index] and isinstance(given[index], jax.Array):
                given[index] = copy_on(self._device, given[index], shares_nothing=True)
        return self._executable.unsafe_call(*given)

    def unwatched(self, arguments: Sequence[Any]) -> Any:
        needs_python = (self.donated and not self._donates) or len(arguments) != len(self._signature.donated)
        return None if needs_python or self._fetching.is_needed(arguments) else self._executable

    def for_cpp_dispatch(self, arguments: Sequence[Any], find_function: FindFunction) -> Any:
        return self.unwatched(arguments)


class GuardedExecutable(Lifecycle, _Direct):
    """A program that is all on the GPU. `replace` gives the executable that takes its place if it must leave."""

    def __init__(
        self, program: Program, signature: Signature, lower: Callable[[], Any], replace: Callable[[Avoid], Any]
    ) -> None:
        assert program.code is not None and program.record is not None
        _Direct.__init__(self, signature)
        Lifecycle.__init__(self, program.code, program.record, program.stages[0], program.planner.mover)
        self._lower, self._replace, self._lowering = lower, replace, [lower()]  # until it is compiled
        self._refused: set[Any] = set()  # the functions for which JAX has been told to stay in Python

    def inner(self) -> Any:
        return self.program()

    def lowering(self) -> Any:
        return self._lowering[0] if self._lowering else self._lower()

    def compile_for_gpu(self) -> DeviceExecutable:
        target, lowering = self.code.target, self._lowering.pop() if self._lowering else self._lower()
        return DeviceExecutable(target.compile(lowering), target.gpu, target, self._signature)

    def replacement(self, avoid: Avoid, cpu: CpuSide | None) -> Any:
        return self._replace(avoid)

    def invoke(self, program: Any, arguments: Sequence[Any], *, donates: bool = True) -> Any:
        return program.unsafe_call(*arguments) if donates else program.call_keeping(arguments)

    def as_data(self, arrays: Sequence[Any], values: Sequence[Any]) -> Sequence[Datum]:
        return [self.mover.borrow(stored_array(array), value.dtype) for array, value in zip(arrays, values)]

    def unsafe_call(self, *arguments: Any) -> Any:
        if self.is_quiet:
            return self.guarded_call(arguments)
        self.meet_transfer_guard(arguments, self.mover.cpu)
        try:
            return self.finish(arguments, self.guarded_call(arguments))
        finally:
            if self.avoid is None and isinstance(program := self._program, DeviceExecutable):
                program.end_call()

    def compiled(self) -> "GuardedExecutable":
        self.program()
        return self

    def memory_analysis(self) -> Any:
        return memory_of(self.code.block)

    def cost_analysis(self) -> Any:
        return as_compiled(cost_of([self.lowering()]))

    def unwatched(self, arguments: Sequence[Any]) -> Any:
        program = self.settled if self.is_quiet else None
        if executable := isinstance(program, DeviceExecutable) and program.unwatched(arguments):
            self.schedule.count()
        return executable

    def for_cpp_dispatch(self, arguments: Sequence[Any], find_function: FindFunction) -> Any:
        program = self.settled
        executable = program.unwatched(arguments) if isinstance(program, DeviceExecutable) else None
        if executable is None or (function := find_function()) is None:
            return executable if self.avoid is not None else None
        if self.avoid is None and not self.schedule.may_leave_python():
            self._refused.add(function.key)
        elif function.key in self._refused:  # JAX must forget that, and will ask again after the next call
            self._refused.discard(function.key)
            function.recall()
        elif self.avoid is not None or self._leaves(function):
            return executable
        return None

    def _leaves(self, function: Function) -> bool:
        return function.can_be_recalled() and self.schedule.leave_python(function.key, function.recall)


class DirectLowering(Lowering):
    """Passes for JAX's lowering of a program for one device. The plugins have no cost analysis, so XLA makes that."""

    def __init__(self, lowering: Callable[[], Any], compile_once: Callable[[], Any]) -> None:
        super().__init__(compile_once)
        self._lowering = lowering

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lowering(), name)

    def cost_analysis(self) -> dict[str, float]:
        return cost_of([self._lowering()])


def on_the_cpu(lowering: Any, target: Target, signature: Signature) -> DirectLowering:
    def compile_once() -> DeviceExecutable:
        give_unnamed_results(executable := target.compile(lowering), target.cpu)
        return DeviceExecutable(executable, target.cpu, target, signature)

    return DirectLowering(lambda: lowering, compile_once)
