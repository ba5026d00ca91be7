"""Triangular and tridiagonal systems."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    blocking,
    columns_of,
    grown,
    keep,
    magnitude,
    matmul,
    not_a_number,
    over,
    rows_of,
    transpose,
    unrolled,
)

_ROWS_PER_TRIP = 8


def triangular_solve(
    a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Any:
    if conjugate_a:
        a = a.conj()
    if transpose_a == left_side:
        a, lower = transpose(a), not lower
    solve = substitute if lower else substitute_backwards
    return solve(a, b, unit_diagonal) if left_side else transpose(solve(a, transpose(b), unit_diagonal))


def substitute_backwards(a: Any, b: Any, unit_diagonal: bool) -> Any:
    """Solves `a @ x = b`, reading only the upper triangle."""
    return lax.rev(substitute(lax.rev(a, (1, 2)), lax.rev(b, (1,)), unit_diagonal), (1,))


def substitute(a: Any, b: Any, unit_diagonal: bool) -> Any:
    """Solves `a @ x = b`, reading only the lower triangle.

    Inverting the diagonal blocks would take fewer steps, but its residual grows with their condition number.
    """
    batch, size, _ = a.shape
    if size <= unrolled(a):
        rows = []
        for i in range(size):
            rows.append(b[:, :1] if unit_diagonal else over(b[:, :1], a[:, i : i + 1, i : i + 1]))
            b = b[:, 1:] - a[:, i + 1 :, i : i + 1] * rows[-1]
        return jnp.concatenate(rows, 1)
    count, width = blocking(size, unrolled(a))
    extra = count * width - size
    a, b = grown(a, extra, extra), grown(b, extra, 0)

    def bands(x: Any) -> Any:
        return x.reshape(batch, count, width, -1).transpose(1, 0, 2, 3)

    on_diagonal = jnp.eye(count, dtype=bool).reshape(count, 1, 1, count, 1)
    blocks = keep(on_diagonal, bands(a).reshape(count, batch, width, count, width)).sum(3)
    block_starts = np.int32(width) * lax.div(rows_of(a), np.int32(width))

    def advance(x: Any, band: Any) -> Any:
        start, block, left, target = band
        solved = substitute(block, target - matmul(left, x), unit_diagonal)
        return lax.dynamic_update_slice(x, solved, (np.int32(0), start, np.int32(0))), None

    steps = np.arange(count, dtype=np.int32) * width, blocks, bands(keep(columns_of(a) < block_starts, a)), bands(b)
    return lax.scan(advance, jnp.zeros_like(b), steps)[0][:, :size]


def tridiagonal_solve(below: Any, diagonal: Any, above: Any, b: Any, *, perturb_singular: bool = False) -> Any:
    """Elimination with row exchanges, as in LAPACK's gtsv. A singular system gives NaN."""
    if perturb_singular:
        return NotImplemented
    above = jnp.concatenate([above[:, :-1], jnp.zeros_like(above[:, :1])], 1)
    # Each row holds its three coefficients and then its right-hand sides.
    rows = jnp.concatenate([jnp.stack([below, diagonal, above], 2), b], 2).transpose(1, 0, 2)
    zero = jnp.zeros_like(rows[0, :, :1])

    def shifted(row: Any) -> Any:
        return jnp.concatenate([row[:, 1:3], zero, row[:, 3:]], 1)

    def eliminate(row: Any, following: Any) -> Any:
        stays = magnitude(row[:, :1]) >= magnitude(following[:, :1])
        pivot, other = jnp.where(stays, row, following), jnp.where(stays, following, row)
        return shifted(other - over(other[:, :1], pivot[:, :1]) * pivot), pivot

    def solve(later: Any, row: Any) -> Any:
        x = over(row[:, 3:] - row[:, 1:2] * later[0] - row[:, 2:3] * later[1], row[:, :1])
        return (x, later[0]), x

    last, upper = lax.scan(eliminate, shifted(rows[0]), rows[1:], unroll=_ROWS_PER_TRIP)
    upper = jnp.concatenate([upper, last[None]])
    _, x = lax.scan(solve, (jnp.zeros_like(b[:, 0]),) * 2, upper, reverse=True, unroll=_ROWS_PER_TRIP)
    singular = (upper[:, :, :1] == 0).any(0, keepdims=True)
    return jnp.where(singular, not_a_number(b.dtype), x).transpose(1, 0, 2)
