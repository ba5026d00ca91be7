"""The transcendental functions on pairs of real arrays. The sign of a zero picks the side of a branch cut."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.carriers.complex_numbers.arithmetic import (
    INF,
    NAN,
    ONE,
    ZERO,
    Pair,
    absolute,
    by_size,
    choose,
    divide,
    is_zero,
    multiply,
    size_ratio,
    with_sign,
)

_LOG_2, _HALF_PI = np.float32(np.log(2)), np.float32(np.pi / 2)
_HUGE = np.float32(2**24)  # beside which 1 is lost


def _times_i(z: Pair) -> Pair:
    return -z[1], z[0]


def _over_i(z: Pair) -> Pair:
    return z[1], -z[0]


def _plain_zero(x: Any) -> Any:
    """For where the CPU never gives -0.0, which would pick the other side of a later branch cut."""
    return jnp.where(x == 0, ZERO, x)


def _unless_zero(size: Any, sine: Any) -> Any:
    """Their product, which is 0 on the real axis even where the size overflows."""
    return jnp.where(sine == 0, sine, size * sine)


@functools.cache
def _on_cpu(function: Any, real: float, imag: float) -> Any:
    """Releases of JAX differ at special values, so this one is asked."""
    z = np.complex64(complex(real, imag))
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(lambda: function(lax.optimization_barrier(z))).lower().compile()())


def _cosine(z: Pair) -> Any:
    """Of the imaginary part. In C, and on later releases, an infinite real part needs no known angle."""
    cosine = lax.cos(z[1])
    return jnp.where((abs(z[0]) == INF) & (cosine != cosine), ONE, cosine) if _has_limits_of_c() else cosine


def _has_limits_of_c() -> bool:
    return bool(_on_cpu(lax.exp, -INF, NAN) == 0)


def exp(z: Pair) -> Pair:
    size, sine = lax.exp(z[0]), lax.sin(z[1])
    if _has_limits_of_c():
        sine = jnp.where((z[0] == -INF) & (sine != sine), ZERO, sine)
    return size * _cosine(z), _unless_zero(size, sine)


def exp2(z: Pair) -> Pair:
    """Earlier releases multiply by a complex log(2), which makes NaN of an infinite part."""
    is_scaled = _on_cpu(lax.exp2, -INF, 0) == 0
    return exp((_LOG_2 * z[0], _LOG_2 * z[1]) if is_scaled else multiply((_LOG_2, ZERO), z))


def expm1(z: Pair) -> Pair:
    x, y = z
    half_sine = lax.sin(y * 0.5)
    return lax.expm1(x) * lax.cos(y) - 2 * half_sine * half_sine, jnp.where(y == 0, ZERO, lax.exp(x) * lax.sin(y))


def _log_of_size(z: Pair) -> Pair:
    """Two terms whose sum is log |z|: the log of the larger part, and the rest."""
    large, small = by_size(z)
    ratio = size_ratio(large, small)
    return lax.log(large), 0.5 * lax.log1p(ratio * ratio)


def log(z: Pair) -> Pair:
    return lax.add(*_log_of_size(z)), lax.atan2(z[1], z[0])


def log2(z: Pair) -> Pair:
    size, angle = log(z)
    return size / _LOG_2, angle / _LOG_2


def log1p(z: Pair) -> Pair:
    x, y = z
    size, angle = log((1 + x, y))
    return jnp.where(abs(x) + abs(y) < 0.5, 0.5 * lax.log1p(x * (2 + x) + y * y), size), angle


def sqrt(z: Pair) -> Pair:
    x, y = z
    # Powers of two keep |x| + |z| from overflowing, and its half from underflowing.
    before, after = choose(abs(x) + abs(y) > 1, (np.float32(0.125), np.float32(2)), (np.float32(2), np.float32(0.5)))
    large = after * lax.sqrt(abs(x) * before + absolute((x * before, y * before)))
    small = jnp.where(large == 0, ZERO, abs(y) / (2 * large))
    real, imag = choose(abs(y) == INF, (INF, INF), choose(x < 0, (small, large), (large, small)))
    return real, jnp.where(is_zero(z), ZERO, with_sign(imag, y))


def sqrt_as_on_cpu(z: Pair) -> Pair:
    """JAX 0.4.34 gives -1j for the root of `-(1 + 0j)`, as C and NumPy do. Later releases give 1j."""
    return sqrt(z if _on_cpu(lax.sqrt, -1, -0.0).imag < 0 else (z[0], _plain_zero(z[1])))


def absolute_as_on_cpu(z: Pair) -> Any:
    """On later releases an infinite part outweighs a NaN."""
    if np.isnan(_on_cpu(lax.abs, INF, NAN)):
        return absolute(z)
    return jnp.where((abs(z[0]) == INF) | (abs(z[1]) == INF), INF, absolute(z))


def rsqrt(z: Pair) -> Pair:
    x, y = sqrt(z)
    size = absolute((x, y))
    infinite = (abs(z[0]) == INF) | (abs(z[1]) == INF)
    return choose(
        is_zero(z), (INF, NAN), choose(infinite, (ZERO, with_sign(ZERO, -z[1])), (x / size / size, -y / size / size))
    )


def power(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    size, angle = absolute(z), lax.atan2(b, a)
    scale = lax.pow(size, c) * lax.exp(-d * angle)
    phase = c * angle + d * lax.log(size)
    result = scale * lax.cos(phase), scale * lax.sin(phase)
    result = choose((size == 0) & (d == 0) & (c > 0), (ZERO, ZERO), result)
    result = choose((a == INF) & (b == 0) & (d == 0) & (c == c), (jnp.where(c > 0, INF, ZERO), ZERO), result)
    return choose(is_zero(w) | ((a == 1) & (b == 0)), (ONE, ZERO), result)


def _sinh_and_cosh(x: Any) -> Pair:
    up, down = lax.expm1(x), lax.expm1(-x)
    return (up - down) * 0.5, (up + down) * 0.5 + 1


def sin(z: Pair) -> Pair:
    x, y = z
    odd, even = _sinh_and_cosh(y)
    return jnp.where(x == 0, ZERO, lax.sin(x) * even), lax.cos(x) * odd


def cos(z: Pair) -> Pair:
    x, y = z
    odd, even = _sinh_and_cosh(y)
    return lax.cos(x) * even, jnp.where(x == 0, ZERO, -lax.sin(x) * odd)


def sinh(z: Pair) -> Pair:
    x, y = z
    return _plain_zero(lax.sinh(x) * _cosine(z)), _plain_zero(_unless_zero(lax.cosh(x), lax.sin(y)))


def cosh(z: Pair) -> Pair:
    x, y = z
    return lax.cosh(x) * _cosine(z), _plain_zero(_unless_zero(lax.sinh(x), lax.sin(y)))


def tanh(z: Pair) -> Pair:
    x, y = z
    (odd, even), sine, cosine = _sinh_and_cosh(x), lax.sin(y), lax.cos(y)
    scale = odd * odd + cosine * cosine
    flat = abs(x) > 40  # the squares would soon overflow
    real = jnp.where(flat & ((abs(x) == INF) | (sine == sine)), with_sign(ONE, x), odd * even / scale)
    real = jnp.where(real == 0, with_sign(ZERO, x), real)
    imag = jnp.where(y == 0, ZERO, sine * cosine / scale)
    return real, jnp.where((abs(x) == INF) & (imag != imag), ZERO, imag)


def tan(z: Pair) -> Pair:
    return _over_i(tanh(_times_i(z)))


def _arcsine_parts(z: Pair) -> Pair:
    """The side that is adjacent to the angle Re asin z when Re z is opposite, and Im asin z.

    Kahan's formulas ("Branch cuts for complex elementary functions", 1987), which never cancel.
    """
    x, y = abs(z[0]), abs(z[1])
    (a, b), (c, d) = sqrt((1 - x, y)), sqrt((1 + x, y))
    huge = x + y > _HUGE
    height = jnp.where(huge, _LOG_2 + lax.add(*_log_of_size(z)), lax.asinh(a * d + b * c))
    return jnp.where(huge, y, a * c + b * d), jnp.where(z[1] < 0, -height, height)


def asin(z: Pair) -> Pair:
    adjacent, height = _arcsine_parts(z)
    return lax.atan2(z[0], adjacent), height


def acos(z: Pair) -> Pair:
    adjacent, height = _arcsine_parts(z)
    return lax.atan2(adjacent, z[0]), -height


def asinh(z: Pair) -> Pair:
    return _over_i(asin(_times_i(z)))


def acosh(z: Pair) -> Pair:
    angle, height = acos(z)
    return abs(height), jnp.where(z[1] < 0, -angle, angle)


def atanh(z: Pair) -> Pair:
    x, y = abs(z[0]), z[1]
    gap, size = absolute((1 - x, y)), absolute(z)
    # Next to the pole the argument of log1p would overflow.
    real = jnp.where(gap < 1e-9, 0.5 * (_LOG_2 - lax.log(gap)), 0.25 * lax.log1p(4 * (x / gap) / gap))
    imag = 0.5 * lax.atan2(2 * y, (1 - x) * (1 + x) - y * y)
    far = jnp.where(size == INF, ZERO, (x / size) * (1 / size)), with_sign(_HALF_PI, y)
    real, imag = choose(size > _HUGE, far, (real, imag))
    return jnp.where(z[0] < 0, -real, real), imag


def atan(z: Pair) -> Pair:
    return _over_i(atanh(_times_i(z)))


def atan2(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = multiply(z, z), multiply(w, w)
    return _over_i(log(divide((w[0] - z[1], w[1] + z[0]), sqrt((a + c, b + d)))))
