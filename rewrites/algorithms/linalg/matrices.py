"""What the factorizations share. Every array is a stack of matrices, with one batch axis in front."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import padded


def unrolled(a: Any) -> int:
    """The most columns that are handled one by one without a loop. A complex one takes several times the operations."""
    return 8 if jnp.iscomplexobj(a) else 16


def matmul(a: Any, b: Any) -> Any:
    return lax.batch_matmul(a, b, lax.Precision.HIGHEST)


def transpose(a: Any) -> Any:
    return lax.transpose(a, (0, 2, 1))


def adjoint(a: Any) -> Any:
    return transpose(a).conj()


def rows_of(a: Any) -> Any:
    return lax.broadcasted_iota(np.int32, (1, a.shape[1], 1), 1)


def columns_of(a: Any) -> Any:
    return lax.broadcasted_iota(np.int32, (1, 1, a.shape[2]), 2)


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


def squared_size(a: Any) -> Any:
    return a.real * a.real + a.imag * a.imag if jnp.iscomplexobj(a) else a * a


def magnitude(a: Any) -> Any:
    """What LAPACK picks pivots by."""
    return abs(a.real) + abs(a.imag) if jnp.iscomplexobj(a) else abs(a)


def not_a_number(dtype: Any) -> Any:
    return np.array(complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)


def grown(a: Any, rows: int, columns: int) -> Any:
    """With that many more rows and columns of zeros."""
    return padded(a, 0, [(0, 0), (0, rows), (0, columns)])


def blocking(size: int, narrow: int) -> tuple[int, int]:
    """How many blocks cover a size above the `narrow` one that is unrolled, and their width.

    Wide blocks are split again in an inner loop, so that few steps touch the whole of a large matrix.
    """
    unit = 1
    while size > 2 * unit * narrow**2:
        unit *= narrow
    count = -(-size // (unit * narrow))
    return count, -(-size // (count * unit)) * unit


Step = Callable[[Any, Any, int, Any, Any], tuple[Any, Any, Any, Any, Any]]


def sweep(step: Step, a: Any, state: Callable[[int], Any]) -> tuple[Any, Any, Any]:
    """Factors a matrix a panel of columns at a time, in one loop whose slices all have fixed positions.

    After each step the matrix is rotated up and left by the panel's width, so the unfinished part is always in the top
    left corner, and the finished part is masked. `step(a, state, width, live_rows, live_columns)` gives the panel, the
    rows to the right of its top, the remainder, the next state, and an array with an element for each of the panel's
    columns. `state(rows)` gives the first state. The result is the matrix, the last state and those arrays joined.
    """
    batch, rows, columns = a.shape
    size = min(rows, columns)
    count, width = blocking(size, unrolled(a))
    end = count * width
    a = grown(a, max(end - rows, 0), max(end - columns, 0))

    def advance(carry: Any, _: None) -> Any:
        done, a, state = carry
        live_rows, live_columns = rows_of(a) < a.shape[1] - done, columns_of(a) < a.shape[2] - done
        panel, top, rest, state, noted = step(a, state, width, live_rows, live_columns)
        a = jnp.block([[rest, panel[:, width:]], [top, panel[:, :width]]])
        return (done + width, a, state), noted

    (_, a, last), noted = lax.scan(advance, (np.int32(0), a, state(a.shape[1])), None, count)
    a = jnp.roll(a, (end, end), (1, 2))[:, :rows, :columns]
    return a, last, None if noted is None else noted.transpose(1, 0, 2).reshape(batch, end)[:, :size]
