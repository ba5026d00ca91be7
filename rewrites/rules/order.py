"""Sorting, the largest elements, and comparisons in total order."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float, is_integer, limits
from metalsafe.rewrites.algorithms.axes import grouped, is_half, other_axes
from metalsafe.rewrites.algorithms.selection import least, picked
from metalsafe.rewrites.registry import Example, Macs, Match, rules_of
from metalsafe.rewrites.rules.conditions import exceeds_float32, plain_defect
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Order")

_COMPARISONS = {"eq_to": lax.eq, "lt_to": lax.lt, "le_to": lax.le}
_MOST_SORTS = 2**22
_STABLE_ON_CPU = 16  # the longest row that the CPU's unstable sort handles by insertion


def _total_order(x: Any) -> Any:
    """Integers that compare as -NaN < -inf < -0 < 0 < inf < NaN."""
    if not is_float(x.dtype):
        return x
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, signed)
    return lax.select(bits < 0, bits ^ signed.type(np.iinfo(signed).max), bits)


def _canonical(x: Any, *, no_nan: bool = False) -> Any:
    """The array with one zero and one NaN."""
    x = lax.select(x == 0, jnp.zeros_like(x), x)
    return x if no_nan else lax.select(x != x, jnp.full_like(x, np.nan), x)


@plain_defect(*_COMPARISONS, symptom="runs a comparison in total order as a plain one", source="M3")
def total_order_ignored(op: Op) -> bool:
    return is_float(op.inputs[0].dtype)


@rule(
    total_order_ignored,
    evidence="mac",
    example=Example(lax.lt_to_p.bind, array([-0.0, 1]), array([0.0, np.nan])),
    near_miss=Example(lax.lt_to_p.bind, ints(2), ints(2) + 1),
)
def compare_bits(x: Any, y: Any, *, operation: str) -> Any:
    """A comparison of floats in total order, as in `searchsorted`, becomes one of integers made from their bits."""
    return _COMPARISONS[operation](_total_order(x), _total_order(y))


@plain_defect("sort", symptom="refuses a sort by several keys", source="M3")
def sort_by_several_keys(op: Op) -> bool:
    return op.params["num_keys"] > 1


@rule(
    sort_by_several_keys,
    evidence="mac",
    example=Example(lambda x, y: lax.sort((x, y), num_keys=2), ints(9, below=3), floats(9)),
    near_miss=Example(lambda x, y: lax.sort((x, y)), ints(9, below=3), floats(9)),
)
def sort_once_per_key(*operands: Any, dimension: int, num_keys: int) -> list[Any]:
    """A sort by several keys becomes one stable sort for each, from the last key to the first."""
    arrays = list(operands)
    for i in reversed(range(num_keys)):
        key, *arrays = lax.sort((arrays[i], *arrays[:i], *arrays[i + 1 :]), dimension, is_stable=True)
        arrays.insert(i, key)
    return arrays


@plain_defect("sort", symptom="sorts -0 before 0, and a negative NaN first", source="M3")
def sort_drops_comparator(op: Op) -> Match | None:
    return Match(no_nan=op.inputs[0].no_nan) if is_float(op.inputs[0].dtype) else None


@rule(
    sort_drops_comparator,
    evidence="mac",
    example=Example(jnp.argsort, array([0.0, -np.nan, -0.0, -2])),
    near_miss=Example(jnp.argsort, ints(4)),
)
def sort_by_canonical_key(*operands: Any, dimension: int, no_nan: bool) -> Any:
    """Floats are sorted by a copy in which all zeros are 0 and all NaNs are the positive one."""
    return lax.sort((_canonical(operands[0], no_nan=no_nan), *operands), dimension, is_stable=True)[1:]


@plain_defect(
    "sort", symptom="loses the positions after the 256th in a sort of 64-bit integers", source="pytorch#155560"
)
def sort_of_wide_keys(op: Op) -> Match | None:
    key = op.inputs[0]
    if is_integer(key.dtype) and key.dtype.itemsize == 8 and key.shape[op.params["dimension"]] > 256:
        return Match(fits=key.within(*limits(np.dtype(np.int32))))
    return None


@rule(
    sort_of_wide_keys,
    evidence="compiler",
    example=Example(jnp.argsort, (ints(512, below=99, dtype=np.int64) - 50) << 29, x64=True),
    near_miss=Example(jnp.argsort, ints(512, below=99)),
)
def sort_by_halves(key: Any, *others: Any, dimension: int, fits: bool) -> list[Any]:
    """A sort by 64-bit integers becomes a stable sort by their lower 32 bits, and another by their upper 32."""
    if fits:
        low, *rest = lax.sort((key.astype(np.int32), *others), dimension, is_stable=True)
        return [low.astype(key.dtype), *rest]
    shift = key.dtype.type(32)
    halves = (key >> shift).astype(f"{key.dtype.kind}4"), key.astype(np.uint32)
    high, low, *rest = sort_once_per_key(*halves, *others, dimension=dimension, num_keys=2)
    return [high.astype(key.dtype) << shift | low.astype(key.dtype), *rest]


@plain_defect("sort", symptom="gives wrong positions in a large sort along the first axis", source="pytorch#183885")
def sort_of_many_columns(op: Op) -> bool:
    """The report has 2^22 + 1 columns of 3, and no cause. So this avoids both so many sorts and so long a stride."""
    shape, axis = op.output.shape, op.params["dimension"]
    strided = math.prod(shape[axis + 1 :]) > 1
    return (op.output.size if strided else op.output.size // shape[axis]) > _MOST_SORTS


@rule(
    sort_of_many_columns,
    evidence="compiler",
    example=Example(lambda x: jnp.argsort(x, 0), lambda: floats(2, 2**22 + 1)),
    near_miss=Example(lambda x: jnp.argsort(x, 0), lambda: floats(3, 2**10 + 1)),
)
def sort_as_rows(*operands: Any, dimension: int, original: Any, out: Any) -> list[Any]:
    """A sort of over 2^22 elements is done along the last axis, and on at most 2^22 rows at a time."""
    others = other_axes(out.ndim, [dimension])
    arrays = [grouped(x, others, [dimension]) for x in operands]
    step = -(-len(arrays[0]) // -(-len(arrays[0]) // _MOST_SORTS))
    pieces = [original(*(x[i : i + step] for x in arrays), dimension=1) for i in range(0, len(arrays[0]), step)]
    return [_restored(lax.concatenate(parts, 0), out.shape, dimension) for parts in zip(*pieces)]


def _restored(rows: Any, shape: tuple[int, ...], axis: int) -> Any:
    """Rows that were taken along an axis of an array of this shape, put back along it."""
    return jnp.moveaxis(rows.reshape(*shape[:axis], *shape[axis + 1 :], -1), -1, axis)


@plain_defect("sort", symptom="rounds sorted integers to float32", source="M3")
def sort_rounds_integers(op: Op) -> Match | None:
    large = tuple(map(exceeds_float32, op.inputs))
    return Match(large=large) if any(large) else None


@rule(
    sort_rounds_integers,
    evidence="compiler",
    example=Example(jnp.sort, array([50000003, 50000001, -7], np.int32)),
    near_miss=Example(jnp.sort, ints(4, dtype=np.int16)),
)
def sort_integers_as_bits(*operands: Any, dimension: int, large: tuple[bool, ...]) -> list[Any]:
    """Integers that may exceed 2^24 pass through a sort as the float32 with the same bits, or as two of them."""
    words = [_as_floats(x) if hide else [x] for x, hide in zip(operands, large)]
    key = operands[:1] if large[0] else ()
    moved = iter(lax.sort((*key, *(x for parts in words for x in parts)), dimension, is_stable=True)[len(key) :])
    return [_from_floats([next(moved) for _ in parts], x.dtype) for x, parts in zip(operands, words)]


def _as_floats(x: Any) -> list[Any]:
    bits = lax.bitcast_convert_type(x, np.float32)
    return [bits[..., 0], bits[..., 1]] if x.dtype.itemsize == 8 else [bits]


def _from_floats(parts: list[Any], dtype: Any) -> Any:
    bits = jnp.stack(parts, -1) if len(parts) > 1 else parts[0]
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


@plain_defect("sort", symptom="aborts on a sort along an axis outside the last four", source="pytorch#184844")
def sort_of_major_axis(op: Op) -> bool:
    return bool(op.params["dimension"] < op.output.ndim - 4)


@rule(
    sort_of_major_axis,
    evidence="mac",
    example=Example(lambda x: jnp.sort(x, 0), floats(3, 2, 2, 2, 2)),
    near_miss=Example(lambda x: jnp.sort(x, 1), floats(3, 2, 2, 2, 2)),
)
def sort_three_axes(*operands: Any, dimension: int, original: Any, out: Any) -> list[Any]:
    """The operands of a sort are reshaped to three axes: those before the sorted one, that one, and those after."""
    shape = math.prod(out.shape[:dimension]), out.shape[dimension], -1
    return [x.reshape(out.shape) for x in original(*(x.reshape(shape) for x in operands), dimension=1)]


@plain_defect(
    "sort",
    symptom="aborts on an `argsort` of a single row or column before macOS 15.2",
    source="pytorch#135240",
    macs=Macs(until_macos=(15, 2)),
)
def sort_of_one_row(op: Op) -> bool:
    return len(op.inputs) > 1 and op.output.ndim > 1 and op.output.size == max(op.output.shape)


@rule(
    sort_of_one_row,
    evidence="mac",
    example=Example(lambda x: jnp.argsort(x, 0), floats(3, 1)),
    near_miss=Example(lambda x: jnp.argsort(x, 0), floats(3, 2)),
)
def sort_as_vector(*operands: Any, dimension: int, original: Any, out: Any) -> Any:
    """Several operands with only one axis longer than 1 are sorted as vectors."""
    if out.shape[dimension] == 1:
        return operands
    return [x.reshape(out.shape) for x in original(*(x.ravel() for x in operands), dimension=0)]


@plain_defect("top_k", symptom="never picks NaN or -inf in `top_k`, and rounds its integers", source="jax#21397")
def top_k_unreliable(op: Op) -> bool:
    # A JAX that gives it an axis also writes it as a composite, which the plugin refuses for any type.
    return "axis" in op.params or not is_integer(op.output.dtype) or exceeds_float32(op.inputs[0])


@rule(
    top_k_unreliable,
    evidence="mac",
    example=Example(lambda x: lax.top_k(x, 3), array([np.nan, -np.inf, np.inf, 0])),
    near_miss=Example(jnp.sort, floats(5)),
)
def top_k_by_sort(x: Any, *, k: int, out: Any, axis: int = -1) -> list[Any]:
    """`top_k` becomes a stable sort by the inverted bits of its operand, or a reduction for each of a few results.
    Of a long row it searches only the `k` runs with the largest maxima.
    """
    axis %= x.ndim
    rows = grouped(x, other_axes(x.ndim, [axis]), [axis])
    places = least(~_total_order(rows), k)
    return [_restored(result, out.shape, axis) for result in (picked(rows, places), places)]


@plain_defect("approx_top_k", symptom="refuses `approx_max_k` and `approx_min_k`", source="compiler")
def approximate_top_k(op: Op) -> bool:
    return True


@rule(
    approximate_top_k,
    evidence="compiler",
    example=Example(lambda x: lax.approx_max_k(x, 2), floats(8)),
    near_miss=Example(lambda x: lax.top_k(x, 2), floats(8)),
)
def exact_top_k(x: Any, *, reduction_dimension: int, is_max_k: bool, out: Any) -> Any:
    """`approx_max_k` and `approx_min_k` are computed like `top_k`, and so are exact, as they are on the CPU.

    Ties are the rule among 16-bit floats, and the CPU leaves them in the order of its unstable sort. So it gets those.
    """
    axis = reduction_dimension % x.ndim
    rows, count = grouped(x, other_axes(x.ndim, [axis]), [axis]), out.shape[axis]
    if is_half(x.dtype) and count > 1 and rows.shape[1] > _STABLE_ON_CPU:
        return NotImplemented
    keys = ~_total_order(_canonical(rows)) if is_max_k else _total_order(_canonical(rows))
    if count > 1:
        places = least(keys, count)
    else:  # here the CPU takes the last of a tie
        places = lax.broadcasted_iota(np.int32, rows.shape, 1)
        places = jnp.where(keys == keys.min(1, keepdims=True), places, np.int32(0)).max(1, keepdims=True)
    return [_restored(result, out.shape, axis) for result in (picked(rows, places), places)]
