"""Triangular systems."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import padded_at_end
from metalsafe.rewrites.algorithms.linalg.matrices import (
    columns_of,
    grown,
    is_finite,
    keep,
    matmul,
    not_a_number,
    over,
    rows_of,
    unrolled,
    with_window,
)

_MOST_BLOCKS, _BLOCKS_PER_TRIP = 16, 8  # that are written out, without a loop and in one
_MANY_MATRICES = 64  # from which the blocks' memory traffic outweighs the launches


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Where a system's parts lie in `a` and `b`, so that neither is ever transposed or reversed."""

    lower: bool
    unknowns: int = 2  # the axis of `a` along which one equation's coefficients lie
    axis: int = 1  # that of `b` along which the equations lie

    @property
    def forwards(self) -> bool:
        return self.lower == (self.unknowns == 2)

    def steps(self, size: int, width: int) -> list[tuple[slice, slice]]:
        """In the order of solving, each block of unknowns and the equations that remain after it."""
        blocks = [slice(start, min(start + width, size)) for start in range(0, size, width)]
        if self.forwards:
            return [(block, slice(block.stop, size)) for block in blocks]
        return [(block, slice(0, block.start)) for block in reversed(blocks)]

    def coefficients(self, a: Any, equations: slice, unknowns: slice) -> Any:
        return a[:, equations, unknowns] if self.unknowns == 2 else a[:, unknowns, equations]

    def part(self, b: Any, equations: slice) -> Any:
        return lax.slice_in_dim(b, equations.start, equations.stop, axis=self.axis)

    def split(self, b: Any, block: slice) -> tuple[Any, Any]:
        """The right-hand sides of the next block, and the others."""
        size = block.stop - block.start
        cut = size if self.forwards else b.shape[self.axis] - size
        first, last = self.part(b, slice(0, cut)), self.part(b, slice(cut, None))
        return (first, last) if self.forwards else (last, first)

    def along_equations(self, vector: Any) -> Any:
        return vector.reshape((len(vector), -1, 1) if self.axis == 1 else (len(vector), 1, -1))

    def product(self, coefficients: Any, x: Any) -> Any:
        if self.axis == 1:
            return matmul(coefficients, x, (self.unknowns, 1))
        return matmul(x, coefficients, (2, self.unknowns))

    def join(self, solved: list[Any]) -> Any:
        return jnp.concatenate(solved if self.forwards else solved[::-1], self.axis)


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool = True,
    lower: bool = True,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    """Reads only one triangle of `a`."""
    layout = _Layout(lower, 1 if transpose_a == left_side else 2, 1 if left_side else 2)
    solve = _substitute if a.shape[1] <= unrolled(a, 48 if len(a) >= _MANY_MATRICES else 32) else _by_blocks
    return solve(a.conj() if conjugate_a else a, b, layout, unit_diagonal)


def _substitute(a: Any, b: Any, layout: _Layout, unit_diagonal: bool) -> Any:
    solved = []
    for one, later in layout.steps(a.shape[1], 1):
        x, b = layout.split(b, one)
        solved.append(x := x if unit_diagonal else over(x, a[:, one, one]))
        if b.size:
            b = b - layout.along_equations(layout.coefficients(a, later, one)) * x
    return layout.join(solved)


