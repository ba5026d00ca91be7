"""Runs one program on the CPU and through metalsafe, and names what happened."""

import dataclasses
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from support.closeness import RELATIVE

import metalsafe
from metalsafe.compat.names import enable_x64
from metalsafe.emulator import MacWouldCrash
from metalsafe.errors import first_line

from .noise import Noisy
from .program import Program

NOISY_RUNS = 16  # each tips a value on a discontinuity over it about half the time
FAULTS = ("wrong", "error", "crash")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`kind` is one of the faults, "right", "unsettled" (differs only where it may) or "invalid" (the CPU fails)."""

    kind: str
    detail: str = ""
    fallbacks: frozenset[str] = frozenset()

    def is_like(self, other: "Outcome") -> bool:
        def gist(outcome: Outcome) -> str:
            return "" if outcome.kind == "wrong" else re.sub(r"\d+", "", outcome.detail)[:40]

        return self.kind == other.kind and gist(self) == gist(other)


def on_cpu(program: Program) -> list[Any]:
    with enable_x64(program.x64), jax.default_device(jax.devices("cpu")[0]):
        function, arguments = program.load()
        return jax.block_until_ready(jax.tree.leaves(jax.jit(function)(*arguments)))


def judge(program: Program, after_cpu: Callable[[], None] = lambda: None) -> Outcome:
    with warnings.catch_warnings(record=True) as caught, enable_x64(program.x64):
        warnings.simplefilter("always")
        try:
            expected = on_cpu(program)
        except Exception as error:
            return Outcome("invalid", _first_line(error))
        after_cpu()
        function, arguments = program.load()
        try:
            actual = jax.block_until_ready(jax.tree.leaves(metalsafe.jit(function)(*arguments)))
        except (Exception, MacWouldCrash) as error:
            return Outcome("crash" if isinstance(error, MacWouldCrash) else "error", _first_line(error))
        kind, detail = _compare(program, actual, expected)
    return Outcome(kind, detail, _fallbacks(caught))


def judge_compilation(program: Program, after_cpu: Callable[[], None] = lambda: None) -> Outcome:
    """For a program too large to run: "right" if the emulator finds no fault in what is compiled for the GPU."""
    with warnings.catch_warnings(record=True) as caught, enable_x64(program.x64):
        warnings.simplefilter("always")
        try:
            function, shapes = program.load()
            jax.jit(function).trace(*shapes).lower(lowering_platforms=("cpu",))
        except Exception as error:
            return Outcome("invalid", _first_line(error))
        after_cpu()
        try:
            metalsafe.jit(function).lower(*shapes).compile()
        except (Exception, MacWouldCrash) as error:
            return Outcome("crash" if isinstance(error, MacWouldCrash) else "error", _first_line(error))
    return Outcome("right", "", _fallbacks(caught))


def _fallbacks(caught: list[Any]) -> frozenset[str]:
    told = [item.message for item in caught if isinstance(item.message, metalsafe.FallbackWarning)]
    return frozenset(f"{warning.operation}: {warning.reason}" for warning in told)


def _compare(program: Program, actual: list[Any], expected: list[Any]) -> tuple[str, str]:
    for name, got, want in zip(program.results, actual, expected, strict=True):
        if (got.shape, got.dtype, got.weak_type) != (want.shape, want.dtype, want.weak_type):
            return "wrong", f"{name} is {got.aval} instead of {want.aval}"
    wrong = [differs(got, want) for got, want in zip(actual, expected)]
    if not any(mask.any() for mask in wrong):
        return "right", ""
    with jax.default_device(jax.devices("cpu")[0]):
        function, arguments = program.load()
        jaxpr = jax.make_jaxpr(function)(*arguments)
        for seed in (None, *range(NOISY_RUNS)):
            others = Noisy(seed).run(jaxpr, arguments)
            wrong = [mask & ~differs(other, want, 0.5) for mask, other, want in zip(wrong, others, expected)]
            if not any(mask.any() for mask in wrong):
                return "unsettled", ""
    name, mask, got, want = next(case for case in zip(program.results, wrong, actual, expected) if case[1].any())
    at = tuple(np.argwhere(mask)[0].tolist())
    return "wrong", f"{name} at {at} is {np.asarray(got)[at]} instead of {np.asarray(want)[at]} ({mask.sum()} differ)"


def differs(got: Any, want: Any, slack: float = 1) -> Any:
    """Where integers are not equal, floats not close, or NaNs and infinities not the same."""
    got, want = np.asarray(got), np.asarray(want)
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.asarray(got != want)
    relative, tiny = RELATIVE[want.dtype.name] * slack, jnp.finfo(want.dtype).tiny
    with np.errstate(all="ignore"):
        got, want = (x.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for x in (got, want))
        sizes = abs(want[np.isfinite(want)])
        close = np.isclose(got, want, relative, relative * np.median(sizes) if sizes.size else 0, equal_nan=True)
        return np.asarray(~close & ~(np.maximum(abs(got), abs(want)) <= tiny))  # only some backends flush subnormals


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
