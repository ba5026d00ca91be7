"""The LU factorization, with LAPACK's choice of pivots."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    columns_of,
    less_product,
    magnitude,
    magnitude_bits,
    matmul,
    over,
    rows_of,
    settled,
    take_rows,
    unrolled,
    window,
    with_rows,
    with_window,
)
from metalsafe.rewrites.algorithms.linalg.panels import sweep
from metalsafe.rewrites.algorithms.linalg.solves import triangular_solve

_FEW_ROWS = 8  # so few are compared one by one, which needs no reduction and no gather


def lu(a: Any) -> tuple[Any, Any, Any]:
    """The two factors in one matrix, the row that each step exchanged, and the resulting order of the rows."""
    return _factor(a, unrolled(a, 48))


def _factor(a: Any, most: int) -> tuple[Any, Any, Any]:
    """Writes out the steps of at most so many columns."""
    if min(a.shape[1:]) <= most:
        return _eliminate(a)
    narrow = unrolled(a, 32)
    return sweep(lambda panel: _factor(panel, narrow), _update, a, narrow)


def _eliminate(a: Any) -> tuple[Any, Any, Any]:
    batch, rows, columns = a.shape
    finished, pivots, positions = [], [], rows_of(a)
    for j in range(min(rows, columns)):
        best, row = _pivot_among_few(a, j) if rows <= _FEW_ROWS else _pivot(a, j)
        finished.append(row)
        pivots.append(best + j)
        a = jnp.where(positions[:, j + 1 :] == pivots[-1], a[:, :1], a[:, 1:])
        pivot = row[:, :, j : j + 1]
        factors = over(a[:, :, j : j + 1], jnp.where(pivot == 0, 1, pivot))
        a = jnp.where(columns_of(a) > j, less_product(a, factors, row), jnp.where(columns_of(a) == j, factors, a))
        a = settled(a, j)
    # Undoing the exchanges tells where each row came from.
    order = lax.broadcasted_iota(np.int32, (batch, rows, 1), 1)
    for j, pivot in reversed(list(enumerate(pivots))):
        order = jnp.where(order == j, pivot, jnp.where(order == pivot, j, order))
    return jnp.concatenate([*finished, a], 1), jnp.concatenate(pivots, 1)[..., 0], order[..., 0]


def _pivot(a: Any, column: int) -> tuple[Any, Any]:
    """The position of the first of the largest elements in the column, and its row."""
    best = lax.argmax(magnitude_bits(a[:, :, column : column + 1]), 1, np.int32)
    return best[..., None], take_rows(a, best)


def _pivot_among_few(a: Any, column: int) -> tuple[Any, Any]:
    best, row = jnp.zeros((len(a), 1, 1), np.int32), a[:, :1]
    sizes = magnitude(a[:, :, column : column + 1])
    largest = sizes[:, :1]
    for i in range(1, a.shape[1]):
        better = (size := sizes[:, i : i + 1]) > largest
        best, largest = jnp.where(better, i, best), jnp.where(better, size, largest)
        row = jnp.where(better, a[:, i : i + 1], row)
    return best, row


def _update(a: Any, order: Any, start: Any, panel: Any, pivots: Any, sources: Any) -> tuple[Any, Any, Any]:
    width = panel.shape[2]

    def in_place(rows: Any) -> Any:
        return jnp.where(rows < width, rows + start, rows)

    # Only the block's rows and the pivots' move.
    moved = jnp.concatenate([lax.broadcasted_iota(np.int32, pivots.shape, 1), pivots], 1)
    sources = in_place(take_rows(sources[..., None], moved)[..., 0])
    a, order = (with_rows(x, in_place(moved), take_rows(x, sources)) for x in (a, order))
    top, right = window(a, 1, start, width), columns_of(a) >= start + width
    top = jnp.where(right, triangular_solve(window(panel, 1, start, width), top, unit_diagonal=True), top)
    a = jnp.where(right & (rows_of(a) >= start + width), a - matmul(panel, top), a)
    return with_window(a, 1, start, top), order, in_place(pivots)
