"""Tridiagonal systems."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import magnitude, not_a_number, over

_ROWS_PER_TRIP = 8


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
