"""Pieces that the rules for elementwise operations share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a float32 formula serve the 16-bit floats too, with one rounding at the end. It declines other types."""

    @functools.wraps(function)
    def widened(*operands: Any, **options: Any) -> Any:
        dtype = operands[0].dtype
        if dtype.name not in ("float16", "bfloat16", "float32"):
            return NotImplemented
        result = function(*(x.astype(np.float32) for x in operands), **options)
        return result if result is NotImplemented else result.astype(dtype)

    return widened


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The coefficients begin with the constant term."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def width(dtype: Any) -> int:
    return 8 * dtype.itemsize


def unsigned(dtype: Any) -> Any:
    """The unsigned integer type of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def bits_of(x: Any) -> Any:
    return lax.bitcast_convert_type(x, unsigned(x.dtype))


def high_product(x: Any, y: Any) -> Any:
    """The upper half of the double-width product of unsigned integers, by long multiplication of half words."""
    half = x.dtype.type(width(x.dtype) // 2)
    mask = x.dtype.type((1 << int(half)) - 1)
    x_high, x_low, y_high, y_low = x >> half, x & mask, y >> half, y & mask
    first = x_high * y_low + ((x_low * y_low) >> half)
    second = x_low * y_high + (first & mask)
    return x_high * y_high + (first >> half) + (second >> half)
