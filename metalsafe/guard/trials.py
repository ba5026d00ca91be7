"""Tries one block on the GPU, and says what went wrong."""

import enum
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.lowering import GpuCode, cpu_function, lower_for_cpu
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Mover
from metalsafe.compat.arrays import put
from metalsafe.compat.lowering import constant_arguments, runner
from metalsafe.guard import probe, rounding
from metalsafe.guard.comparison import differing
from metalsafe.guard.probe import Failure, Symptom, Unavailable
from metalsafe.guard.probe_child import is_refusal
from metalsafe.guard.shortening import shortened
from metalsafe.ir.nodes import Block

Arguments = Sequence[Any] | None  # None only compiles
_LOOP_SLOWDOWN = 50  # a long loop of small steps can be that much slower on a GPU than on the CPU, which is no hang
_SLOWDOWN = 10  # the same for a compilation, or for a run with its loops cut short
_PATIENCE_SECONDS = 5  # for a run that may well be long
_QUICK_SECONDS = 1  # a run that takes the CPU longer than this may rightly have outlasted that patience


class Depth(enum.Enum):
    HERE = enum.auto()  # in this process, with loops cut short; it must only not be refused
    BRIEF = enum.auto()  # in the child, with loops cut short and little patience; it must only live through it
    THOROUGH = enum.auto()  # the same, with the user's whole time limit
    UNCUT = enum.auto()  # in the child, as it is, with little patience
    VALUES = enum.auto()  # in the child, to its end; it must also give the CPU's values


class _Inconclusive(Exception):
    pass


