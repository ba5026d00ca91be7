"""Reductions over whole axes, and their running forms."""

import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.algorithms.axes import (
    grouped,
    is_half,
    other_axes,
    padded_at_end,
    split_axis,
    stacked_pair,
    strided,
)
from metalsafe.rewrites.algorithms.folds import (
    IN_TURN,
    MONOIDS,
    combine_by,
    elementwise,
    fold_pairs,
    identity,
    monoid_of,
)
from metalsafe.rewrites.registry import Example, Macs, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Reductions")

_NATIVE = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin")
_WITH_NAN = array([[1, np.nan, 2], [3, 5, 4]])


@plain_defect(
    "reduce",
    symptom="drops the initial value of a reduction, and all of its body but the first operation",
    source="jax#21384",
)
def custom_reduction(op: Op) -> bool:
    return True


@rule(
    custom_reduction,
    evidence="compiler",
    example=Example(lambda x: lax.reduce(x, -np.inf, jnp.logaddexp, [1]), floats(2, 3)),
    near_miss=Example(lambda x: lax.reduce(x, -np.inf, lax.max, [1]), floats(2, 3)),
)
def fold_elementwise(*operands: Any, jaxpr: Any, dimensions: tuple[int, ...], out: Any) -> Any:
    """`lax.reduce` applies its body to neighbouring elements, halving the array each time, and to the initial value.

    A body that is one addition, maximum or the like stays a reduction.
    """
    xs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    count = math.prod(xs[0].shape[axis] for axis in dimensions)
    if count == 1:  # the CPU leaves the initial value out
        return [x.reshape(out.shape) for x in xs]
    if monoid := monoid_of(jaxpr):
        total = lax.reduce(xs[0], identity(monoid, out.dtype), MONOIDS[monoid], dimensions)
        return MONOIDS[monoid](lax.broadcast(initial[0], out.shape), total)
    if (combine := elementwise(jaxpr)) is None:
        return NotImplemented
    xs = tuple(grouped(x, other_axes(x.ndim, dimensions), dimensions) for x in xs)
    terms = [fold_pairs(combine, xs)] if count > IN_TURN else [[x[:, i] for x in xs] for i in range(count)]
    totals = functools.reduce(combine, [[lax.broadcast(x, xs[0].shape[:1]) for x in initial], *terms])
    return [total.reshape(out.shape) for total in totals]


@plain_defect(
    "reduce_and",
    "reduce_or",
    "reduce_xor",
    symptom="runs a bitwise reduction as a logical one, and has none for xor",
    source="M3",
)
def bitwise_reduction(op: Op) -> bool:
    return op.name == "reduce_xor" or op.output.dtype != np.bool_


@rule(
    bitwise_reduction,
    evidence="mac",
    example=Example(lambda x: lax.reduce(x, 0, lax.bitwise_or, [0]), array([1, 2, 4], np.int32)),
    near_miss=Example(jnp.any, ints(3) > 4),
)
def fold_bits(x: Any, *, axes: tuple[int, ...], operation: str, out: Any) -> Any:
    """A reduction by integer and, or, or xor becomes a tree of the elementwise operation."""
    combine = combine_by(operation.removeprefix("reduce_"))
    return fold_pairs(combine, [grouped(x, other_axes(x.ndim, axes), axes)])[0].reshape(out.shape)


@plain_defect(
    *_NATIVE,
    symptom="aborts on a reduction over an axis outside the last four before macOS 15",
    source="jax#20112",
    macs=Macs(until_macos=(15,)),
)
def reduction_of_major_axis(op: Op) -> bool:
    return any(axis < op.inputs[0].ndim - 4 for axis in op.params["axes"])


@rule(
    reduction_of_major_axis,
    evidence="compiler",
    example=Example(lambda x: x.sum((0, 3)), floats(2, 3, 2, 3, 2)),
    near_miss=Example(lambda x: x.sum((1, 3)), floats(2, 3, 2, 3, 2)),
)
def reduce_at_low_rank(x: Any, *, axes: tuple[int, ...], original: Any, out: Any) -> Any:
    """The operand of a reduction is reshaped to at most four axes, after a transpose if that takes one."""
    runs = [list(run) for _, run in itertools.groupby(range(x.ndim), axes.__contains__)]
    if len(runs) > 4:
        runs = [other_axes(x.ndim, axes), sorted(axes)]
    reduced = tuple(i for i, run in enumerate(runs) if run[0] in axes)
    return original(grouped(x, *runs), axes=reduced).reshape(out.shape)


@plain_defect(
    "reduce_sum",
    "reduce_window_sum",
    symptom="gives a half-precision sum no wider type to accumulate in",
    source="compiler",
    modelled=False,
)
def half_precision_sum(op: Op) -> bool:
    return is_half(op.output.dtype)


@rule(
    half_precision_sum,
    evidence="compiler",
    example=Example(lambda x: lax.reduce(x, np.float16(0), lax.add, [0]), np.ones(5000, np.float16)),
    near_miss=Example(jnp.sum, floats(5)),
)
def sum_in_float32(x: Any, *, original: Any) -> Any:
    """A sum of float16 or bfloat16 is taken in float32 and rounded once."""
    return original(x.astype(np.float32)).astype(x.dtype)


