"""Jacobi's plane rotations, for a batch of matrices of even size.

A round pairs each index of the first half with the same one of the second, and rotates all pairs at once. Then the
indices move on like the players of a round-robin tournament, so that in `size - 1` rounds, a sweep, all have met.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import (
    columns_of,
    diagonal_of,
    keep,
    magnitude,
    matmul,
    over_real,
    rows_of,
    squared_size,
    times_real,
    unrolled,
)

_EPSILON = float(np.finfo(np.float32).eps)
_LARGEST = 2.0**45  # about that of a matrix that `scaling` has scaled
_ROUNDS_PER_TRIP = 7
Rotation = tuple[Any, Any]  # one less the cosine, and the sine


class _Limit(NamedTuple):
    """What is negligible off the diagonal: a share of the geometric mean of the two elements on it."""

    share: float
    floor: float  # a smaller element on the diagonal counts as this

    def roots(self, diagonal: Any) -> Any:
        """The limit is the product of two of these."""
        return lax.sqrt(abs(diagonal) + np.float32(self.floor)) * np.float32(self.share**0.5)

    def is_passed(self, a: Any) -> Any:
        """For each matrix."""
        roots = self.roots(diagonal_of(a).real)
        return ((rows_of(a) != columns_of(a)) & (magnitude(a) > roots * roots.reshape(len(a), -1, 1))).any((1, 2))


def _rotation(diagonal: Any, coupling: Any, limit: _Limit) -> Rotation:
    """For each pair, the smaller of the two that remove its element off the diagonal.

    Among equal eigenvalues a negligible element calls for a large angle, which would undo earlier rounds' work.
    """
    (first, second), roots = jnp.split(diagonal, 2, -1), jnp.split(limit.roots(diagonal), 2, -1)
    gap, size = (second - first) / 2, magnitude(coupling)
    scale = abs(gap) + size
    needed = (size > roots[0] * roots[1] / 2) | (10 * size < abs(gap))
    gap, coupling = gap / scale, over_real(coupling, scale)
    root = lax.sqrt(gap * gap + squared_size(coupling))
    tangent = keep(needed, over_real(coupling, gap + jnp.where(gap < 0, -root, root)))
    square = squared_size(tangent)
    secant = lax.sqrt(1 + square)
    return square / (secant * (1 + secant)), over_real(tangent, secant)


def _rotate(a: Any, rotation: Rotation, axis: int) -> Any:
    """The rows (axis 1) or the columns (axis 2), in the next round's order.

    It adds a change to each, since the cosine of a small angle would round to one, and lengthen them in every round.
    """
    half = a.shape[axis] // 2
    loss, sine = (x.reshape((-1, half, 1) if axis == 1 else (-1, 1, half)) for x in rotation)
    sine = sine.conj() if axis == 1 else sine

    def part(x: Any, start: int, stop: int) -> Any:
        return lax.slice_in_dim(x, start, stop, axis=axis)

    x, y = part(a, 0, half), part(a, half, 2 * half)
    x, y = x - (times_real(x, loss) + sine.conj() * y), y + (sine * x - times_real(y, loss))
    if half == 1:
        return jnp.concatenate([x, y], axis)
    return jnp.concatenate(
        [part(x, 0, 1), part(y, 0, 1), part(x, 1, half - 1), part(y, 1, half), part(x, half - 1, half)], axis
    )


def _partners(size: int) -> Any:
    """For each position, where the index stands that it was paired with in the round before."""
    half = size // 2
    order = np.array([0, half, *range(1, half - 1), *range(half + 1, size), half - 1] if half > 1 else [0, 1])
    return np.argsort(order)[(order + half) % size].astype(np.int32).reshape(1, size, 1)


def _iterate(one_round: Callable[[Any], Any], is_unfinished: Callable[[Any], Any], state: Any, a: Any) -> Any:
    """Rounds until all matrices are finished, but never more than half as many again as hard ones need."""
    size = a.shape[1]
    rounds = unrolled(a, _ROUNDS_PER_TRIP) if size > 2 else 1
    most = math.ceil((6 + 4 * math.log2(size)) * (size - 1) / rounds)

    def advance(carry: Any) -> Any:
        trips, state = carry
        for _ in range(rounds):
            state = one_round(state)
        return trips + 1, state

    return lax.while_loop(
        lambda carry: (carry[0] < most) & is_unfinished(carry[1]).any(), advance, (np.int32(0), state)
    )[1]


def _identity(a: Any) -> Any:
    ones = keep(rows_of(a) == lax.broadcasted_iota(np.int32, (1, 1, a.shape[1]), 2), np.ones((), a.dtype))
    return jnp.broadcast_to(ones, (len(a), *ones.shape[1:]))


def diagonalize(a: Any) -> tuple[Any, Any, Any]:
    """The eigenvalues of Hermitian matrices that `scaling` has scaled, their vectors as rows, and which failed."""
    half, paired = a.shape[1] // 2, _partners(a.shape[1]) == columns_of(a)
    limit, bearable = _Limit(_EPSILON, _EPSILON * _LARGEST), _Limit(16 * _EPSILON, _LARGEST)

    def one_round(state: Any) -> Any:
        a, vectors = state
        rotation = _rotation(diagonal_of(a).real, diagonal_of(a[:, :half, half:]), limit)
        return keep(~paired, _rotate(_rotate(a, rotation, 1), rotation, 2)), _rotate(vectors, rotation, 1)

    a, vectors = _iterate(one_round, lambda state: limit.is_passed(state[0]), (a, _identity(a)), a)
    return diagonal_of(a).real[:, 0], vectors.conj(), bearable.is_passed(a)


def orthogonalize(a: Any) -> tuple[Any, Any, Any]:
    """`w @ a` with orthogonal rows, the unitary `w`, and which failed, for matrices that `scaling` has scaled."""
    half, length = a.shape[1] // 2, a.shape[2]
    rounding = _EPSILON * (2 + length**0.5 / 2)  # of a product of two rows
    limit, bearable = _Limit(rounding, (_EPSILON * _LARGEST) ** 2), _Limit(16 * rounding, _LARGEST**2)

    def products(both: Any) -> Any:
        return matmul(both[:, :, :length], both[:, :, :length].conj(), (2, 2))

    def one_round(both: Any) -> Any:
        rows = both[:, :, :length]
        squares, coupling = squared_size(rows).sum(2), (rows[:, :half] * rows[:, half:].conj()).sum(2)
        return _rotate(both, _rotation(squares, coupling, limit), 1)

    both = jnp.concatenate([a, _identity(a)], 2)
    both = _iterate(one_round, lambda both: limit.is_passed(products(both)), both, a)
    return both[:, :, :length], both[:, :, length:], bearable.is_passed(products(both))
