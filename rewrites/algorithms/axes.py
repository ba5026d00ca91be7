"""What the rules for products, reductions and windows share: their element types, and moving and padding axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from metalsafe.ir.nodes import is_float

Padding = Sequence[tuple[int, int]]
EXACT_IN_FLOAT32 = 2**24  # every integer up to this size


def is_half(dtype: Any) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def grouped(x: Any, *groups: Sequence[int]) -> Any:
    """The array with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return lax.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)


def split_axis(x: Any, axis: int, count: int) -> Any:
    """One axis as two, of which the first has this size."""
    return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])


def stacked_pair(x: Any, y: Any, axis: int) -> Any:
    """`stack([x, y], axis)` as a select, which fuses with the arithmetic before it where a concatenation would copy."""
    shape = (*x.shape[:axis], 2, *x.shape[axis:])
    x, y = (lax.broadcast_in_dim(z, shape, other_axes(len(shape), [axis])) for z in (x, y))
    return lax.select(lax.broadcast_in_dim(np.array([True, False]), shape, [axis]), x, y)


def strided(x: Any, axis: int, start: int, count: int, stride: int = 1) -> Any:
    return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis)


def padded(x: Any, fill: Any, padding: Padding, dilation: Sequence[int] | None = None) -> Any:
    """The array dilated and padded with a constant. Negative amounts crop it, by a slice."""
    amounts = [(max(low, 0), max(high, 0), step - 1) for (low, high), step in zip(padding, dilation or [1] * x.ndim)]
    if any(map(any, amounts)):
        x = lax.pad(x, np.array(fill, x.dtype), amounts)
    return lax.slice(x, [max(-low, 0) for low, _ in padding], [n + min(p[1], 0) for n, p in zip(x.shape, padding)])


def padded_at_end(x: Any, fill: Any, axis: int, size: int) -> Any:
    return padded(x, fill, [(0, size - x.shape[axis] if i == axis else 0) for i in range(x.ndim)])
