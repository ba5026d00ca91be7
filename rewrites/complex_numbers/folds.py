"""Reductions, cumulative operations and windows that mix the two parts, as elementwise operations on complex arrays.

Each takes a number of operations that grows with the logarithm of the length that it folds.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe import jax_private

Arrays = Sequence[Any]
Combine = Callable[[Arrays, Arrays], Arrays]


def reduce_with(function: Callable[..., Any], identity: complex, z: Any, *, axes: Sequence[int], **_: Any) -> Any:
    if not z.size:
        return jnp.full([n for axis, n in enumerate(z.shape) if axis not in axes], identity, z.dtype)
    return _halve(lambda x, y: [function(*x, *y)], [z], axes)


def reduce(*operands: Any, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> Arrays:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = [n for axis, n in enumerate(arrays[0].shape) if axis not in dimensions]
    starts, combine = (
        tuple(jnp.broadcast_to(start, shape) for start in starts),
        _elementwise(*jax_private.opened(jaxpr)),
    )
    return combine(starts, _halve(combine, arrays, dimensions)) if arrays[0].size else starts


def cumulate(function: Callable[..., Any], z: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
    return lax.associative_scan(function, z, reverse, axis)


def window_with(function: Callable[..., Any], identity: complex, z: Any, **params: Any) -> Arrays:
    return _windows(lambda x, y: [function(*x, *y)], [z], [np.complex64(identity)], params)


def window(*operands: Any, jaxpr: Any, consts: Arrays, **params: Any) -> Arrays:
    count = len(operands) // 2
    return _windows(_elementwise(jax_private.opened(jaxpr)[0], consts), operands[:count], operands[count:], params)


def _elementwise(jaxpr: Any, constants: Arrays) -> Combine:
    def combine(xs: Arrays, ys: Arrays) -> Arrays:
        on_rows = jax.vmap(functools.partial(jax_private.eval_jaxpr, jaxpr, constants))
        return [result.reshape(xs[0].shape) for result in on_rows(*(x.ravel() for x in (*xs, *ys)))]

    return combine


def _cut(arrays: Arrays, start: int, count: int, stride: int, axis: int) -> Arrays:
    return [lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis) for x in arrays]


def _halve(combine: Combine, arrays: Arrays, axes: Sequence[int]) -> Arrays:
    """Combines neighbours, so the order of the elements is kept."""
    shape = arrays[0].shape
    kept, length = [axis for axis in range(len(shape)) if axis not in axes], math.prod(shape[axis] for axis in axes)
    arrays = [x.transpose([*sorted(axes), *kept]).reshape(length, *(shape[axis] for axis in kept)) for x in arrays]
    while length > 1:
        half, odd = divmod(length, 2)
        pairs = combine(_cut(arrays, 0, half, 2, 0), _cut(arrays, 1, half, 2, 0))
        arrays = [jnp.concatenate([new, x[-1:]]) for new, x in zip(pairs, arrays)] if odd else pairs
        length = half + odd
    return [lax.squeeze(x, [0]) for x in arrays]


def _windows(combine: Combine, arrays: Arrays, starts: Arrays, params: dict[str, Any]) -> Arrays:
    padding = [(low, high, step - 1) for (low, high), step in zip(params["padding"], params["base_dilation"])]
    fold = combine
    if padded := any(map(any, padding)):
        # The CPU skips the padding, so a last array says which elements are real.
        arrays, fold = [*arrays, jnp.ones(arrays[0].shape, np.float32)], functools.partial(_if_present, combine)
        arrays = [lax.pad(x, np.zeros((), x.dtype), padding) for x in arrays]
    geometry = zip(params["window_dimensions"], params["window_strides"], params["window_dilation"])
    for axis, (width, stride, dilation) in reversed(list(enumerate(geometry))):
        arrays = _slide(fold, arrays, axis, width, stride, dilation)
    starts = [jnp.broadcast_to(start, arrays[0].shape) for start in starts]
    return fold([*starts, jnp.ones_like(arrays[-1])], arrays)[:-1] if padded else fold(starts, arrays)


def _if_present(combine: Combine, xs: Arrays, ys: Arrays) -> Arrays:
    has_x, has_y = xs[-1] > 0, ys[-1] > 0
    both = combine(xs[:-1], ys[:-1])
    return [*(jnp.where(has_x, jnp.where(has_y, z, x), y) for x, y, z in zip(xs, ys, both)), xs[-1] + ys[-1]]


def _slide(combine: Combine, arrays: Arrays, axis: int, width: int, stride: int, dilation: int) -> Arrays:
    """Windows of twice the span are made from those before, and one of them is used for each bit of the width."""
    count = (arrays[0].shape[axis] - (width - 1) * dilation - 1) // stride + 1
    pieces, span = [], 1
    while True:
        if width & span:
            pieces.append(_cut(arrays, width % span * dilation, count, stride, axis))
        if 2 * span > width:
            return functools.reduce(combine, pieces)
        length = arrays[0].shape[axis] - span * dilation
        arrays, span = (
            combine(_cut(arrays, 0, length, 1, axis), _cut(arrays, span * dilation, length, 1, axis)),
            2 * span,
        )
