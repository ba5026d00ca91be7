"""Bit counts, shifts and integer division."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value, is_integer, limits
from metalsafe.rewrites.algorithms.formulas import unsigned, width
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.samples import array, ints

rule = rules_of("Bits")

# Up to this many elements, the plugin's compiler spends less on a shift than on a few other operations.
QUICK_SHIFT = 1024

_EDGES = array([0, 1, -1, 70000, -(2**31)], np.int32)


@defect("population_count", symptom="cannot count set bits", source="jax#28460")
def no_population_count(op: Op) -> bool:
    return True


@rule(
    no_population_count,
    evidence="mac",
    example=Example(lax.population_count, _EDGES),
    near_miss=Example(lambda x: x & 1, _EDGES),
)
def count_bits_in_parallel(x: Any) -> Any:
    """`population_count(x)` becomes sums of ever wider bit fields, by shifts and masks."""
    word = unsigned(x.dtype).type
    ones = limits(np.dtype(word))[1]
    counts = x.astype(word)
    counts -= (counts >> 1) & word(ones // 3)
    counts = (counts & word(ones // 5)) + ((counts >> 2) & word(ones // 5))
    counts = (counts + (counts >> 4)) & word(ones // 17)
    for step in (8, 16, 32):
        if step < width(x.dtype):
            counts += counts >> step
    return (counts & 0x7F).astype(x.dtype)


@defect("clz", symptom="cannot count leading zeros", source="jax#21389")
def no_clz(op: Op) -> bool:
    return True


@rule(no_clz, evidence="compiler", example=Example(lax.clz, _EDGES), near_miss=Example(lax.population_count, _EDGES))
def clz_by_smearing(x: Any) -> Any:
    """`clz(x)` copies the top set bit into all below it, and counts the bits that stay clear."""
    smeared = x.astype(unsigned(x.dtype))
    for step in (1, 2, 4, 8, 16, 32):
        if step < width(x.dtype):
            smeared |= smeared >> step
    return lax.population_count(~smeared).astype(x.dtype)


@defect(
    "shift_right_arithmetic", symptom="fills with zeros in an arithmetic shift of an unsigned type", source="compiler"
)
def arithmetic_shift_of_unsigned(op: Op) -> bool:
    x = op.inputs[0]
    return x.dtype.kind == "u" and not x.within(0, limits(x.dtype)[1] // 2)


@rule(
    arithmetic_shift_of_unsigned,
    evidence="compiler",
    example=Example(lax.shift_right_arithmetic, array([248, 8], np.uint8), array([1, 1], np.uint8)),
    near_miss=Example(lambda x: x >> 1, _EDGES),
)
def shift_as_signed(x: Any, amount: Any) -> Any:
    """`shift_right_arithmetic` of an unsigned type is done in the signed type of the same size."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    return lax.shift_right_arithmetic(x.astype(signed), amount.astype(signed)).astype(x.dtype)


@defect(
    "shift_left", "shift_right_arithmetic", symptom="leaves a shift by a negative amount undefined", source="compiler"
)
def negative_shift(op: Op) -> bool:
    amount = op.inputs[1]
    return amount.dtype.kind == "i" and not amount.within(0, limits(amount.dtype)[1])


@rule(
    negative_shift,
    evidence="compiler",
    example=Example(lax.shift_left, array([-8, 8], np.int32), array([-1, 2], np.int32)),
    near_miss=Example(lambda x, amount: x << (amount & 31), _EDGES, _EDGES),
)
def negative_shift_as_full(x: Any, amount: Any, *, original: Any) -> Any:
    """In `x << n` and `x >> n`, a negative `n` becomes the width of the type, which shifts every bit out."""
    return original(x, jnp.where(amount < 0, amount.dtype.type(width(x.dtype)), amount))


@defect(
    "shift_left",
    "shift_right_logical",
    "shift_right_arithmetic",
    symptom="takes time for every element to compile a shift by a constant",
    source="compiler",
    modelled=False,
)
def slow_constant_shift(op: Op) -> Match | None:
    amount = op.inputs[1]
    return Match(scalar=amount.scalar) if amount.foldable and op.output.size > QUICK_SHIFT else None


@rule(
    slow_constant_shift,
    evidence="compiler",
    example=Example(lambda x: x >> 3, ints(2 * QUICK_SHIFT, below=1000)),
    near_miss=Example(lambda x: x >> 3, _EDGES),
)
def hide_shift_amount(x: Any, amount: Any, *, scalar: Any, original: Any, out: Any) -> Any:
    """`x >> 3` of a large array becomes `x >> barrier(3)`, so that the plugin does not fold its range check."""
    return original(jnp.broadcast_to(x, out.shape), lax.optimization_barrier(amount if scalar is None else scalar))


def _may_hold(value: Value, number: int) -> bool:
    if isinstance(value.constant, np.ndarray):
        return bool((value.constant == number).any())
    low, high = value.bounds or limits(value.dtype)
    return low <= number <= high


@defect("div", "rem", symptom="leaves integer division by zero, and its overflow, undefined", source="compiler")
def undefined_division(op: Op) -> Match | None:
    x, y = op.inputs
    if not is_integer(x.dtype):
        return None
    by_zero = _may_hold(y, 0)
    overflows = x.dtype.kind == "i" and _may_hold(x, limits(x.dtype)[0]) and _may_hold(y, -1)
    return Match(by_zero=by_zero, overflows=overflows) if by_zero or overflows else None


@rule(
    undefined_division,
    evidence="compiler",
    example=Example(lax.div, array([7, -7, -(2**31)], np.int32), array([0, 2, -1], np.int32)),
    near_miss=Example(lambda x: lax.div(x, 3), _EDGES),
)
def guard_division(x: Any, y: Any, *, by_zero: bool, overflows: bool, operation: str, original: Any) -> Any:
    """Integer `x / 0` gives all ones, `x % 0` gives `x` and `MIN / -1` gives `MIN`, by selects, as on the CPU."""
    number = x.dtype.type
    divisor = jnp.where((x == number(limits(x.dtype)[0])) & (y == -1), number(1), y) if overflows else y
    if not by_zero:
        return original(x, divisor)
    is_zero = y == 0
    result = original(x, jnp.where(is_zero, number(1), divisor))
    return jnp.where(is_zero, x if operation == "rem" else ~number(0), result)