def _by_blocks(a: Any, b: Any, layout: _Layout, unit_diagonal: bool) -> Any:
    """Multiplies by the inverses of small blocks on the diagonal, which are all found at once.

    That alone leaves a residual that grows with a block's condition number, which one step of refinement removes.
    With blocks of 128 it would not, for a kernel matrix or a Vandermonde one, so they have at most 32 rows.
    """
    batch, size, _ = a.shape
    width = 16 if size <= 64 or (size <= 16 * _MOST_BLOCKS and batch >= _MANY_MATRICES) else 32
    count = -(-size // width)
    bands = 1 if count <= _MOST_BLOCKS else -(-count // _BLOCKS_PER_TRIP)
    per_band = -(-count // bands)
    bands = -(-count // per_band)
    blocks, inverses, faulty = _diagonal_blocks(a, per_band * bands, width, layout, unit_diagonal)
    x = _band(a, b, blocks, inverses, layout) if bands == 1 else _in_loop(a, b, blocks, inverses, layout, bands)
    # Substitution gives no finite number from the first equation that has none.
    step = layout.along_equations(rows_of(a) if layout.forwards else size - 1 - rows_of(a))
    failure = jnp.where(layout.along_equations(faulty) | ~is_finite(x), step, size).min(layout.axis, keepdims=True)
    return jnp.where(step < failure, x, not_a_number(x.dtype))


def _band(a: Any, b: Any, blocks: Any, inverses: Any, layout: _Layout) -> Any:
    """Only finite numbers enter a product with a triangle, whose zeros would spread NaN to earlier unknowns."""
    (batch, size, _), width, solved = a.shape, blocks.shape[1], []
    for one, later in layout.steps(size, width):
        first, count = one.start // width * batch, one.stop - one.start
        block, inverse = (x[first : first + batch, :count, :count] for x in (blocks, inverses))
        given, b = layout.split(b, one)
        target = keep(finite := is_finite(given), given)
        x = layout.product(inverse, target)
        x += layout.product(inverse, target - layout.product(block, x))
        solved.append(x := lax.select(finite, x, given))
        if b.size:
            b = b - layout.product(layout.coefficients(a, later, one), x)
    return layout.join(solved)


def _in_loop(a: Any, b: Any, blocks: Any, inverses: Any, layout: _Layout, bands: int) -> Any:
    """Each band's product with the solved unknowns has a branch of its own, so that it multiplies no zeros."""
    (batch, size, _), axis = a.shape, layout.axis
    height = len(blocks) // batch // bands * blocks.shape[1]

    def system(start: int, x: Any) -> tuple[Any, Any]:
        band = slice(start, min(start + height, size))
        known = slice(0, start) if layout.forwards else slice(band.stop, size)
        target, extra = layout.part(b, band), start + height - band.stop
        if known.start < known.stop:
            target -= layout.product(layout.coefficients(a, band, known), layout.part(x, known))
        return grown(a[:, band, band], extra, extra), padded_at_end(target, 0, axis, height)

    def advance(x: Any, band: Any) -> Any:
        index, blocks, inverses = band
        square, target = lax.switch(index, [functools.partial(system, i * height) for i in range(bands)], x)
        return with_window(x, axis, index * height, _band(square, target, blocks, inverses, layout)), None

    steps = np.arange(bands, dtype=np.int32), *(x.reshape(bands, -1, *x.shape[1:]) for x in (blocks, inverses))
    x = jnp.zeros([bands * height if i == axis else n for i, n in enumerate(b.shape)], b.dtype)
    return layout.part(lax.scan(advance, x, steps, reverse=not layout.forwards)[0], slice(0, size))


def _diagonal_blocks(a: Any, count: int, width: int, layout: _Layout, unit_diagonal: bool) -> tuple[Any, Any, Any]:
    """The blocks and their inverses, stacked along the batch, and which equations have no finite solution."""
    batch, size, _ = a.shape
    cuts = [a[:, start : start + width, start : start + width] for start in range(0, size, width)]
    cuts[-1] = grown(cuts[-1], -size % width, -size % width)
    blocks = jnp.concatenate([*cuts, jnp.zeros(((count - len(cuts)) * batch, width, width), a.dtype)])
    offset = rows_of(blocks) - columns_of(blocks)
    blocks = keep(offset >= 0 if layout.lower else offset <= 0, blocks)
    if unit_diagonal:
        blocks = jnp.where(offset == 0, 1, blocks)
    faulty = jnp.where(offset == 0, (blocks == 0) | (blocks != blocks), ~is_finite(blocks))
    inverses = _invert(jnp.where(faulty, 1, blocks), layout.lower, unrolled(a, 16 if batch >= _MANY_MATRICES else 8))
    faulty = faulty.any(layout.unknowns).reshape(-1, batch, width).transpose(1, 0, 2).reshape(batch, -1)[:, :size]
    return keep(is_finite(blocks), blocks), inverses, faulty


def _invert(a: Any, lower: bool, narrow: int) -> Any:
    """Of triangles whose size is a power of two. Both halves are inverted in one batch."""
    batch, size, _ = a.shape
    if size <= narrow:
        identity = jnp.broadcast_to(keep(rows_of(a) == columns_of(a), np.ones((), a.dtype)), a.shape)
        return _substitute(a, identity, _Layout(lower), unit_diagonal=False)
    half = size // 2
    both = _invert(jnp.concatenate([a[:, :half, :half], a[:, half:, half:]]), lower, narrow)
    first, last, zeros = both[:batch], both[batch:], jnp.zeros((batch, half, half), a.dtype)
    if lower:
        return jnp.block([[first, zeros], [-matmul(last, matmul(a[:, half:, :half], first)), last]])
    return jnp.block([[first, -matmul(first, matmul(a[:, :half, half:], last))], [zeros, last]])
