"""The Cholesky and LU factorizations."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    adjoint,
    blocking,
    columns_of,
    keep,
    magnitude,
    matmul,
    not_a_number,
    over,
    over_real,
    rows_of,
    sweep,
    unrolled,
)
from metalsafe.rewrites.algorithms.linalg.solves import substitute


def cholesky(a: Any) -> Any:
    """The upper triangle is handed on unread."""
    factor, diagonal = _cholesky(a), rows_of(a) == columns_of(a)
    failed = (diagonal & (factor.real <= 0)).any((1, 2), keepdims=True)
    factor = jnp.where(diagonal, lax.sqrt(factor.real), jnp.where(rows_of(a) > columns_of(a), factor, a))
    return jnp.where(failed, not_a_number(a.dtype), factor)


def _cholesky(a: Any) -> Any:
    """For a matrix that may be tall. The diagonal keeps its squares, whose signs say whether it is definite."""
    batch, _, size = a.shape
    if size > unrolled(a):
        return sweep(_cholesky_step, a, lambda _: None)[0]
    columns = []
    for done in range(size):
        square = a[:, :1, :1]
        below = over_real(a[:, 1:, :1], lax.sqrt(square.real))
        columns.append(jnp.concatenate([jnp.zeros((batch, done, 1), a.dtype), square, below], 1))
        a = a[:, 1:, 1:] - below * below[:, : size - done - 1].reshape(batch, 1, size - done - 1).conj()
    return jnp.concatenate(columns, 2)


def _cholesky_step(a: Any, _: None, width: int, live_rows: Any, live_columns: Any) -> Any:
    panel, rest = keep(live_rows, _cholesky(a[:, :, :width])), a[:, width:, width:]
    update = matmul(panel[:, width:], adjoint(panel[:, width : a.shape[2]]))
    return panel, a[:, :width, width:], jnp.where(live_columns[..., width:], rest - update, rest), None, None


def lu(a: Any) -> tuple[Any, Any, Any]:
    """The two factors in one matrix, the row that each step exchanged, and the resulting order of the rows."""
    batch, rows, columns = a.shape

    def start(rows: int) -> Any:
        return lax.broadcasted_iota(np.int32, (batch, rows, 1), 1)

    if min(rows, columns) <= unrolled(a):
        return _unrolled_lu(a, start(rows))
    a, (order, _), pivots = sweep(_lu_step, a, lambda rows: (start(rows), np.int32(0)))
    return a, pivots, jnp.roll(order, math.prod(blocking(min(rows, columns), unrolled(a))), 1)[:, :rows, 0]


def _unrolled_lu(a: Any, order: Any) -> tuple[Any, Any, Any]:
    finished, pivots, sources = [], [], []
    for j in range(min(a.shape[1:])):
        size = magnitude(a[:, :, j : j + 1])
        # NaN counts as zero, so that a row of padding is never the best.
        best = lax.argmax(keep(size > 0, size), 1, np.int32)
        chosen = rows_of(a) == best[..., None]
        (row, a), (source, order) = _exchange(a, chosen), _exchange(order, chosen)
        pivot = row[:, :, j : j + 1]
        factors = over(a[:, :, j : j + 1], jnp.where(pivot == 0, 1, pivot))
        a = jnp.concatenate([a[:, :, :j], factors, a[:, :, j + 1 :] - factors * row[:, :, j + 1 :]], 2)
        finished.append(row)
        pivots.append(best + j)
        sources.append(source)
    return jnp.concatenate([*finished, a], 1), jnp.concatenate(pivots, 1), jnp.concatenate([*sources, order], 1)[..., 0]


def _exchange(a: Any, chosen: Any) -> tuple[Any, Any]:
    """The chosen row, and the others with the first in its place."""
    if a.shape[1] == 1:
        return a, a[:, 1:]
    return keep(chosen, a).sum(1, a.dtype, keepdims=True), jnp.where(chosen[:, 1:], a[:, :1], a[:, 1:])


def _lu_step(a: Any, state: Any, width: int, live_rows: Any, live_columns: Any) -> Any:
    order, done = state
    panel, pivots, moves = lu(keep(live_rows, a[:, :, :width]))
    a, order = (jnp.take_along_axis(x, moves[..., None], 1, mode="clip") for x in (a, order))
    top, rest, live_columns = a[:, :width, width:], a[:, width:, width:], live_columns[..., width:]
    top = jnp.where(live_columns, substitute(panel[:, :width], top, unit_diagonal=True), top)
    rest = jnp.where(live_rows[:, width:] & live_columns, rest - matmul(panel[:, width:], top), rest)
    state = jnp.roll(order, -width, 1), done + width
    return jnp.where(live_rows, panel, a[:, :, :width]), top, rest, state, pivots + done
