"""Conversions from floats, rounding to fewer bits, and the faults of bfloat16."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, Value, limits
from metalsafe.rewrites.algorithms.formulas import bits_of, unsigned, width
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.rules.subnormals import BFLOAT16, may_be_subnormal, on_bits
from metalsafe.rewrites.samples import array, floats

rule = rules_of("Casts")

_FLOATS = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _behind_moves(value: Value, *others: str) -> Value:
    while maker := value.made_by(*MOVES, "optimization_barrier", *others):
        value = maker.inputs[0]
    return value


def _may_be_unrounded(value: Value) -> bool:
    cast = value.dtype == BFLOAT16 and _behind_moves(value).made_by("convert_element_type")
    return bool(cast and cast.inputs[0].dtype == np.float32)


@defect(
    "convert_element_type",
    *_COMPARISONS,
    symptom="skips the rounding of a cast from float32 to bfloat16 inside a program",
    source="M3",
    modelled=False,
)
def bfloat16_not_rounded(op: Op) -> Match | None:
    """Only casts and comparisons show it. To arithmetic the extra digits are a smaller rounding error."""
    if op.inputs[0].dtype != BFLOAT16:
        return None
    if op.name in _COMPARISONS and (op.inputs[0] is op.inputs[1] or any(x.scalar == 0 for x in op.inputs)):
        return None
    unrounded = tuple(map(_may_be_unrounded, op.inputs))
    return Match(unrounded=unrounded) if any(unrounded) else None


@rule(
    bfloat16_not_rounded,
    evidence="mac",
    example=Example(lambda x: x - x.astype(jnp.bfloat16).astype(np.float32), floats(5)),
    near_miss=Example(lambda x: x.astype(jnp.bfloat16) * 3, floats(5)),
)
def round_bfloat16_on_bits(*operands: Any, unrounded: tuple[bool, ...], original: Any) -> Any:
    """A value cast from float32 to bfloat16 is rounded on its integer bits before it is compared or cast again."""
    wide = [x.astype(np.float32) for x in operands]
    return original(*(lax.reduce_precision(x, 8, 7) if needed else x for x, needed in zip(wide, unrounded)))


@defect(
    "abs",
    "neg",
    "select_n",
    symptom="flushes bfloat16 subnormals to zero in `abs`, `neg` and `select`",
    source="M3",
    modelled=False,
)
def bfloat16_subnormals_flushed(op: Op) -> bool:
    return op.output.dtype == BFLOAT16 and op.shows_bits and any(may_be_subnormal(x, given=True) for x in op.inputs)


@rule(
    bfloat16_subnormals_flushed,
    evidence="mac",
    example=Example(lambda x: bits_of(-x), array([0x0003, 0x8011], np.uint16).view(BFLOAT16)),
    near_miss=Example(lambda x: -x * x, floats(3, dtype=BFLOAT16)),
)
def bfloat16_signs_on_bits(*operands: Any, operation: str) -> Any:
    """`-x` of bfloat16 becomes `x ^ 0x8000` on its bits, and likewise `abs` and `select`, unless arithmetic follows."""
    return on_bits(operation, operands, BFLOAT16)


@defect(
    *_COMPARISONS,
    "convert_element_type",
    "nextafter",
    symptom="folds a comparison of more than 32 bfloat16 constants to one value",
    source="compiler",
)
def folded_bfloat16_comparison(op: Op) -> bool:
    compares = op.inputs[0].dtype == BFLOAT16 and (op.output.dtype == np.bool_ or op.name == "nextafter")
    # `nextafter` also compares each operand by itself.
    folds = (any if op.name == "nextafter" else all)(x.foldable for x in op.inputs)
    return compares and folds and op.output.size > 32


@rule(
    folded_bfloat16_comparison,
    evidence="compiler",
    example=Example(lambda x: jnp.where(lax.iota(BFLOAT16, 40) < 3, x, 0), floats(40)),
    near_miss=Example(lambda x: jnp.where(lax.iota(BFLOAT16, 30) < 3, x, 0), floats(30)),
)
def barrier_before_bfloat16_comparison(*operands: Any, original: Any) -> Any:
    """Constants of bfloat16 go through a barrier before they are compared, so that the GPU compares them."""
    return original(*map(lax.optimization_barrier, operands))


def _surely_fits(value: Value, dtype: Any) -> bool:
    """Whether every element of a float array is a number in the range of this integer type."""
    low, high = limits(dtype)
    source = _behind_moves(value, "floor", "ceil", "round")
    if isinstance(source.constant, np.ndarray):
        return bool(source.size) and low <= float(source.constant.min()) and float(source.constant.max()) <= high
    exact = 2 ** (jnp.finfo(value.dtype).nmant + 1)  # greater integers may be rounded upwards
    if source.made_by("iota"):
        return max(source.shape) <= min(high, exact)
    cast = source.made_by("convert_element_type")
    return bool(
        cast and cast.inputs[0].dtype.kind in "biu" and cast.inputs[0].within(max(low, -exact), min(high, exact))
    )


@defect(
    "convert_element_type", symptom="leaves a cast of NaN or a large float to an integer undefined", source="compiler"
)
def cast_out_of_range(op: Op) -> Match | None:
    (x,), target = op.inputs, op.output.dtype
    found = target.kind in "iu" and x.dtype in _FLOATS and not _surely_fits(x, target)
    return Match(no_nan=x.no_nan) if found else None


@rule(
    cast_out_of_range,
    evidence="compiler",
    example=Example(lambda x: x.astype(np.int32), array([3e9, -3e9, 1.5, np.nan])),
    near_miss=Example(lambda k: k.astype(np.float32).astype(np.int32), array([1, -5], np.int8)),
)
def saturate_cast(x: Any, *, no_nan: bool, out: Any) -> Any:
    """A cast from a float to an integer selects the nearest limit for a value out of range, and 0 for NaN."""
    (low, high), number = limits(out.dtype), out.dtype.type
    with np.errstate(over="ignore"):  # powers of two, which are exact, or infinite where every number fits
        below, above = array([float(low), float(high + 1)]).astype(x.dtype)
    result = jnp.where(x >= above, number(high), x.astype(out.dtype))
    result = jnp.where(x > below, result, number(low))
    return result if no_nan or not low else jnp.where(x != x, number(0), result)


@defect("reduce_precision", symptom="has no `reduce_precision`", source="M3")
def no_reduce_precision(op: Op) -> bool:
    return True


@rule(
    no_reduce_precision,
    evidence="mac",
    example=Example(lambda x: lax.reduce_precision(x, 5, 4), array([1.2345678, -300.7, 1e-6, 1e6, np.nan])),
    near_miss=Example(lambda x: x.astype(np.float16), floats(3)),
)
def reduce_precision_on_bits(x: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
    """`reduce_precision` rounds the integer bits to the nearest even, then selects 0 and infinity by the exponent."""
    if x.dtype not in _FLOATS:
        return NotImplemented
    info, word = jnp.finfo(x.dtype), unsigned(x.dtype).type
    dropped = info.nmant - mantissa_bits
    if dropped <= 0 and exponent_bits >= info.nexp:
        return x
    bits = bits_of(x)
    if dropped > 0:
        tail = word((1 << dropped) - 1)
        bits = (bits + (tail >> word(1)) + ((bits >> dropped) & 1)) & ~tail
    if exponent_bits < info.nexp:
        bias, reach = (1 << (info.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
        infinity = word(((1 << info.nexp) - 1) << info.nmant)
        sign, exponent = bits & word(1 << (width(x.dtype) - 1)), bits & infinity
        bits = jnp.where(exponent > word((bias + reach) << info.nmant), sign | infinity, bits)
        bits = jnp.where(exponent <= word((bias - reach) << info.nmant), sign, bits)
    return jnp.where(x != x, x, lax.bitcast_convert_type(bits, x.dtype))
