"""Scatters of integers, which MPSGraph sets through float32 and cannot always compare."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_integer
from metalsafe.rewrites.algorithms.indices import at_targets
from metalsafe.rewrites.registry import Example, Macs, Match, defect, rules_of
from metalsafe.rewrites.rules.conditions import exceeds_float32
from metalsafe.rewrites.samples import array

rule = rules_of("Scatters")

_PAIR = array([3, 1], np.int32)
_LARGE = array([2**24 + 1, 2**32 - 5], np.uint32)
_DIGIT_BITS = 22  # float32 holds them exactly, and three cover 64 bits


@defect(
    "scatter",
    "dynamic_update_slice",
    symptom="rounds to float32 the integers that it sets, such as the PRNG keys that a scan stacks",
    source="applejax, pytorch#123024",
)
def scatter_rounds_integers(op: Op) -> bool:
    if op.name == "dynamic_update_slice":
        return any(map(exceeds_float32, op.inputs[:2]))
    return op.params["update_jaxpr"] is None and any(map(exceeds_float32, op.inputs[::2]))


@rule(
    scatter_rounds_integers,
    evidence="mac",
    example=Example(lambda x, i, u: x.at[i].set(u), np.zeros(5, np.uint32), _PAIR, _LARGE),
    near_miss=Example(lambda x, i, u: x.at[i].add(u), np.zeros(5, np.uint32), _PAIR, _LARGE),
)
def set_integer_bits(x: Any, *rest: Any, operation: str, original: Any, dimension_numbers: Any = None) -> Any:
    """Integers of 32 or 64 bits are set as the float32s that have the same bits."""
    bits = lax.bitcast_convert_type(x, np.float32)
    in_pairs = bits.ndim > x.ndim
    if operation == "dynamic_update_slice":
        update, *starts = rest
        starts += [starts[0].dtype.type(0)] * in_pairs
        return lax.bitcast_convert_type(original(bits, lax.bitcast_convert_type(update, np.float32), *starts), x.dtype)
    indices, updates = rest
    windows = (*dimension_numbers.update_window_dims, *[updates.ndim] * in_pairs)
    numbers = dimension_numbers._replace(update_window_dims=windows)
    bits = original(bits, indices, lax.bitcast_convert_type(updates, np.float32), dimension_numbers=numbers)
    return lax.bitcast_convert_type(bits, x.dtype)


def _compares_integers(op: Op, itemsize: int) -> Match | None:
    found = is_integer(op.output.dtype) and op.output.dtype.itemsize == itemsize
    return Match(large=any(map(exceeds_float32, op.inputs[::2]))) if found else None


@defect(
    "scatter-min",
    "scatter-max",
    symptom="has no scatter of minima or maxima of 64-bit integers",
    source="pytorch#141948",
)
def scatter_compares_int64(op: Op) -> Match | None:
    return _compares_integers(op, 8)


@defect(
    "scatter-min",
    "scatter-max",
    symptom="has no scatter of minima or maxima of 32-bit integers before macOS 15",
    source="pytorch#141948",
    macs=Macs(until_macos=(15,)),
)
def scatter_compares_int32(op: Op) -> Match | None:
    return _compares_integers(op, 4)


def _segment_maxima(x: Any) -> Any:
    return jax.ops.segment_max(x, array([0, 0, 2, 2], np.int32), 3)


@rule(
    scatter_compares_int64,
    evidence="compiler",
    example=Example(_segment_maxima, array([2**53 + 1, 2**53, -7, -(2**40)], np.int64), x64=True),
    near_miss=Example(_segment_maxima, array([1, 2, 3, 4])),
)
def compete_digit_by_digit(
    x: Any, indices: Any, updates: Any, *, large: bool, operation: str, dimension_numbers: Any, mode: Any
) -> Any:
    """A scatter of 64-bit minima or maxima becomes float32 ones of 22 bits each, the highest first.

    Only the elements that were best in the digits so far take part in the next round.
    """
    scatter, loser = (lax.scatter_max, -np.inf) if operation == "scatter-max" else (lax.scatter_min, np.inf)
    number, shifts = x.dtype.type, range(0, 8 * x.dtype.itemsize if large else 1, _DIGIT_BITS)[::-1]

    def digit(y: Any, shift: int) -> Any:
        y = y >> number(shift) if shift else y
        return (y if shift == shifts[0] else y & number(2**_DIGIT_BITS - 1)).astype(np.int32).astype(np.float32)

    result, old_leads, new_leads = None, np.True_, np.True_
    for shift in shifts:
        old, new = jnp.where(old_leads, digit(x, shift), loser), jnp.where(new_leads, digit(updates, shift), loser)
        best = scatter(old, indices, new, dimension_numbers, mode=mode)
        old_leads, new_leads = old == best, new == at_targets(best, indices, new.shape, dimension_numbers, mode)
        whole = best.astype(np.int32).astype(x.dtype)
        result = whole if result is None else (result << number(_DIGIT_BITS)) | whole
    return result


@rule(
    scatter_compares_int32,
    evidence="compiler",
    example=Example(_segment_maxima, array([2**30 + 1, 2**30, -7, -(2**30)], np.int32)),
    near_miss=Example(_segment_maxima, array([1, 2, 3, 4])),
)
def compete_in_float32(
    x: Any, indices: Any, updates: Any, *, large: bool, operation: str, dimension_numbers: Any, mode: Any
) -> Any:
    """A scatter of 32-bit minima or maxima becomes a float32 one, or two in turn if they may exceed 2^24."""
    options = {"large": large, "operation": operation, "dimension_numbers": dimension_numbers, "mode": mode}
    return compete_digit_by_digit(x, indices, updates, **options)
