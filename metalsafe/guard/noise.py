"""Adds noise wherever a program rounds, to see how far rounding alone can move each element of its results.

Noise is counted in units of the last place of a float32, times the `size` of the run. A type with fewer digits is
computed in float32 and rounded once, so it gets little more than one unit of its own.
"""

import math
import random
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

_ADDITIONS = frozenset({"add", "add_any", "sub"})
_ARITHMETIC = _ADDITIONS | frozenset({"mul", "square", "fma", "fmuladd", "convert_element_type"})
_FUNCTIONS = frozenset("""
    abs sign div rem pow integer_pow sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic erf
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
""".split())  # fmt: skip  # noqa: SIM905
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_SUMS = _PRODUCTS | frozenset("""
    reduce_sum reduce_prod cumsum cumprod reduce_window_sum select_and_scatter_add
    scatter-add scatter-sub scatter-mul
""".split())  # fmt: skip  # noqa: SIM905
_SMALL_TYPE_UNITS = 1.5
_MOST_COUNTERS = 1024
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
        self.size, self.seed, self._chance, self._is_own = size, seed, random.Random(0), False
        self._shaken: set[Value] = set()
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
            is_counting = op.output.size <= _MOST_COUNTERS and all(x.dtype.kind != "c" for x in (*op.inputs, op.output))
            adds = op.name in _ADDITIONS
            options: dict[str, Any] = {
                "operands": op.inputs if adds or is_counting else (),
                "adds": adds,
                "counts": is_counting,
            }
            return [self.shaken(y, 5 if adds else 2.5, **options) for y in super().visit(op)]
        before, after, spread = _units(op)
        # A scalar constant may be an exponent or a bound, where only its exact value makes sense.
        operands = [x for x in op.inputs if x.scalar is None and is_inexact(x.dtype)]
        if op.name in _FUNCTIONS:
            operands = [x for x in operands if x not in self._shaken]
        elif op.name in _PRODUCTS:  # one factor of each term is enough
            operands = sorted(operands, key=lambda x: x.size)[:1]
        op.inputs = [self.shaken(x, before, spread * (spread > 1)) if x in operands else x for x in op.inputs]
        results = super().visit(op)
        if op.name in _SUMS - _PRODUCTS and _is_small(op.output.dtype):
            self._is_own, params = True, tuple(x for x in op.params.items() if not x[0].startswith("update_"))
            results = self.call(_either_way, *results, self.size, *op.inputs, primitive=op.primitive, params=params)
        return [self.shaken(y, after, spread) for y in results]

    def shaken(
        self, value: Value, units: float, spread: float = 0, operands: Sequence[Value] = (), **kind: bool
    ) -> Value:
        """`units` are of each element's own size, and `spread` of the mean size of all. `_shake` takes the rest."""
        if not value.size or not is_inexact(value.dtype):
            return value
        if _is_small(value.dtype):
            units, spread = _SMALL_TYPE_UNITS * (1.7 if kind.get("adds") else 1), min(spread, 0.5)
        self._is_own = True
        if value.shape not in self._bits:
            (self._bits[value.shape],) = self.call(_random_bits, self.seed, shape=value.shape)
        # Each place has its own signs and its own size. That of an addition outweighs those of its terms.
        step = (1 if kind.get("adds") else self._chance.uniform(0.6, 1)) * units * epsilon(value.dtype)
        factor = constant(np.int32(self._chance.getrandbits(31) | 1))
        given = self._bits[value.shape], factor, constant(np.float32(step)), self.size, *operands
        (result,) = self.call(_shake, value, *given, spread=spread / units, **kind)
        self._is_own = False
        self._shaken.add(result)
        return result


def _units(op: Op) -> tuple[float, float, float]:
    """The noise of an operation's operands, of its results, and that in proportion to the mean result."""
    if op.name in _FUNCTIONS:
        return 2, 32, 0
    if op.name in _SUMS:
        terms = op.inputs[2].size if op.name.startswith("scatter") else costs.flops(op) / max(op.output.size, 1)
        terms = op.output.shape[op.params["axis"]] if op.name.startswith("cum") else terms
        growth = round(math.sqrt(terms))  # of the error of a sum that is made term by term
        return min(max(16, 2 * growth), 256), max(32, growth // 2), 1
    return 16, 64, 16  # factorizations, FFTs and special functions, whose errors spread over the elements


def _is_small(dtype: Any) -> bool:
    return is_inexact(dtype) and dtype.itemsize < 4


def _either_way(result: Any, size: Any, *operands: Any, primitive: Any, params: tuple[tuple[str, Any], ...]) -> Any:
    """The CPU rounds each partial sum of a small type, and a GPU may not. So some runs add in float32."""
    wide = [x.astype(np.float32) if _is_small(x.dtype) else x for x in operands]
    compute = getattr(lax, primitive.name.replace("-", "_")) if "scatter-" in primitive.name else primitive.bind
    given = {name: item for name, item in params if name != "out_sharding" or compute == primitive.bind}
    return jnp.where(size > 0, compute(*wide, **given).astype(result.dtype), result)


def _random_bits(seed: Any, *, shape: tuple[int, ...]) -> Any:
    bits = lax.iota(np.uint32, math.prod(shape)).reshape(shape) + seed * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(factor)
    return lax.bitcast_convert_type(bits ^ (bits >> np.uint32(16)), np.int32)


def _shake(x: Any, bits: Any, factor: Any, step: Any, size: Any, *operands: Any, spread: float, **kind: bool) -> Any:
    """In few passes over the array, since a noisy program has this after nearly every operation."""
    is_small = _is_small(x.dtype)
    wide = x.astype(np.float32) if is_small else x
    step = (step * (lax.sign(size) if is_small else size)).astype(wide.dtype)
    step *= wide.dtype.type(1 + 0.7j if x.dtype.kind == "c" else 1)
    goes_up = bits * factor < 0
    if kind.get("counts"):  # arithmetic on whole numbers is exact, and counters depend on that
        is_whole = abs(wide) < np.float32(1 / epsilon(x.dtype))
        for operand in (operand.astype(wide.dtype) for operand in operands):
            is_whole &= lax.floor(operand) == operand
        step = jnp.where(is_whole, 0, step)
    if kind.get("adds"):  # a compiler may leave a product among the terms unrounded, which shows where they cancel
        terms = (abs(operands[0].astype(wide.dtype)) + abs(operands[1].astype(wide.dtype))).astype(wide.dtype)
        return jnp.where(jnp.isfinite(terms), wide + terms * jnp.where(goes_up, step, -step), wide).astype(x.dtype)
    moved = wide * jnp.where(goes_up, 1 + step, 1 - step)
    if spread:
        mean = jnp.where(jnp.isfinite(wide), abs(wide), 0).mean().astype(wide.dtype)
        shift = mean * step * wide.dtype.type(spread)
        moved += jnp.where(goes_up ^ (wide.real < 0), shift, -shift)
    return moved.astype(x.dtype)
