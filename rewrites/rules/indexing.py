"""Gathers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.algorithms.indices import batching_axes, clamped, columns_in_range, last_starts, leads
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.rules.conditions import exceeds_float32
from metalsafe.rewrites.samples import array, floats

rule = rules_of("Indexing")

_PAIR = array([1, 0], np.int32)


def _lasts(op: Op) -> tuple[int, ...]:
    return last_starts(op.inputs[0].shape, op.params["slice_sizes"], op.params["dimension_numbers"].start_index_map)


def _in_range(op: Op) -> bool:
    return all(columns_in_range(op.inputs[1], _lasts(op)))


def _fills(op: Op) -> bool:
    return bool(op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP)


@defect("gather", symptom="reads 0 for an index that is out of range", source="jax#16899, M3", modelled=False)
def gather_fills(op: Op) -> Match | None:
    # JAX's own lowering of this mode hides a reduction and comparisons from the other rules.
    return Match(lasts=None if _in_range(op) else _lasts(op)) if _fills(op) else None


@rule(
    gather_fills,
    evidence="mac",
    example=Example(jnp.take, floats(3), array([2, 7, -9], np.int32)),
    near_miss=Example(lambda x, i: x[i], floats(3), _PAIR),
)
def select_fill_value(
    x: Any, indices: Any, *, lasts: tuple[int, ...] | None, dimension_numbers: Any, fill_value: Any, original: Any
) -> Any:
    """A gather in `fill` mode becomes one with clamped indices, and a select where those are not the given ones."""
    inside = indices if lasts is None else clamped(indices, lasts)
    result = original(x, inside, mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS, fill_value=None, unique_indices=False)
    if lasts is None:
        return result
    same = lax.eq(inside, indices)
    kept = same.squeeze(-1) if len(lasts) == 1 else same.reshape(-1, len(lasts)).all(1).reshape(same.shape[:-1])
    axes = [axis for axis in range(result.ndim) if axis not in dimension_numbers.offset_dims]
    return lax.select(lax.broadcast_in_dim(kept, result.shape, axes), result, lax.full_like(result, fill_value))


@defect("gather", symptom="does not clamp the indices of a gather", source="jax#16899, M3")
def gather_not_clamped(op: Op) -> Match | None:
    if _fills(op):
        return None
    # Batching axes become further indices, which a narrow type may not hold.
    narrow = batching_axes(op.params["dimension_numbers"]) and op.inputs[1].dtype.itemsize < 4
    return Match(lasts=_lasts(op)) if narrow or not _in_range(op) else None


@rule(
    gather_not_clamped,
    evidence="mac",
    example=Example(lambda x, i: x[i], floats(3), array([2, 7, -9], np.int32)),
    near_miss=Example(lambda x, i: x[i % 3], floats(3), array([2, 7, -9], np.int32)),
)
def clamp_indices(x: Any, indices: Any, *, lasts: tuple[int, ...], original: Any) -> Any:
    """`x[i]` becomes `x[int32(clamp(0, i, size - window))]`."""
    return original(x, clamped(indices, lasts).astype(np.int32), unique_indices=False)


@defect("gather", symptom="rounds gathered integers to float32", source="M3")
def gather_rounds_integers(op: Op) -> bool:
    return exceeds_float32(op.inputs[0]) and not _fills(op)


@rule(
    gather_rounds_integers,
    evidence="mac",
    example=Example(lambda x, i: x[i], array([2**24 + 1, 2**31 - 1], np.int32), _PAIR),
    near_miss=Example(lambda x, i: (x & 0xFFFF)[i], array([2**24 + 1, 2**31 - 1], np.int32), _PAIR),
)
def gather_integer_bits(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: tuple[int, ...], original: Any, out: Any
) -> Any:
    """Integers of 32 or 64 bits, such as PRNG keys, are gathered as the float32s that have the same bits."""
    bits = lax.bitcast_convert_type(x, np.float32)
    if bits.ndim > x.ndim:
        dimension_numbers = dimension_numbers._replace(offset_dims=(*dimension_numbers.offset_dims, out.ndim))
        slice_sizes = (*slice_sizes, bits.shape[-1])
    gathered = original(bits, indices, dimension_numbers=dimension_numbers, slice_sizes=slice_sizes, fill_value=None)
    return lax.bitcast_convert_type(gathered, x.dtype)


@defect("gather", symptom="changes the bits of a gathered 16-bit NaN", source="M3", modelled=False)
def gather_changes_nan_bits(op: Op) -> bool:
    x = op.inputs[0]
    return is_float(x.dtype) and x.dtype.itemsize == 2 and not x.no_nan and not _fills(op)


@rule(
    gather_changes_nan_bits,
    group="nan",
    evidence="mac",
    example=Example(lambda x, i: x[i], array([np.nan, 1.5], np.float16), _PAIR),
    near_miss=Example(lambda x, i: x[i], array([np.nan, 1.5]), _PAIR),
)
def gather_half_bits(x: Any, indices: Any, *, original: Any) -> Any:
    """float16 and bfloat16 are gathered as the uint16s that have the same bits."""
    return lax.bitcast_convert_type(original(lax.bitcast_convert_type(x, np.uint16), indices, fill_value=None), x.dtype)


@defect("gather", symptom="loses the transpose that it adds to gather from a broadcast", source="compiler")
def gather_transposes_broadcast(op: Op) -> bool:
    numbers = op.params["dimension_numbers"]
    return op.inputs[0].broadcast and bool(batching_axes(numbers) or not leads(numbers.start_index_map))


@rule(
    gather_transposes_broadcast,
    evidence="compiler",
    example=Example(lambda x, i: jnp.broadcast_to(x, (3, 3))[:, i], floats(1, 3), _PAIR),
    near_miss=Example(lambda x, i: jnp.broadcast_to(x, (3, 3))[i], floats(1, 3), _PAIR),
)
def barrier_before_gather(x: Any, indices: Any, *, original: Any) -> Any:
    """A broadcast that is gathered along an inner axis goes through a barrier."""
    return original(lax.optimization_barrier(x), indices)
