"""What the factorizations share. Every array is a stack of matrices, with one batch axis in front."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import padded


def unrolled(a: Any, real: int) -> int:
    """How many steps to write out, given that number for a real matrix. A complex step has thrice the operations."""
    return real // 2 if jnp.iscomplexobj(a) else real


def matmul(a: Any, b: Any, summed: tuple[int, int] = (2, 1)) -> Any:
    """Summed along these axes of the two, so that a transposed operand needs no copy."""
    return lax.dot_general(a, b, (([summed[0]], [summed[1]]), ([0], [0])), lax.Precision.HIGHEST)


def transpose(a: Any) -> Any:
    return lax.transpose(a, (0, 2, 1))


def adjoint(a: Any) -> Any:
    return transpose(a).conj()


def rows_of(a: Any) -> Any:
    return lax.broadcasted_iota(np.int32, (1, a.shape[1], 1), 1)


def columns_of(a: Any) -> Any:
    return lax.broadcasted_iota(np.int32, (1, 1, a.shape[2]), 2)


def diagonal_of(a: Any) -> Any:
    """As one row."""
    batch, rows, columns = a.shape
    flat = a[:, : min(rows, columns)].reshape(batch, 1, -1)
    return lax.slice_in_dim(flat, 0, None, columns + 1, 2)


def window(a: Any, axis: int, start: Any, size: int) -> Any:
    """Rows or columns from a position that a loop computes."""
    return lax.dynamic_slice_in_dim(a, start.astype(np.uint32), size, axis)


def with_window(a: Any, axis: int, start: Any, part: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(a, part, start.astype(np.uint32), axis)


def _among_all_rows(a: Any, rows: Any) -> Any:
    return (rows + lax.broadcasted_iota(np.int32, (len(a), 1), 0) * a.shape[1])[..., None]


def take_rows(a: Any, rows: Any) -> Any:
    """Each matrix's rows at its own positions, which have the shape (batch, count)."""
    numbers = lax.GatherDimensionNumbers((2,), (0,), (0,))
    return lax.gather(a.reshape(-1, a.shape[2]), _among_all_rows(a, rows), numbers, (1, a.shape[2]), mode="clip")


def with_rows(a: Any, rows: Any, new: Any) -> Any:
    numbers = lax.ScatterDimensionNumbers((2,), (0,), (0,))
    return lax.scatter(a.reshape(-1, a.shape[2]), _among_all_rows(a, rows), new, numbers, mode="clip").reshape(a.shape)


def keep(mask: Any, a: Any) -> Any:
    """Zero elsewhere, even for NaN."""
    return jnp.where(mask, a, np.zeros((), a.dtype))


def over_real(a: Any, divisor: Any) -> Any:
    return lax.complex(a.real / divisor, a.imag / divisor) if jnp.iscomplexobj(a) else a / divisor


def over(a: Any, divisor: Any) -> Any:
    """A complex quotient takes a third of the operations without its limits at zero and infinity."""
    if not jnp.iscomplexobj(divisor):
        return over_real(a, divisor)
    scale = jnp.maximum(abs(divisor.real), abs(divisor.imag))
    unit = over_real(divisor, scale)
    # No division follows another, since a compiler makes `x / s / s` into `x / (s * s)`, which overflows.
    inverse = 1 / squared_size(unit)
    return over_real(a * lax.complex(unit.real * inverse, -unit.imag * inverse), scale)


def less_product(a: Any, column: Any, row: Any) -> Any:
    """`a - column * row`, rounded in the same way wherever a compiler repeats it.

    One that fuses operations computes a chain of these anew for each use, with a fused multiply-add in only some of
    the copies. A nearly dependent column is mostly rounding, so it would not match its own pivot or norm. A select that
    changes nothing keeps the product and the difference apart.
    """

    def rounded(x: Any, y: Any) -> Any:
        product = lax.mul(x, y)
        return lax.select(lax.ne(product, product), lax.full_like(product, np.nan), product)

    if not jnp.iscomplexobj(a):
        return a - rounded(column, row)
    real = a.real - rounded(column.real, row.real) + rounded(column.imag, row.imag)
    return lax.complex(real, a.imag - rounded(column.real, row.imag) - rounded(column.imag, row.real))


def settled(a: Any, step: int) -> Any:
    """Asks for the matrix to be stored after every fourth step, which keeps the repeated chains short."""
    return lax.optimization_barrier(a) if step % 4 == 3 else a


def squared_size(a: Any) -> Any:
    return a.real * a.real + a.imag * a.imag if jnp.iscomplexobj(a) else a * a


def magnitude(a: Any) -> Any:
    """What LAPACK picks pivots by."""
    return abs(a.real) + abs(a.imag) if jnp.iscomplexobj(a) else abs(a)


def magnitude_bits(a: Any) -> Any:
    """Integers in the order of the magnitudes. Their maximum takes the GPU one pass, a float's two."""
    return lax.bitcast_convert_type(magnitude(a), np.int32)


def scaling(a: Any, axes: tuple[int, ...]) -> Any:
    """The power of two that brings the largest element near 2^45.

    Sums of squares then cannot overflow, and only what is 10^28 times smaller comes near to underflow.
    """
    one = 1 << 23  # in a float's exponent
    exponent = (magnitude_bits(a).max(axes, keepdims=True) & 255 * one) - 127 * one
    # Not by a division, which a compiler would merge with the one that undoes the scaling, and overflow.
    return lax.bitcast_convert_type((127 + 45) * one - jnp.maximum(exponent, -80 * one), np.float32)


def times_real(a: Any, factor: Any) -> Any:
    return lax.complex(a.real * factor, a.imag * factor) if jnp.iscomplexobj(a) else a * factor


def is_finite(a: Any) -> Any:
    return lax.is_finite(a.real) & lax.is_finite(a.imag) if jnp.iscomplexobj(a) else lax.is_finite(a)


def not_a_number(dtype: Any) -> Any:
    return np.array(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)


def grown(a: Any, rows: int, columns: int) -> Any:
    """With that many more rows and columns of zeros."""
    return padded(a, 0, [(0, 0), (0, rows), (0, columns)])