def _may_hold_nan(op: Op) -> bool:
    return is_float(op.inputs[0].dtype) and not op.inputs[0].no_nan


@plain_defect("reduce_max", "reduce_min", symptom="skips NaN in a maximum or minimum over an axis", source="M3")
def reduction_drops_nan(op: Op) -> bool:
    return _may_hold_nan(op)


@rule(
    reduction_drops_nan,
    group="nan",
    evidence="mac",
    example=Example(lambda x: x.max(1), _WITH_NAN),
    near_miss=Example(lambda x: x.max(1), ints(2, 3)),
)
def keep_nan_in_reduction(x: Any, *, axes: tuple[int, ...], original: Any) -> Any:
    """`x.max()` becomes `where(any(x != x), nan, x.max())`, and so does `min`."""
    result = original(x)
    return lax.select(jnp.any(x != x, axes), jnp.full_like(result, np.nan), result)


@plain_defect("argmax", "argmin", symptom="does not find the NaN in `argmax` or `argmin`", source="jax#21821")
def argmax_misses_nan(op: Op) -> bool:
    return _may_hold_nan(op)


@rule(
    argmax_misses_nan,
    group="nan",
    evidence="mac",
    example=Example(lambda x: x.argmax(1), _WITH_NAN),
    near_miss=Example(lambda x: x.argmax(1), ints(2, 3)),
)
def find_first_nan(x: Any, *, axes: tuple[int], original: Any, operation: str) -> Any:
    """`argmax(x)` becomes `argmax(where(any(x != x), x != x, x))`, and `argmin` likewise."""
    nan = x != x
    marks = nan.astype(x.dtype) if operation == "argmax" else -nan.astype(x.dtype)
    return original(jnp.where(jnp.any(nan, axes, keepdims=True), marks, x))


_RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min", "cumlogsumexp": "max"}
_BLOCK = 16
_LARGE = 1 << 17  # elements, from which the copies cost more than a longer program


@plain_defect(
    *_RUNNING,
    symptom="overwrites constants with the interior pads of a cumulative operation, or refuses its window",
    source="M3",
)
def cumulative_lowering(op: Op) -> bool:
    return True


@rule(
    cumulative_lowering,
    evidence="compiler",
    example=Example(lambda x: (jnp.cumsum(x), jnp.zeros(3)), floats(4)),
    near_miss=Example(jnp.sum, floats(4)),
)
def accumulate_by_shifts(x: Any, *, axis: int, reverse: bool, operation: str) -> Any:
    """`cumsum` and its kin combine the array with itself shifted by 1, 2, 4 and so on, in blocks if it is long.

    Each shift is a copy. So a large array is first shrunk twice, by blocks of four that are written out and fuse.
    """
    monoid = _RUNNING[operation]
    combine = jnp.logaddexp if operation == "cumlogsumexp" else MONOIDS[monoid]
    wide = x.astype(np.float32) if is_half(x.dtype) else x
    fill = identity(monoid, wide.dtype)

    def shifted(y: Any, axis: int, by: int) -> Any:
        front = lax.full_like(y, fill, shape=(*y.shape[:axis], by, *y.shape[axis + 1 :]))
        return lax.concatenate([front, strided(y, axis, 0, y.shape[axis] - by)], axis)

    def shift_and_combine(y: Any, axis: int) -> Any:
        for level in range((y.shape[axis] - 1).bit_length()):
            y = combine(shifted(y, axis, 2**level), y)
        return y

    def accumulate(y: Any, axis: int) -> Any:
        size = y.shape[axis]
        in_fours = size >= 8 and x.size >= _LARGE and y.size > x.size // 8
        if size <= 4 * _BLOCK and not in_fours:
            return shift_and_combine(y, axis)
        block = 4 if in_fours else _BLOCK
        count = -(-size // block)
        whole = padded_at_end(y, fill, axis, count * block)
        blocks = split_axis(whole, axis, count)
        if in_fours:
            a, b, c, totals = itertools.accumulate((strided(blocks, axis + 1, i, 1) for i in range(4)), combine)
            pairs = stacked_pair(a, b, axis + 1), stacked_pair(c, totals, axis + 1)
            blocks = stacked_pair(*pairs, axis + 1).reshape(blocks.shape)
        else:
            blocks = shift_and_combine(blocks, axis + 1)
            totals = strided(blocks, axis + 1, _BLOCK - 1, 1)
        before = shifted(accumulate(totals.squeeze(axis + 1), axis), axis, 1)
        before = lax.expand_dims(before, [axis + 1])
        return strided(combine(jnp.broadcast_to(before, blocks.shape), blocks).reshape(whole.shape), axis, 0, size)

    result = lax.rev(accumulate(lax.rev(wide, [axis]), axis), [axis]) if reverse else accumulate(wide, axis)
    return result.astype(x.dtype)
