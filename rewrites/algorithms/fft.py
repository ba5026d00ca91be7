"""The FFT as matrix products and elementwise operations on complex arrays, which are then carried as pairs.

A length is split into factors of at most `_RADIX`. Each factor costs one product with a small DFT matrix, so the work
is O(n log n) and the program has O(log n) operations. A length with a larger prime factor becomes a convolution.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_RADIX = 64
_DIGIT = 128  # the most that a table of roots has along one axis
_SMALL = 8192  # the most elements of a chirp, or of its transform, that is embedded as a constant
# XLA's numbers for the four transforms. What holds them differs between JAX releases.
_FFT, _IFFT, _RFFT, _IRFFT = range(4)


def transform(x: Any, *, fft_type: Any, fft_lengths: Sequence[int], **_: Any) -> Any:
    kind = int(getattr(fft_type, "value", fft_type))
    if 0 in x.shape or not fft_lengths:
        return NotImplemented
    sign, length = 1 if kind in (_IFFT, _IRFFT) else -1, fft_lengths[-1]
    if kind != _IRFFT:
        x = _last_axis(x, sign, length // 2 + 1 if kind == _RFFT else length)
    for axis in range(-len(fft_lengths), -1):
        x = jnp.swapaxes(_last_axis(jnp.swapaxes(x, axis, -1), sign, x.shape[axis]), axis, -1)
    if kind == _IRFFT:
        return _real_inverse(x, length) * np.float32(1 / math.prod(fft_lengths))
    return _scaled(x, 1 / math.prod(fft_lengths)) if kind == _IFFT else x


def _scaled(z: Any, factor: float) -> Any:
    return lax.complex(z.real * np.float32(factor), z.imag * np.float32(factor))


def _roots(exponents: Any, order: int) -> Any:
    """exp(2πi * exponents / order), correctly rounded and with exact zeros."""
    return np.exp(2j * np.pi * (exponents % order / order)).round(14).astype(np.complex64)


def _matrix(rows: int, columns: int, order: int, sign: int) -> Any:
    return _roots(sign * np.outer(np.arange(rows), np.arange(columns)), order)


def _product(x: Any, axis: int, matrix: Any) -> Any:
    """Contracts that axis, and appends the new one. A real `x` stays real, which halves the work."""
    dtype = np.promote_types(x.dtype, matrix.dtype)
    return lax.dot_general(x, matrix, (((axis,), (0,)), ((), ())), lax.Precision.HIGHEST, dtype)


def _last_axis(x: Any, sign: int, kept: int) -> Any:
    """The first `kept` elements of the transform, not scaled."""
    length = x.shape[-1]
    rows = x.reshape(-1, length)
    if length == 1:
        rows = rows.astype(np.complex64)
    elif length <= _RADIX:
        rows = _product(rows, 1, _matrix(length, kept, length, sign))
    else:
        rows = (_in_stages if _radices(length) else _by_convolution)(rows, sign)[:, :kept]
    return rows.reshape(*x.shape[:-1], kept)


def _real_inverse(z: Any, length: int) -> Any:
    """The imaginary parts of the first element, and of the last one for an even length, are never read."""
    paired = (length - 1) // 2  # the elements after the first that stand for their conjugates too
    real, imag = z.real, z.imag[..., 1 : paired + 1]
    if length <= _RADIX:
        matrix = _matrix(real.shape[-1], length, length, 1)
        matrix[1 : paired + 1] *= 2
        even = _product(real, z.ndim - 1, matrix.real)
        return even - _product(imag, z.ndim - 1, matrix.imag[1 : paired + 1]) if paired else even
    zero = jnp.zeros_like(real[..., :1])
    real = jnp.concatenate([real, jnp.flip(real[..., 1 : paired + 1], -1)], -1)
    imag = jnp.concatenate([zero, imag, *[zero] * (1 - length % 2), -jnp.flip(imag, -1)], -1)
    return _last_axis(lax.complex(real, imag), 1, length).real


@functools.lru_cache(maxsize=1024)
def _radices(length: int) -> tuple[int, ...]:
    """The fewest factors of at most `_RADIX`, and of those the most even ones. Empty if there are none."""
    if length <= _RADIX:
        return (length,)
    splits = [(r, *rest) for r in range(2, _RADIX + 1) if length % r == 0 and (rest := _radices(length // r))]
    return min(splits, key=lambda split: (len(split), sum(split)), default=())


def _in_stages(x: Any, sign: int) -> Any:
    """Cooley and Tukey's method. Each stage turns the top digit of the input index into a digit of the output's."""
    (batch, length), done = x.shape, 1
    radices = _radices(length)
    for radix in radices:
        rest = length // (done * radix)
        x = _product(x.reshape(batch, radix, rest, done), 1, _matrix(radix, radix, radix, sign))
        if rest > 1:
            x = x * _twiddles(rest, radix, sign).reshape(1, rest, 1, radix)
        done *= radix
    return x.reshape(batch, *radices).transpose(0, *range(len(radices), 0, -1)).reshape(batch, length)


def _digits(length: int, least: int) -> list[Any]:
    """At least that many short arrays, each along its own axis, whose flattened sum starts with `arange(length)`."""
    count = next(count for count in itertools.count(least) if _DIGIT**count >= length)
    base = next(base for base in itertools.count(1) if base**count >= length)
    return list(np.ix_(*(np.arange(0, min(length, base ** (k + 1)), base**k) for k in reversed(range(count)))))


def _multiplied(tables: Sequence[Any]) -> Any:
    """The barriers keep the compiler from folding the small tables into a large one, which is slow."""
    return functools.reduce(lax.mul, map(lax.optimization_barrier, tables)) if len(tables) > 1 else tables[0]


def _twiddles(rows: int, radix: int, sign: int) -> Any:
    tables = [_roots(sign * digit[..., None] * np.arange(radix), rows * radix) for digit in _digits(rows, 1)]
    return _multiplied(tables).reshape(-1, radix)[:rows]


def _chirp(length: int, sign: int) -> Any:
    """exp(±πi k² / length). For a sum of digits, k² is a sum of terms that each depend on two of them."""
    if length <= _SMALL:
        return _roots(sign * np.arange(length) ** 2, 2 * length)
    digits, tables = _digits(length, 3), []
    for i, j in itertools.combinations(range(len(digits)), 2):
        squares = (digits[j] ** 2 if i == 0 else 0) + (digits[0] ** 2 if j == 1 else 0)
        tables.append(_roots(sign * (2 * digits[i] * digits[j] + squares), 2 * length))
    return _multiplied(tables).ravel()[:length]


def _by_convolution(x: Any, sign: int) -> Any:
    """Bluestein's method: 2jk = j² + k² - (k - j)² makes the transform a convolution, of any length that is enough."""
    batch, length = x.shape
    least = 2 * length - 1
    padded = min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 7))
    chirp = _chirp(length, sign)
    arrays: Any = np if padded <= _SMALL else jnp
    kernel = arrays.concatenate([chirp, arrays.zeros(padded - least, np.complex64), chirp[:0:-1]]).conj()[None]
    spectrum = (
        (np.fft.fft(kernel) / padded).astype(np.complex64)
        if arrays is np
        else _scaled(_in_stages(kernel, -1), 1 / padded)
    )
    signal = jnp.concatenate([x * chirp, jnp.zeros((batch, padded - length), np.complex64)], 1)
    return _in_stages(_in_stages(signal, -1) * spectrum, 1)[:, :length] * chirp
