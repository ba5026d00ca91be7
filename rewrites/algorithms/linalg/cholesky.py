"""The Cholesky factorization.

Until the end a factor's diagonal keeps its squares, whose signs say whether the matrix is definite.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import padded
from metalsafe.rewrites.algorithms.linalg.matrices import (
    columns_of,
    diagonal_of,
    grown,
    keep,
    less_product,
    matmul,
    not_a_number,
    over_real,
    rows_of,
    settled,
    unrolled,
    window,
    with_window,
)

_MANY_ELEMENTS = 1 << 20  # a loop's copies of so many cost more than compiling twice the columns
_BLOCK_WORK = 1 << 30  # of batch x size^3, for which a further block saves more arithmetic than its trip costs
_MOST_BLOCKS = 8


def cholesky(a: Any) -> Any:
    """The upper triangle is handed on unread."""
    size = a.shape[2]
    factor = _written_out(a) if size <= unrolled(a, 128 if a.size >= _MANY_ELEMENTS else 64) else _in_loops(a)
    squares = diagonal_of(factor).real
    factor = jnp.where(rows_of(a) > columns_of(a), factor, jnp.where(rows_of(a) == columns_of(a), lax.sqrt(squares), a))
    return jnp.where((squares <= 0).any(2, keepdims=True), not_a_number(a.dtype), factor)


def _eliminate(a: Any) -> Any:
    """The factor's columns for a tall matrix, one rank-one update each. What lies above the diagonal is junk."""
    batch, _, width = a.shape
    columns = []
    for j in range(width - 1):
        columns.append(column := a[:, :, :1])
        row = column[:, j + 1 : width].reshape(batch, 1, -1).conj()
        a = less_product(a[:, :, 1:], column, over_real(row, column[:, j : j + 1].real))
        a = settled(a, j)
    a = jnp.concatenate([*columns, a], 2)
    return jnp.where(rows_of(a) == columns_of(a), a, over_real(a, lax.sqrt(diagonal_of(a).real)))


def _times_adjoint(a: Any, b: Any) -> Any:
    return matmul(a, b.conj(), (2, 2))


def _written_out(a: Any) -> Any:
    size, width, panels = a.shape[2], unrolled(a, 32), []
    for start in range(0, size, width):
        panel = _eliminate(a[:, :, :width])
        panels.append(padded(panel, 0, [(0, 0), (start, 0), (0, 0)]))
        if start + width < size:
            a = a[:, width:, width:] - _times_adjoint(panel[:, width:], panel[:, width:])
    return jnp.concatenate(panels, 2)


def _in_loops(a: Any) -> Any:
    """A loop over blocks of columns, and in it one over panels, so that the elimination is compiled only once.

    A loop's shapes are fixed, so its products also multiply zeros. Each block's large product therefore has a branch of
    its own, with the exact shapes.
    """
    batch, size, _ = a.shape
    steps = -(-size // unrolled(a, 64))
    blocks = max(min(round((batch * size**3 / _BLOCK_WORK) ** 0.5), _MOST_BLOCKS, steps // 2), 1)
    steps = -(-steps // blocks)
    width = -(-size // (blocks * steps))
    span, extra = steps * width, blocks * steps * width - size
    if extra:
        a = grown(a, extra, extra)
        a = jnp.where((rows_of(a) == columns_of(a)) & (rows_of(a) >= size), 1, a)
    if blocks == 1:
        return _block(a, np.int32(0), width)[:, :size, :size]

    def updated(start: int, factor: Any) -> Any:
        block, done = a[:, start:, start : start + span], factor[:, start:, :start]
        block = block - _times_adjoint(done, done[:, :span]) if start else block
        return padded(block, 0, [(0, 0), (start, 0), (0, 0)])

    def advance(index: Any, factor: Any) -> Any:
        block = lax.switch(index, [functools.partial(updated, i * span) for i in range(blocks)], factor)
        return with_window(factor, 2, index * span, _block(block, index * span, width))

    return lax.fori_loop(0, blocks, advance, jnp.zeros_like(a))[:, :size, :size]


def _block(a: Any, top: Any, width: int) -> Any:
    """The factor's columns for a block whose diagonal starts in the row `top`, with zeros above the diagonal."""

    def advance(index: Any, factor: Any) -> Any:
        start = index * width
        panel = window(a, 2, start, width) - _times_adjoint(factor, window(factor, 1, top + start, width))
        panel = _eliminate(jnp.concatenate([window(panel, 1, top + start, width), panel], 1))
        below, squares = rows_of(a) - (top + start) - columns_of(panel), diagonal_of(panel)
        return with_window(factor, 2, start, jnp.where(below > 0, panel[:, width:], keep(below == 0, squares)))

    return lax.fori_loop(0, a.shape[2] // width, advance, jnp.zeros_like(a))
