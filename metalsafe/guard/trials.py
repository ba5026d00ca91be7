"""Tries one block on the GPU, and says what went wrong."""

import enum
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.backend.lowering import GpuCode, lower_for_cpu
from metalsafe.backend.target import Target
from metalsafe.backend.transfers import Mover
from metalsafe.compat.lowering import constant_arguments
from metalsafe.guard.comparison import differing
from metalsafe.guard.probe import Failure, Unavailable, ask, refusal_text
from metalsafe.guard.probe_child import is_refusal
from metalsafe.ir.nodes import Block, Op, Value, is_float
from metalsafe.ir.passes import Pass

WRONG = "computed it wrongly"
_SLOWDOWN = 50  # a long loop of small steps can be far slower on a GPU, which is no hang
_NOISE_ULPS, _NOISE_MARGIN = 8, 30


class Depth(enum.Enum):
    HERE = enum.auto()  # compile in this process
    SURVIVAL = enum.auto()  # compile and run in the child, which must only live through it
    VALUES = enum.auto()  # also keep to the time limit, and give the CPU's values


class Trial:
    def __init__(self, code: GpuCode, depth: Depth) -> None:
        self.code, self._depth, self._mover = code, depth, Mover(code.target)
        self._limit = code.target.settings.probe_timeout if depth == Depth.VALUES else None
        self._expected: list[Any] = []
        self._actual: list[Any] = []

    @functools.cached_property
    def on_cpu(self) -> Callable[[Sequence[Any] | None], list[Any]]:
        return reference(self.code.block, self.code.target)

    @functools.cached_property
    def _lowering(self) -> Any:
        return self.code.lower()

    def symptom(self, arguments: Sequence[Any] | None) -> str | None:
        """None if all is well. With no arguments it is only compiled."""
        try:
            if self._depth == Depth.HERE:
                self._lowering.compile()
            elif arguments is None or self._depth == Depth.SURVIVAL:
                self._on_gpu(arguments)
            elif self._differs(arguments):
                return WRONG
        except Failure as failure:
            return str(failure)
        except Exception as error:
            if not is_refusal(error):
                raise
            return refusal_text(error)
        return None

    def _on_gpu(self, arguments: Sequence[Any] | None) -> list[Any]:
        if arguments is not None:
            parts = [part for argument in arguments for part in self._mover.split(argument)]
            arguments = [part for part, used in zip(parts, self.code.used) if used]
        return _ask(self.code.target.gpu.platform, self._lowering, arguments, self._limit)

    def _differs(self, arguments: Sequence[Any]) -> bool:
        self.on_cpu(None)
        start = time.perf_counter()
        self._expected = self.on_cpu(arguments)
        self._limit = self.code.target.settings.probe_timeout + _SLOWDOWN * (time.perf_counter() - start)
        results = iter(self._on_gpu(arguments))
        self._actual = [
            self._mover.join([next(results) for _ in range(self._mover.part_count(value.dtype))], value.dtype)
            for value in self.code.block.outputs
        ]
        return any(self._wrong(got, want).any() for got, want in zip(self._actual, self._expected))

    def _wrong(self, got: Any, want: Any) -> Any:
        narrowed = self.code.target.profile.narrows and want.dtype.name in ("float64", "complex128")
        return differing(got, want, slack=1e6 if narrowed else 1)

    def is_only_rounding(self, arguments: Sequence[Any]) -> bool:
        """After a wrong result: whether noise of a few units in the last place moves the CPU's result about as much.

        That is so of a chaotic loop, of a sum that cancels, and of a comparison that is nearly a tie.
        """
        lowering = lower_for_cpu(_with_noise(self.code.block), self.code.target.cpu, "metalsafe_noise")
        try:  # with a time limit, since a loop that tests for equality may now never end
            sizes = (np.array(size, np.float32) for size in (1, -1, 0.4, -0.4))
            runs = [_ask("cpu", lowering, [*arguments, size], self._limit) for size in sizes]
        except Failure:
            return True
        for got, want, *noisy in zip(self._actual, self._expected, *runs):
            if not (wrong := self._wrong(got, want)).any():
                continue
            with np.errstate(all="ignore"):
                if is_float(want.dtype) or want.dtype.kind == "c":
                    spread = max(np.max(_distance(x, want), initial=0) for x in noisy)
                    explained = np.max(_distance(got, want)[wrong]) <= _NOISE_MARGIN * spread
                else:
                    explained = sum((x != want).sum() for x in noisy) * _NOISE_MARGIN >= wrong.sum()
            if not explained:
                return False
        return True


def reference(block: Block, target: Target) -> Callable[[Sequence[Any] | None], list[Any]]:
    """The block as a function that the child computes on the CPU. With no arguments it is only compiled."""
    lowering = lower_for_cpu(block, target.cpu, "metalsafe_reference")

    def function(arguments: Sequence[Any] | None) -> list[Any]:
        try:
            return _ask("cpu", lowering, arguments, None)[: len(block.outputs)]
        except Failure as failure:
            raise Unavailable(f"the CPU {failure}") from None

    return function


def _ask(platform: str, lowering: Any, arguments: Sequence[Any] | None, seconds: float | None) -> list[Any]:
    if arguments is not None:
        arguments = [*map(np.asarray, constant_arguments(lowering)), *arguments]
    return ask(platform, lowering.as_text(), arguments, seconds)


def _distance(x: Any, y: Any) -> Any:
    x, y = x.astype(np.complex128), y.astype(np.complex128)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _with_noise(block: Block) -> Block:
    """The block with one more input, which scales the noise added to the operands of its operations."""
    build = _Noisy(Value((), np.dtype(np.float32)))
    inputs = [value.fresh() for value in block.inputs]
    return build.block([*inputs, build.size], lambda *x: build.inline(block, [build.shaken(y) for y in x[:-1]]))


class _Noisy(Pass):
    def __init__(self, size: Value) -> None:
        super().__init__()
        self.size, self._count, self._busy = size, 0, False

    def shaken(self, value: Value) -> Value:
        if self._busy or not value.size or not (value.dtype.kind in "fc" or value.dtype.name == "bfloat16"):
            return value
        self._busy, self._count = True, self._count + 1
        (result,) = self.call(_shake, value, self.size, phase=self._count % 7)
        self._busy = False
        return result

    def visit(self, op: Op) -> Sequence[Value]:
        # A scalar constant may be an exponent or a bound, where only its exact value makes sense.
        op.inputs = [x if x.scalar is not None and not op.blocks else self.shaken(x) for x in op.inputs]
        return super().visit(op)


def _shake(x: Any, size: Any, *, phase: int) -> Any:
    position = lax.iota(np.float32, x.size).reshape(x.shape)
    pattern = jnp.sign(jnp.sin(position * np.float32(12.9898) + np.float32(phase + 0.5)))
    step = np.float32(_NOISE_ULPS * max(float(jnp.finfo(x.dtype).eps), float(np.finfo(np.float32).eps)))
    return x * (1 + (size * step * pattern).astype(x.dtype))