class Trial:
    def __init__(self, code: GpuCode, depth: Depth) -> None:
        self._code, self._depth, self._target = code, depth, code.target
        self._mover, self._limit = Mover(code.target), code.target.settings.probe_timeout
        self._expected: list[Any] = []
        self._actual: list[Any] = []
        self._values_limit = self._limit
        self.is_inconclusive = False  # it did not fail, but it was not seen to end either

    @functools.cached_property
    def on_cpu(self) -> Callable[[Arguments], list[Any]]:
        return reference(self._code.block, self._target, self._depth)

    @functools.cached_property
    def _lowering(self) -> Any:
        return self._code.lower()

    @functools.cached_property
    def _cpu_lowering(self) -> Any:
        return lower_for_cpu(self._code.block, self._target.cpu, "metalsafe_reference")

    @functools.cached_property
    def cut(self) -> "Trial":
        """The trial that is run: this one, or that of the program with its loops cut short."""
        block = self._code.block if self._depth in (Depth.UNCUT, Depth.VALUES) else shortened(self._code.block)
        return self if block is self._code.block else Trial(GpuCode(block, self._target, self._code.name), self._depth)

    def failure(self, arguments: Arguments) -> Failure | None:
        try:
            if arguments is None:
                self._compile()
            elif self._depth is Depth.VALUES:
                self._compare(arguments)
            else:
                # What only the shortened program suffers is no fault of the user's.
                if self.cut is not self and (self.cut._code.repair.blocked or self.cut.failure(None)):
                    raise _Inconclusive
                self.cut._run(arguments)
        except _Inconclusive:
            self.is_inconclusive = True
        except Failure as failure:
            return failure
        except Exception as error:
            if not is_refusal(error):
                raise
            return probe.refusal(error)
        return None

    def _parts(self, arguments: Sequence[Any]) -> list[Any]:
        parts = [part for argument in arguments for part in self._mover.split(argument)]
        return [part for part, used in zip(parts, self._code.used) if used]

    def _compile(self) -> None:
        if self._depth is Depth.HERE:
            self._lowering.compile()
        else:
            self._patiently(None, self._limit, None if self._depth is Depth.VALUES else self._limit)

    def _run(self, arguments: Sequence[Any]) -> None:
        if self._depth is Depth.HERE:
            run = runner(self._lowering, self._lowering.compile())
            jax.block_until_ready(run(*(put(part, self._target.gpu) for part in self._parts(arguments))))
        elif self._depth is Depth.THOROUGH:
            self._patiently(arguments, self._limit, self._limit)
        else:
            self._patiently(arguments, min(self._limit, _PATIENCE_SECONDS), _QUICK_SECONDS)

    def _patiently(self, arguments: Arguments, patience: float, cpu_limit: float | None) -> None:
        """No answer is a hang only beyond the user's time limit, and only if the CPU is many times quicker."""
        try:
            self._on_gpu("survive", arguments, patience)
        except Failure as failure:
            if failure.symptom is not Symptom.HUNG:
                raise
            slowdown = _LOOP_SLOWDOWN if self._depth is Depth.UNCUT and arguments is not None else _SLOWDOWN
            limit = max(self._limit, slowdown * self._cpu_seconds(arguments, cpu_limit))
            if limit <= patience:
                raise
            self._on_gpu("survive", arguments, limit)

    def _cpu_seconds(self, arguments: Arguments, limit: float | None) -> float:
        lowering = self._cpu_lowering
        try:
            probe.ask("be_ready", seconds=None)
            if arguments is not None:
                _ask("survive", "cpu", lowering, None, self._limit)
            start = time.perf_counter()
            _ask("survive", "cpu", lowering, arguments, limit)
        except Failure:
            raise _Inconclusive from None
        return time.perf_counter() - start

    def _on_gpu(self, task: str, arguments: Arguments, seconds: float) -> Any:
        if arguments is not None:
            self._compile()  # the child keeps the result, so this does not count against the run's time
            arguments = self._parts(arguments)
        return _ask(task, self._target.gpu.platform, self._lowering, arguments, seconds)

    def _compare(self, arguments: Sequence[Any]) -> None:
        self.on_cpu(None)
        start = time.perf_counter()
        self._expected = self.on_cpu(arguments)
        self._values_limit = self._limit + _LOOP_SLOWDOWN * (time.perf_counter() - start)
        results = iter(self._on_gpu("results", arguments, self._values_limit))
        self._actual = [
            self._mover.join([next(results) for _ in range(self._mover.part_count(value.dtype))], value.dtype)
            for value in self._code.block.outputs
        ]
        if any(self._wrong(got, want).any() for got, want in zip(self._actual, self._expected)):
            raise Failure(Symptom.WRONG)

    def _wrong(self, got: Any, want: Any) -> Any:
        narrowed = self._target.profile.narrows and want.dtype.name in ("float64", "complex128")
        return differing(got, want, slack=1e6 if narrowed else 1)

    def is_only_rounding(self, arguments: Sequence[Any]) -> bool:
        """After a wrong result: whether noise of a few units in the last place moves the CPU's result about as much.

        That is so of a chaotic loop, of a sum that cancels, and of a comparison that is nearly a tie.
        """
        lowering = lower_for_cpu(rounding.with_noise(self._code.block), self._target.cpu, "metalsafe_noise")
        try:  # with a time limit, since a loop that tests for equality may now never end
            sizes = (np.array(size, np.float32) for size in rounding.SIZES)
            runs = [_ask("results", "cpu", lowering, [*arguments, size], self._values_limit) for size in sizes]
        except Failure:
            return True
        return all(
            not (wrong := self._wrong(got, want)).any() or rounding.explains(noisy, got, want, wrong)
            for got, want, *noisy in zip(self._actual, self._expected, *runs)
        )


def reference(block: Block, target: Target, depth: Depth) -> Callable[[Arguments], list[Any]]:
    """The block as a function on the CPU, where and with such loops as a trial of this depth has."""
    if depth is Depth.HERE:
        return cpu_function(shortened(block), target.cpu)  # type: ignore[return-value]
    is_whole = depth is Depth.VALUES
    lowering = lower_for_cpu(block if is_whole else shortened(block), target.cpu, "metalsafe_reference")

    def function(arguments: Arguments) -> list[Any]:
        try:
            seconds = None if is_whole else target.settings.probe_timeout
            return _ask("results", "cpu", lowering, arguments, seconds)[: len(block.outputs)]
        except Failure as failure:
            raise Unavailable(f"the CPU {failure}") from None

    return function


def _ask(task: str, platform: str, lowering: Any, arguments: Arguments, seconds: float | None) -> Any:
    if arguments is not None:
        arguments = [*map(np.asarray, constant_arguments(lowering)), *arguments]
    return probe.ask(task, platform, lowering.as_text(), arguments, seconds=seconds)
