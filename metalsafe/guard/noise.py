"""Adds noise wherever a program rounds, to see how far rounding alone can move each element of its results.

Noise is counted in units of the last place of a float32, times the `size` of the run. A type with fewer digits is
computed in float32 and rounded once, so it gets little more than one unit of its own.
"""

import math
from collections.abc import Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.backend import costs
from metalsafe.guard.comparison import epsilon
from metalsafe.ir.builder import Body
from metalsafe.ir.nodes import Block, Op, Value, constant
from metalsafe.ir.passes import Pass
from metalsafe.ir.rounding import is_inexact, rounds
from metalsafe.ir.trip_limits import limited

_ARITHMETIC = frozenset({"add", "add_any", "sub", "mul", "square", "fma", "fmuladd", "convert_element_type"})
_FUNCTIONS = frozenset("""
    div rem pow integer_pow sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic erf
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
""".split())  # fmt: skip  # noqa: SIM905
_SUMS = frozenset("""
    dot_general conv_general_dilated reduce_sum reduce_prod cumsum cumprod reduce_window_sum select_and_scatter_add
    scatter-add scatter-sub scatter-mul
""".split())  # fmt: skip  # noqa: SIM905
_SMALL_TYPE_UNITS = 1.5
_MOST_TRIPS = 1000  # under noise, a loop that waits for convergence might never end


def with_noise(block: Block, rounded_inputs: Container[Value] = ()) -> Block:
    """The block with two more inputs: the noise's size, a float32, and its seed, a uint32."""
    build = _Noisy(Value((), np.dtype(np.float32)), Value((), np.dtype(np.uint32)))

    def body(*inputs: Value) -> list[Value]:
        pairs = zip(block.inputs, inputs)
        return build.inline(block, [build.shaken(new, 1) if old in rounded_inputs else new for old, new in pairs])

    return build.block([*(Value(*value.type) for value in block.inputs), build.size, build.seed], body)


class _Noisy(Pass):
    def __init__(self, size: Value, seed: Value) -> None:
        super().__init__()
        self.size, self.seed, self._count, self._is_own = size, seed, 0, False
        self._bits: dict[tuple[int, ...], Value] = {}  # for each shape, those that are in scope

    def block(self, inputs: list[Value], body: Body) -> Block:
        outer, self._bits = self._bits, dict(self._bits)
        try:
            return super().block(inputs, body)
        finally:
            self._bits = outer

    def visit(self, op: Op) -> Sequence[Value]:
        if costs.is_open(op) and "limited" not in op.params:
            with self.replacing(op):
                return limited(self, op, constant(np.int32(_MOST_TRIPS)))[:-1]
        if self._is_own or not rounds(op):
            return super().visit(op)
        if op.name in _ARITHMETIC:
            operands = [x for x in op.inputs if op.output.dtype.kind != "c" and x.dtype.kind != "c"]
            return [self.shaken(y, 4, exact_with=operands) for y in super().visit(op)]
        before, after, spread = _units(op)
        # A scalar constant may be an exponent or a bound, where only its exact value makes sense.
        op.inputs = [x if x.scalar is not None else self.shaken(x, before, spread * (spread > 8)) for x in op.inputs]
        return [self.shaken(y, after, spread) for y in super().visit(op)]

    def shaken(self, value: Value, units: float, spread: float = 0, exact_with: Sequence[Value] = ()) -> Value:
        """`units` are of each element's own size, and `spread` of the mean size of all."""
        if not value.size or not is_inexact(value.dtype):
            return value
        self._is_own, self._count = True, self._count + 1
        if value.shape not in self._bits:
            (self._bits[value.shape],) = self.call(_random_bits, self.seed, shape=value.shape)
        factor = constant(np.uint32((self._count * 0x9E3779B97F4A7C15 >> 17) & 0xFFFFFFFF | 1))
        given = value, self._bits[value.shape], factor, self.size, *exact_with
        (result,) = self.call(_shake, *given, units=units, spread=spread)
        self._is_own = False
        return result


def _units(op: Op) -> tuple[float, float, float]:
    """The noise of an operation's operands, of its results, and that in proportion to the mean result."""
    if op.name in _FUNCTIONS or op.name in ("abs", "sign"):
        return 2, 32, 0
    if op.name in _SUMS:
        terms = op.inputs[2].size if op.name.startswith("scatter") else costs.flops(op) / max(op.output.size, 1)
        terms = op.output.shape[op.params["axis"]] if op.name.startswith("cum") else terms
        return 8, 32 * round(max(1, math.sqrt(terms) / 64)), 1
    return 16, 64, 16  # factorizations, FFTs and special functions, whose errors spread over the elements


def _random_bits(seed: Any, *, shape: tuple[int, ...]) -> Any:
    bits = lax.iota(np.uint32, math.prod(shape)).reshape(shape) + seed * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(factor)
    return bits ^ (bits >> np.uint32(16))


def _shake(x: Any, bits: Any, factor: Any, size: Any, *operands: Any, units: float, spread: float) -> Any:
    def random(bits: Any) -> Any:
        """Between 0.5 and 1, of either sign."""
        fields = (bits & np.uint32(0x807FFFFF)) | np.uint32(0x3F000000)
        return lax.bitcast_convert_type(fields, np.float32)

    is_small, unit = epsilon(x.dtype) > epsilon(np.dtype(np.float32)), np.float32(epsilon(x.dtype))
    wide = x.astype(np.float32) if is_small else x
    if is_small:
        size, units, spread = lax.clamp(np.float32(-1), size, np.float32(1)), _SMALL_TYPE_UNITS, min(spread, 0.5)
    scale = abs(wide) * np.float32(units)
    if spread:
        scale += jnp.where(jnp.isfinite(wide), abs(wide), 0).mean() * np.float32(spread)
    direction = random(bits * factor)
    if x.dtype.kind == "c":
        direction = lax.complex(direction, random(bits * factor * factor)).astype(x.dtype)
    moved = wide + (scale * (size * unit)).astype(wide.dtype) * direction.astype(wide.dtype)
    stays = ~jnp.isfinite(wide)
    if operands:  # arithmetic on whole numbers is exact, and counters depend on that
        whole = abs(wide) < np.float32(1 / unit)
        for operand in operands:
            operand = operand.astype(wide.dtype)
            whole &= lax.floor(operand) == operand
        stays |= whole
    return lax.select(stays, wide, moved).astype(x.dtype)
