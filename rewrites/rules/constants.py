"""What the plugin's compiler works out from constants, wrongly or slowly."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value, is_float, limits
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.samples import array, floats

rule = rules_of("Constants")

_LARGE = 1 << 14  # elements, beyond which a literal slows the compiler
_EXACT_IN_BFLOAT16 = 256


def _derived(value: Value) -> bool:
    """Whether the faulty folder may compute it. A literal's uses are folded earlier, and right."""
    return value.foldable and value.constant is None


@defect(
    "convert_element_type", symptom="folds True to -1.0 in a mask that it computes from constants", source="compiler"
)
def folded_mask_to_float(op: Op) -> bool:
    return op.inputs[0].dtype == np.bool_ and is_float(op.output.dtype) and _derived(op.inputs[0])


@rule(
    folded_mask_to_float,
    evidence="compiler",
    example=Example(lambda x: x * (jnp.arange(4) < 2), floats(4)),
    near_miss=Example(lambda x: x * (x < 1), floats(4)),
)
def mask_through_int32(mask: Any, *, out: Any) -> Any:
    """`float(mask)` becomes `float(int32(mask))`, for a mask such as `arange(n) < k`."""
    return mask.astype(np.int32).astype(out.dtype)


@defect(
    "convert_element_type", symptom="does not round a constant that it folds to 16 bits and back", source="compiler"
)
def folded_half_not_rounded(op: Op) -> bool:
    x, dtype = op.inputs[0], op.output.dtype
    if not (is_float(dtype) and dtype.itemsize == 2 and _derived(x)):
        return False
    return is_float(x.dtype) or (x.dtype.kind in "iu" and not x.within(-_EXACT_IN_BFLOAT16, _EXACT_IN_BFLOAT16))


def _round_trip(x: Any) -> Any:
    return (x * 9999.7).astype(np.float16).astype(np.float32)


@rule(
    folded_half_not_rounded,
    evidence="compiler",
    example=Example(lambda x: x + _round_trip(jnp.arange(9.0)), floats(9)),
    near_miss=Example(_round_trip, floats(9)),
)
def barrier_before_half(x: Any, *, original: Any) -> Any:
    """A value that is computed from constants goes through a barrier before it is rounded to a 16-bit float."""
    return original(lax.optimization_barrier(x))


@defect("div", "rem", symptom="folds an unsigned division of constants as a signed one", source="compiler")
def folded_unsigned_division(op: Op) -> bool:
    dtype = op.output.dtype
    if dtype.kind != "u" or not all(value.foldable for value in op.inputs):
        return False
    return not all(value.within(0, limits(dtype)[1] // 2) for value in op.inputs)


@rule(
    folded_unsigned_division,
    evidence="compiler",
    example=Example(lambda x: x + lax.iota(np.uint8, 3) * np.uint8(100) // 3, array([1, 2, 3], np.uint8)),
    near_miss=Example(lambda x: x + lax.iota(np.uint8, 3) * np.uint8(50) // 3, array([1, 2, 3], np.uint8)),
)
def barrier_before_division(x: Any, y: Any, *, original: Any) -> Any:
    """An unsigned constant goes through a barrier before it is divided, if either side may have its top bit set."""
    return original(lax.optimization_barrier(x), y)


@defect(
    "reduce_or",
    "reduce_and",
    "reduce_max",
    "reduce_min",
    symptom="refuses `any` or `all` of bools that it has folded to one value",
    source="compiler",
)
def reduces_folded_bools(op: Op) -> bool:
    return op.output.dtype == np.bool_ and op.inputs[0].foldable


@rule(
    reduces_folded_bools,
    evidence="compiler",
    example=Example(lambda x: x + (jnp.zeros((2, 4)) > 0).any(0), floats(4)),
    near_miss=Example(lambda x: (x > 0).any(0), floats(2, 4)),
)
def barrier_before_any(flags: Any, *, original: Any) -> Any:
    """Bools that are computed from constants go through a barrier before they are reduced."""
    return original(lax.optimization_barrier(flags))


def _stays_computed(value: Value, depth: int = 8) -> bool:
    """Whether it comes from stretching an array, which the compiler does not write out."""
    op = value.maker
    if op is None or not depth or value.scalar is not None:
        return False
    if op.name == "iota":
        return value.size > value.shape[op.params["dimension"]]
    stretches = op.name != "concatenate" and any(1 < x.size < value.size and x.scalar is None for x in op.inputs)
    return stretches or any(_stays_computed(x, depth - 1) for x in op.inputs[:3])


@defect(
    "eq", "ne", "lt", "le", "gt", "ge",
    symptom="stalls as it compares large constants element by element",
    source="compiler",
    modelled=False,
)  # fmt: skip
def compares_large_constants(op: Op) -> Match | None:
    x, y = op.inputs
    if op.output.size > _LARGE and x.foldable and y.foldable and not _stays_computed(op.output):
        return Match(smaller=int(y.size < x.size))
    return None


@rule(
    compares_large_constants,
    evidence="compiler",
    example=Example(lambda x: jnp.where(jnp.ones(x.shape) > 0, x, 0), floats(200, 100)),
    near_miss=Example(lambda x: jnp.where(jnp.eye(200, 100, dtype=bool), x, 0), floats(200, 100)),
)
def barrier_before_comparison(*operands: Any, smaller: int, original: Any) -> Any:
    """The smaller side of a comparison of large constants goes through a barrier, so that the GPU compares them."""
    return original(*(lax.optimization_barrier(x) if i == smaller else x for i, x in enumerate(operands)))


@defect("iota", symptom="writes every element of a long `arange` into the program", source="compiler", modelled=False)
def long_iota(op: Op) -> bool:
    return _LARGE < op.output.shape[op.params["dimension"]] <= 2**31 - 2**17  # so that the last row fits int32


@rule(
    long_iota,
    evidence="compiler",
    example=Example(lambda x: x + jnp.arange(x.size), floats(20_001)),
    near_miss=Example(lambda x: x + jnp.arange(x.size), floats(201)),
)
def iota_from_rows_and_columns(*, dimension: int, out: Any) -> Any:
    """A long `iota` becomes `row * width + column`, flattened, with rows about as long as they are many."""
    size = out.shape[dimension]
    root = math.isqrt(size)
    width = next((width for width in range(root, root // 4, -1) if size % width == 0), root)
    rows = -(-size // width)
    grid = (lax.iota(np.int32, rows) * np.int32(width)).reshape(rows, 1) + lax.iota(np.int32, width).reshape(1, width)
    flat = grid.reshape(-1)
    if flat.size > size:
        flat = lax.min(lax.slice(flat, [0], [size]), np.int32(size - 1))  # `min` tells the other rules its range
    return lax.broadcast_in_dim(flat.astype(out.dtype), out.shape, [dimension])
