"""The QR factorization as Householder reflections `I - tau v vᴴ`, stored as LAPACK stores them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    adjoint,
    columns_of,
    grown,
    keep,
    magnitude,
    matmul,
    over,
    over_real,
    rows_of,
    squared_size,
    sweep,
    unrolled,
)
from metalsafe.rewrites.algorithms.linalg.solves import substitute, substitute_backwards


def geqrf(a: Any) -> tuple[Any, Any]:
    """R with the vectors below it, and their taus."""
    if min(a.shape[1:]) > unrolled(a):
        a, _, taus = sweep(_step, a, lambda _: None)
        return a, taus
    (batch, rows, columns), above = a.shape, rows_of(a) <= columns_of(a)
    upper, lower, taus = [], [], []
    for j in range(min(rows, columns)):
        diagonal, tail, tau = _reflection(a[:, :, :1])
        vector, a = jnp.concatenate([jnp.ones_like(tau), tail], 1), a[:, :, 1:]
        a = a - vector * (tau.conj() * (vector.conj() * a).sum(1, keepdims=True))
        upper.append(jnp.concatenate([jnp.zeros((batch, 1, j), a.dtype), diagonal, a[:, :1]], 2))
        lower.append(jnp.concatenate([jnp.zeros((batch, j + 1, 1), a.dtype), tail], 1))
        taus.append(tau)
        a = a[:, 1:]
    r, vectors = grown(jnp.concatenate(upper, 1), a.shape[1], 0), grown(jnp.concatenate(lower, 2), 0, a.shape[2])
    return jnp.where(above, r, vectors), jnp.concatenate(taus, 1)[..., 0]


def _reflection(column: Any) -> tuple[Any, Any, Any]:
    """The real number that the column is reflected onto, the vector without its leading 1, and tau."""
    head, tail = column[:, :1], column[:, 1:]
    scale = magnitude(column).max(1, keepdims=True)  # the squares might overflow or vanish
    scaled = over_real(column, scale)
    norm = scale * lax.sqrt(squared_size(scaled).sum(1, keepdims=True))
    target = jnp.where(lax.bitcast_convert_type(head.real, np.int32) < 0, norm, -norm)
    needless = magnitude(tail).sum(1, keepdims=True) == 0
    if jnp.iscomplexobj(column):
        needless &= head.imag == 0
    gap = head - target
    return (
        jnp.where(needless, head, target),
        over(tail, jnp.where(needless, 1, gap)),
        keep(~needless, over_real(-gap, target)),
    )


def _step(a: Any, _: None, width: int, live_rows: Any, live_columns: Any) -> Any:
    panel, taus = geqrf(keep(live_rows, a[:, :, :width]))
    right = a[:, :, width:]
    right = jnp.where(live_rows & live_columns[..., width:], _reflect(panel, taus, right, inverse=True), right)
    return jnp.where(live_rows, panel, a[:, :, :width]), right[:, :width], right[:, width:], None, taus


def _reflect(a: Any, taus: Any, c: Any, *, inverse: bool) -> Any:
    """`Q @ c` or `Qᴴ @ c`. How much of each vector to subtract is the solution of a triangular system."""
    if not taus.shape[1]:
        return c
    a, taus = a[:, :, : taus.shape[1]], taus[..., None].conj() if inverse else taus[..., None]
    vectors = jnp.where(rows_of(a) == columns_of(a), 1, keep(rows_of(a) > columns_of(a), a))
    weighted = taus * adjoint(vectors)
    solve = substitute if inverse else substitute_backwards
    return c - matmul(vectors, solve(matmul(weighted, vectors), matmul(weighted, c), unit_diagonal=True))


def householder_product(a: Any, taus: Any) -> Any:
    return _reflect(a, taus, jnp.broadcast_to(rows_of(a) == columns_of(a), a.shape).astype(a.dtype), inverse=False)


def ormqr(a: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> Any:
    if left:
        return _reflect(a, taus, c, inverse=transpose)
    return adjoint(_reflect(a, taus, adjoint(c), inverse=not transpose))
