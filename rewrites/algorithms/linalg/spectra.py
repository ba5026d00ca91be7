"""Eigenvalues and singular values, with their vectors, for batches of small matrices.

A vector's sign is free, and LAPACK's depends on the course of its iteration. Here the largest component of each
eigenvector, and of each singular vector on the shorter side, is real and positive.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg import jacobi, reflections
from metalsafe.rewrites.algorithms.linalg.matrices import (
    adjoint,
    columns_of,
    diagonal_of,
    grown,
    is_finite,
    keep,
    not_a_number,
    over_real,
    rows_of,
    scaling,
    squared_size,
    take_rows,
    times_real,
    transpose,
)

FEWEST, LARGEST = 8, 64  # matrices in a batch, and the size of their shorter side


def suits(shape: tuple[int, ...], params: Mapping[str, Any]) -> bool:
    """A few matrices leave a GPU idle, and a large one needs thousands of rounds.

    A subset, or an algorithm by name, is left to the CPU, which may refuse it.
    """
    size, algorithm = min(shape[-2:]), params.get("algorithm")
    is_plain = params.get("subset_by_index") in (None, (0, size)) and (algorithm is None or algorithm.name == "DEFAULT")
    return is_plain and math.prod(shape[:-2]) >= FEWEST and 0 < size <= LARGEST


def eigh(a: Any, *, lower: bool, **params: Any) -> Any:
    """The vectors, and the values in ascending order. It reads one triangle."""
    if not suits(a.shape, params):
        return NotImplemented
    size, offset = a.shape[1], rows_of(a) - columns_of(a)
    a = jnp.where(offset == 0, a.real, jnp.where(offset > 0 if lower else offset < 0, a, adjoint(a)))
    a, scale, is_bad = _scaled(a)
    values, vectors, failed = jacobi.diagonalize(grown(a, size % 2, size % 2))
    order = _order(values, vectors, size)
    vectors = take_rows(vectors, order)[:, :, :size]
    values = (take_rows(values[..., None], order) / scale)[..., 0]
    return _unless(is_bad | failed, transpose(vectors * _phases(vectors)), values)


def svd(a: Any, *, full_matrices: bool, compute_uv: bool, **params: Any) -> Any:
    """The values in descending order, and if asked for U and Vᴴ."""
    if not suits(a.shape, params):
        return NotImplemented
    is_wide = a.shape[1] < a.shape[2]
    a, scale, is_bad = _scaled(adjoint(a) if is_wide else a)
    (_, rows, size), r = a.shape, a
    if is_tall := rows > 2 * size:  # the rotations then work on the small R
        packed, taus = reflections.geqrf(a)
        r = keep(rows_of(a)[:, :size] <= columns_of(a), packed[:, :size])
    columns, vh, failed = jacobi.orthogonalize(grown(adjoint(r), size % 2, 0))
    values = lax.sqrt(squared_size(columns).sum(2))
    order = _order(-values, vh, size)
    values = (take_rows(values[..., None], order) / scale)[..., 0]
    if not compute_uv:
        return _unless(is_bad | failed, values)
    vh = take_rows(vh, order)[:, :, :size]
    phases, count = _phases(vh), rows if full_matrices else size
    u = _orthonormal(adjoint(take_rows(columns, order) * phases), size if is_tall else count)
    if is_tall:
        u = grown(u, rows - size, count - size)
        u = jnp.where((rows_of(u) == columns_of(u)) & (columns_of(u) >= size), 1, u)
        u = reflections.ormqr(packed, taus, u, left=True, transpose=False)
    u, vh = (adjoint(vh * phases), adjoint(u)) if is_wide else (u, vh * phases)
    return _unless(is_bad | failed, values, u, vh)


def _scaled(a: Any) -> tuple[Any, Any, Any]:
    """The scaled matrices, their scales, and which are not finite. Those become zeros, so as not to delay the rest."""
    is_bad = ~is_finite(a).all((1, 2))
    a = keep(~is_bad[:, None, None], a)
    scale = scaling(a, (1, 2))
    return times_real(a, scale), scale, is_bad


def _order(keys: Any, vectors: Any, size: int) -> Any:
    """An odd size has a further row, which no rotation touches. It is known by its vector's last element."""
    if size % 2:
        keys = jnp.where(vectors[:, :, size] == 0, keys, np.float32(np.inf))
    positions = lax.broadcasted_iota(np.int32, keys.shape, 1)
    return lax.sort_key_val(keys, positions, 1)[1][:, :size]


def _phases(vectors: Any) -> Any:
    """For each row, the factor that makes its largest component real and positive."""
    best = lax.argmax(squared_size(vectors), 2, np.int32)[..., None]
    largest = keep(columns_of(vectors) == best, vectors).sum(2, keepdims=True)
    return over_real(largest.conj(), abs(largest))


def _orthonormal(a: Any, count: int) -> Any:
    """So many orthonormal columns, the first along those of `a`. Dividing by the lengths would fail for tiny ones."""
    packed, taus = reflections.geqrf(a)
    q = reflections.householder_product(grown(packed, 0, count - a.shape[2]), taus)
    return jnp.where(grown(diagonal_of(packed).real, 0, count - a.shape[2]) < 0, -q, q)


def _unless(failed: Any, *results: Any) -> list[Any]:
    return [jnp.where(failed.reshape(-1, *[1] * (x.ndim - 1)), not_a_number(x.dtype), x) for x in results]
