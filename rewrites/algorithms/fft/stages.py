"""Cooley and Tukey's method, in Stockham's order: each stage turns the top digit of the input's index into the next
digit of the output's, and puts that where it belongs.

A stage is one real product, of the stacked parts with the real form of a small DFT matrix.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import padded_at_end, stacked_pair
from metalsafe.rewrites.algorithms.fft.radices import Stages, repeats_matrix
from metalsafe.rewrites.algorithms.fft.roots import Parts, roots, times, twiddles

_dot = functools.partial(lax.dot_general, precision=lax.Precision.HIGHEST)


def reshaped(z: Parts, *shape: int) -> Parts:
    return tuple(part.reshape(shape) for part in z)


def in_stages(
    z: Parts, stages: Stages, sign: int, *, kept: int | None = None, to_real: bool = False, halved: bool = False
) -> Parts:
    """Transforms the middle of three axes, with no scaling. The input is zero beyond its end.

    `kept` asks for the first elements alone, and `to_real` for the real part. With `halved`, the spectrum of a real
    input or output has only the elements whose lowest digit is at most half of its radix.
    """
    (before, given, after), radices = z[0].shape, [stage.radix for stage in stages]
    length, reads, writes = math.prod(radices), list(radices), list(radices)
    if not halved:
        reads[0], writes[-1] = -(-given * radices[0] // length), -(-(kept or length) * radices[-1] // length)
        z = tuple(padded_at_end(part, 0, 1, math.prod(reads)) for part in z)
    elif to_real:
        reads[-1] = radices[-1] // 2 + 1
    else:
        writes[0] = radices[0] // 2 + 1
    # The array is [before, high, digits still to read, low, after], and the output's index so far is high * step + low.
    high, low, step = 1, 1, 1
    for number, ((radix, is_product), read, written) in enumerate(zip(stages, reads, writes)):
        if number:
            table = twiddles(high, step, low, read, sign * high * step * radix)
            z = times(reshaped(z, before, high, read, -1, low * after), reshaped(table, 1, high, read, 1, low))
        parts = 1 if to_real and number == len(stages) - 1 else 2
        matrix = _matrix(sign * radix, (len(z), read), (parts, written), doubled=halved and parts == 1)
        if not number and after == 1:
            z = (_product_at_end if is_product else _sum_at_end)(reshaped(z, before, read, -1), matrix, parts)
            low, step = written, radix
        else:
            z = (_product_in_front if is_product else _sum_in_front)(reshaped(z, before, high, read, -1), matrix, parts)
            high *= written
    return tuple(part[:, :kept] for part in reshaped(z, before, -1, after))


@functools.lru_cache(maxsize=64)
def _matrix(order: int, rows: tuple[int, int], columns: tuple[int, int], *, doubled: bool) -> Any:
    """Each side is a number of parts times a number of digits. Equal stages share it, so a program holds it once."""
    table = roots(np.outer(np.arange(rows[1]), np.arange(columns[1])), order)
    if doubled:  # the rows that stand for their conjugates too
        table[1 : (abs(order) + 1) // 2] *= 2
    blocks = [[table.real, table.imag], [-table.imag, table.real]]
    return np.block([row[: columns[0]] for row in blocks[: rows[0]]]).astype(np.float32)


def _stacked(z: Parts) -> Any:
    """The parts one after the other along the last axis but one."""
    *outer, digit, inner = z[0].shape
    if len(z) == 1:
        return z[0]
    real, imag = reshaped(z, -1, digit * inner)
    return stacked_pair(real, imag, 1).reshape(*outer, 2 * digit, inner)


def _product_at_end(z: Parts, matrix: Any, parts: int) -> Parts:
    """From `[before, read, rest]` to `[before, rest, written]`."""
    return tuple(jnp.split(_dot(_stacked(z), matrix, (((1,), (0,)), ((), ()))), parts, 2))


def _product_in_front(z: Parts, matrix: Any, parts: int) -> Parts:
    """From `[before, high, read, rest]` to `[before, written, high, rest]`."""
    x = _stacked(z)
    if len(x) > 1 and repeats_matrix(matrix.size, x.size // len(x)):
        y = _dot(lax.broadcast(matrix, [len(x)]), x, (((1,), (2,)), ((0,), (0,))))
    else:
        y = _dot(matrix, x, (((0,), (2,)), ((), ())))
        y = y.swapaxes(0, 1) if len(x) > 1 else y.reshape(1, len(y), -1)
    return tuple(jnp.split(y, parts, 1))


def _sum_at_end(z: Parts, matrix: Any, parts: int) -> Parts:
    pieces = [piece for part in reshaped(z, len(z[0]), -1, 1) for piece in jnp.split(part, z[0].shape[1], 1)]
    return _written_out(pieces, matrix, parts, 2)


def _sum_in_front(z: Parts, matrix: Any, parts: int) -> Parts:
    before, high, read, _ = z[0].shape
    pieces = [piece for part in reshaped(z, before, 1, high, -1) for piece in jnp.split(part, read, 3)]
    return _written_out(pieces, matrix, parts, 1)


def _written_out(pieces: list[Any], matrix: Any, parts: int, axis: int) -> Parts:
    """The sum of each piece times its row of the matrix, which lies along that axis."""
    shape = (*pieces[0].shape[:axis], matrix.shape[1] // parts, *pieces[0].shape[axis + 1 :])
    spread = functools.cache(lambda row: lax.broadcast_in_dim(np.array(row), shape, [axis]))

    def total(rows: Any) -> Any:
        terms: dict[tuple[float, ...], Any] = {}
        for piece, row in zip(pieces, rows):  # half of the rows repeat another, but for the sign
            if tuple(row) in terms:
                terms[tuple(row)] += piece
            elif tuple(-row) in terms:
                terms[tuple(-row)] -= piece
            elif row.any():
                terms[tuple(row)] = piece
        products = [x if set(row) == {1} else x * spread(row) for row, x in terms.items()]
        return jnp.broadcast_to(functools.reduce(lax.add, products or [np.float32(0)]), shape)

    return tuple(map(total, np.split(matrix, parts, 1)))
