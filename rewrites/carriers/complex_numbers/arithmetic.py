"""Arithmetic on pairs of real arrays, with the CPU's results for zeros, infinities and NaNs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Pair = tuple[Any, Any]
INF, NAN = np.float32(np.inf), np.float32(np.nan)
ZERO, ONE = np.float32(0), np.float32(1)


def is_negative(x: Any) -> Any:
    """True of -0.0 too."""
    return lax.bitcast_convert_type(x, np.int32) < 0


def with_sign(size: Any, sign: Any) -> Any:
    """`copysign`, for a size that is not negative."""
    return jnp.where(is_negative(sign), -size, size)


def choose(flag: Any, z: Pair, w: Pair) -> Pair:
    return jnp.where(flag, z[0], w[0]), jnp.where(flag, z[1], w[1])


def is_zero(z: Pair) -> Any:
    return (z[0] == 0) & (z[1] == 0)


def by_size(z: Pair) -> Pair:
    """The larger and the smaller of the parts' sizes."""
    x, y = abs(z[0]), abs(z[1])
    return choose(x < y, (y, x), (x, y))


def size_ratio(large: Any, small: Any) -> Any:
    return jnp.where(large == small, ONE, small / large)


def absolute(z: Pair) -> Any:
    large, small = by_size(z)
    ratio = size_ratio(large, small)
    return large * lax.sqrt(1 + ratio * ratio)


def sign(z: Pair) -> Pair:
    size = absolute(z)
    return choose(size == 0, (ZERO, ZERO), (z[0] / size, z[1] / size))


def multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def divide(z: Pair, w: Pair) -> Pair:
    """With the limits that C99 gives in place of NaN."""
    x, y = divide_by_constant(z, w)
    return choose((x != x) & (y != y), _limit_of_quotient(z, w), (x, y))


def divide_by_constant(z: Pair, w: Pair) -> Pair:
    """Smith's method, which squares nothing. The CPU multiplies by a constant's reciprocal, and so has no limits."""
    (a, b), (c, d) = z, w
    steep = abs(c) < abs(d)
    large, small = choose(steep, (d, c), (c, d))
    ratio = small / large
    scale = large + small * ratio
    a_part, b_part = a * ratio, b * ratio
    x, y = choose(steep, (a_part + b, b_part - a), (a + b_part, b - a_part))
    return x / scale, y / scale


def divide_by_real(z: Pair, w: Pair) -> Pair:
    """C99's limits then come to this: a part takes no NaN from the other if it is infinite, or is divided by 0."""
    (a, b), (c, d) = z, w
    ratio = d / c
    a_part, b_part = a * ratio, b * ratio
    return (a + jnp.where(a_part == 0, b_part, ZERO)) / c, (b - jnp.where(b_part == 0, a_part, ZERO)) / c


def divide_by_real_constant(z: Pair, w: Pair) -> Pair:
    """The products with the divisor's imaginary 0 spread a NaN to the other part, as on the CPU."""
    (a, b), (c, d) = z, w
    ratio = d / c
    return (a + b * ratio) / c, (b - a * ratio) / c


def _limit_of_quotient(z: Pair, w: Pair) -> Pair:
    def direction(pair: Pair) -> tuple[Any, Pair]:
        x, y = (abs(part) == INF for part in pair)
        return x | y, choose(
            x | y, (with_sign(jnp.where(x, ONE, ZERO), pair[0]), with_sign(jnp.where(y, ONE, ZERO), pair[1])), pair
        )

    (top_infinite, top), (bottom_infinite, (c, d)) = direction(z), direction(w)
    scale = jnp.where(top_infinite == bottom_infinite, NAN, jnp.where(top_infinite, INF, ZERO))
    x, y = multiply(top, (c, -d))
    pole = with_sign(INF, w[0])
    return choose(is_zero(w), (pole * z[0], pole * z[1]), (scale * x, scale * y))


def integer_power(z: Pair, y: int) -> Pair:
    if y <= 0:
        return divide((ONE, ZERO), integer_power(z, -y)) if y else (ONE, ZERO)
    product = None
    while y:
        if y & 1:
            product = z if product is None else multiply(product, z)
        z, y = multiply(z, z), y >> 1
    assert product is not None
    return product


def maximum(z: Pair, w: Pair) -> Pair:
    return choose(jnp.where(z[0] == w[0], z[1] > w[1], z[0] > w[0]), z, w)


def minimum(z: Pair, w: Pair) -> Pair:
    return choose(jnp.where(z[0] == w[0], z[1] < w[1], z[0] < w[0]), z, w)
