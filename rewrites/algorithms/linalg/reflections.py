"""The QR factorization as Householder reflections `I - tau v vᴴ`, stored as LAPACK stores them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    adjoint,
    columns_of,
    keep,
    less_product,
    matmul,
    over,
    over_real,
    rows_of,
    scaling,
    settled,
    squared_size,
    times_real,
    unrolled,
)
from metalsafe.rewrites.algorithms.linalg.panels import sweep
from metalsafe.rewrites.algorithms.linalg.solves import triangular_solve

_NEGLIGIBLE = np.float32(2.0**-100)  # a sum of squares whose terms may have underflowed
_MANY_ROWS = 1 << 15  # in the whole batch; reading them then costs more than launches and trips do


def geqrf(a: Any) -> tuple[Any, Any]:
    """R with the vectors below it, and their taus. The columns are scaled once, and not for each norm."""
    scale, is_tall = scaling(a, (1,)), len(a) * a.shape[1] >= _MANY_ROWS and 32 < min(a.shape[1:]) <= 128
    a, taus = _factor(times_real(a, scale), unrolled(a, 16 if is_tall else 32))
    return jnp.where(rows_of(a) <= columns_of(a), over_real(a, scale), a), taus


def _factor(a: Any, narrow: int) -> tuple[Any, Any]:
    if min(a.shape[1:]) <= narrow:
        return _column_by_column(a)
    return sweep(lambda panel: _factor(panel, narrow), _update, a, narrow)[:2]


def _column_by_column(a: Any) -> tuple[Any, Any]:
    """One reduction gives a column's norm and its products with all the later ones."""
    rows, columns, taus = rows_of(a), [], []
    for j in range(min(a.shape[1:])):
        column, top, below, on_diagonal = a[:, :, :1], a[:, j : j + 1], rows > j, rows == j
        tail = keep(below, column)
        products = (tail.conj() * a).sum(1, keepdims=True)
        head = top[:, :, :1]
        target, needless = _target(head, products[:, :, :1].real)
        gap = head - target
        vector = jnp.where(on_diagonal, 1, over(tail, jnp.where(needless, 1, gap)))
        columns.append(jnp.where(below, vector, jnp.where(on_diagonal, jnp.where(needless, head, target), column)))
        divisor = jnp.where(needless, np.float32(np.inf), -target)
        taus.append(over_real(gap, divisor))
        amounts, a = over_real(gap.conj() * top[:, :, 1:] + products[:, :, 1:], divisor), a[:, :, 1:]
        a = settled(jnp.where(rows > j - 1, less_product(a, vector, amounts), a), j)
    return jnp.concatenate([*columns, a], 2), jnp.concatenate(taus, 1)[..., 0]


def _target(head: Any, tail_squares: Any) -> tuple[Any, Any]:
    """The real number that the column is reflected onto, and whether it is left as it is."""
    squares = squared_size(head) + tail_squares
    norm = lax.sqrt(squares)
    is_done = (tail_squares == 0) & (head.imag == 0) if jnp.iscomplexobj(head) else tail_squares == 0
    return jnp.where(lax.bitcast_convert_type(head.real, np.int32) < 0, norm, -norm), is_done | (squares < _NEGLIGIBLE)


def _update(a: Any, order: Any, start: Any, panel: Any, taus: Any) -> tuple[Any, Any, Any]:
    vectors, live = _vectors(panel, start), (rows_of(a) >= start) & (columns_of(a) >= start + panel.shape[2])
    return jnp.where(live, _reflect(vectors, taus, a, inverse=True), a), order, taus


def _vectors(a: Any, start: Any = 0) -> Any:
    """With their leading ones, which lie on a diagonal from the row `start`."""
    below = rows_of(a) - start - columns_of(a)
    return jnp.where(below == 0, 1, keep(below > 0, a))


def _reflect(vectors: Any, taus: Any, c: Any, *, inverse: bool, zeros_from: int | None = None) -> Any:
    """`Q @ c` or `Qᴴ @ c`. How much of each vector to subtract is the solution of a triangular system.

    `zeros_from` is a row from which `c` holds only zeros.
    """
    if not taus.shape[1]:
        return c
    taus = taus[..., None].conj() if inverse else taus[..., None]
    overlaps = taus * matmul(vectors.conj(), vectors, (1, 1))
    products = taus * matmul(vectors[:, :zeros_from].conj(), c[:, :zeros_from], (1, 1))
    return c - matmul(vectors, triangular_solve(overlaps, products, lower=inverse, unit_diagonal=True))


def householder_product(a: Any, taus: Any) -> Any:
    identity = jnp.broadcast_to(keep(rows_of(a) == columns_of(a), np.ones((), a.dtype)), a.shape)
    return _reflect(_vectors(a[:, :, : taus.shape[1]]), taus, identity, inverse=False, zeros_from=a.shape[2])


def ormqr(a: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> Any:
    vectors = _vectors(a[:, :, : taus.shape[1]])
    if left:
        return _reflect(vectors, taus, c, inverse=transpose)
    return adjoint(_reflect(vectors, taus, adjoint(c), inverse=not transpose))
