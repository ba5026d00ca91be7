"""Tries whether the GPU lives through one block, mostly in the child process."""

import dataclasses
import enum
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.lowering import GpuCode, lower_for_cpu
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.compat.lowering import constant_arguments
from metalsafe.guard import child
from metalsafe.guard.child import Failure, Symptom
from metalsafe.guard.child_tasks import is_refusal
from metalsafe.guard.shortening import shortened

Arguments = Sequence[Any] | None  # None only compiles
_LOOP_SLOWDOWN = 50  # a long loop of small steps can be that much slower on a GPU than on the CPU, which is no hang
_SLOWDOWN = 10  # the same for a compilation, or for a run with its loops cut short
_PATIENCE_SECONDS = 5  # for a run that may well be long
_QUICK_SECONDS = 1  # a run that takes the CPU longer than this may rightly have outlasted that patience


class Depth(enum.Enum):
    HERE = enum.auto()  # in this process, with loops cut short; it must only not be refused
    BRIEF = enum.auto()  # in the child, with loops cut short and little patience
    THOROUGH = enum.auto()  # the same, with the user's whole time limit
    UNCUT = enum.auto()  # in the child, as it is, with little patience
    TO_ITS_END = enum.auto()  # the same, with as much as the CPU's time warrants


class _Inconclusive(Exception):
    pass


class Trial:
    def __init__(self, code: GpuCode, depth: Depth) -> None:
        # Without the user's options, so that a refusal of those is never stored against the program.
        plain = dataclasses.replace(code.target, compiler_options=())
        self._code, self._depth, self._target = GpuCode(code.block, plain, code.name, code.repair), depth, plain
        self._mover, self._limit = Mover(plain), plain.settings.probe_timeout
        self._is_uncut = depth in (Depth.UNCUT, Depth.TO_ITS_END)
        self.is_inconclusive = False  # it did not fail, but it was not seen to end either

    @functools.cached_property
    def _lowering(self) -> Any:
        return self._code.lower()

    @functools.cached_property
    def cut(self) -> "Trial":
        """The trial that is run: this one, or that of the program with its loops cut short."""
        block = self._code.block if self._is_uncut else shortened(self._code.block)
        return self if block is self._code.block else Trial(GpuCode(block, self._target, self._code.name), self._depth)

    def failure(self, arguments: Arguments) -> Failure | None:
        try:
            if arguments is None:
                self._compile()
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
            return child.refusal(error)
        return None

    def _compile(self) -> None:
        if self._depth is Depth.HERE:
            self._lowering.compile()
        else:
            self._patiently(None, self._limit, self._limit)

    def _run(self, arguments: Sequence[Any]) -> None:
        if self._depth is Depth.HERE:
            run = self._code.compile(self._lowering, self._mover)
            jax.block_until_ready(run([Datum(x.dtype, x) for x in arguments]))
        elif self._depth in (Depth.THOROUGH, Depth.TO_ITS_END):
            self._patiently(arguments, self._limit, None if self._is_uncut else self._limit)
        else:
            self._patiently(arguments, min(self._limit, _PATIENCE_SECONDS), _QUICK_SECONDS)

    def _patiently(self, arguments: Arguments, patience: float, cpu_limit: float | None) -> None:
        """No answer is a hang only beyond the user's time limit, and only if the CPU is many times quicker."""
        try:
            self._on_gpu(arguments, patience)
        except Failure as failure:
            if failure.symptom is not Symptom.HUNG:
                raise
            slowdown = _LOOP_SLOWDOWN if self._is_uncut and arguments is not None else _SLOWDOWN
            limit = max(self._limit, slowdown * self._cpu_seconds(arguments, cpu_limit))
            if limit <= patience:
                raise
            self._on_gpu(arguments, limit)

    def _cpu_seconds(self, arguments: Arguments, limit: float | None) -> float:
        lowering = lower_for_cpu(self._code.block, self._target.cpu, "metalsafe_reference")
        try:
            child.ask("be_ready", seconds=None)
            if arguments is not None:
                _survive("cpu", lowering, None, self._limit)
            start = time.perf_counter()
            _survive("cpu", lowering, arguments, limit)
        except Failure:
            raise _Inconclusive from None
        return time.perf_counter() - start

    def _on_gpu(self, arguments: Arguments, seconds: float) -> None:
        if arguments is not None:
            self._compile()  # the child keeps the result, so this does not count against the run's time
            parts = [part for argument in arguments for part in self._mover.split(argument)]
            arguments = [part for part, used in zip(parts, self._code.used) if used]
        _survive(self._target.gpu.platform, self._lowering, arguments, seconds)


def _survive(platform: str, lowering: Any, arguments: Arguments, seconds: float | None) -> None:
    if arguments is not None:
        arguments = [*map(np.asarray, constant_arguments(lowering)), *arguments]
    child.ask("survive", platform, lowering.as_text(), arguments, seconds=seconds)
