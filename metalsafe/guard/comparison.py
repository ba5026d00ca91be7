"""Tells a wrong result from one that is only rounded differently, element by element.

An element that differs by more than a few units in its last place must be *explained*: some run of the CPU with noise
in the place of rounding must move that same element at least a quarter as far.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from metalsafe.ir.nodes import is_float
from metalsafe.ir.rounding import is_inexact

MARGIN = 4
VISIBLE = 1e-4  # of an element's size and a typical one's; a larger difference never passes on noise alone
GROSS = 0.1
# The size and the seed of each run. Of two opposite runs, one pushes a near tie in the way that the GPU did.
MILD_NOISE = tuple((1.0, seed) for seed in range(10, 20))
STRONG_NOISE = tuple((size, seed) for seed in range(8) for size in (8.0, -8.0))
_KEPT_BYTES = 16 << 20  # of the CPU's results, beyond which the distances must do
_CHUNK = 1 << 18  # elements, so that no array is ever copied whole


@functools.cache
def epsilon(dtype: Any) -> float:
    """No Apple GPU computes in more than 32 bits."""
    return max(float(jnp.finfo(dtype).eps), 2.0**-23)


@dataclasses.dataclass
class _Doubts:
    """The elements of one chunk that are not yet explained."""

    result: int
    chunk: slice
    distances: Any  # from the CPU's value, and 0 where explained; in 16 bits, since a model's whole state may be here
    expected: Any  # None where the distances stand in for it


class Comparison:
    """`actual` gives the GPU's result of that number. It is asked again later, so that no copy is kept."""

    def __init__(self, actual: Callable[[int], Any], expected: Iterable[Any]) -> None:
        self._actual, self._doubts, self._kept = actual, list[_Doubts](), 0
        self.difference = 0.0  # the largest, as a share of the element's size and a typical one's
        self.visible = collections.Counter[int]()  # for each result, the elements that differ by more than VISIBLE
        self.gross = 0  # the elements that differ by more than GROSS
        for number, want in enumerate(expected):
            got, want = actual(number).reshape(-1), want.reshape(-1)
            for start in range(0, want.size, _CHUNK):
                chunk = slice(start, start + _CHUNK)
                if not np.array_equal(got[chunk].view(np.uint8), want[chunk].view(np.uint8)):
                    self._compare(number, chunk, got[chunk], want[chunk])

    @np.errstate(all="ignore")
    def _compare(self, result: int, chunk: slice, got: Any, want: Any) -> None:
        distances = shares = _distances(got, want)
        if is_inexact(want.dtype):
            sizes, unit = np.nan_to_num(np.abs(_wide(want)), copy=False, posinf=0), epsilon(want.dtype)
            least = max(float(jnp.finfo(want.dtype).tiny), 2.0**-126)  # GPUs take smaller numbers for 0
            shares = distances / (sizes + max(sizes.mean(), least))
            distances *= distances > sizes * max(2 * unit, 2.0**-21) + 4 * least
        self.difference = max(self.difference, min(float(shares.max()), 1.0))
        if distances.any():
            self.visible[result] += int(np.count_nonzero((shares > VISIBLE) & (distances > 0)))
            self.gross += int(np.count_nonzero(shares > GROSS))
            distances = distances.astype(ml_dtypes.bfloat16)
            self._kept += want.nbytes
            is_plain = self._kept > _KEPT_BYTES and is_float(want.dtype) and np.isfinite(distances).all()
            self._doubts.append(_Doubts(result, chunk, distances, None if is_plain else want.copy()))

    @property
    def unexplained(self) -> collections.Counter[int]:
        """For each result that has some, how many elements."""
        counts = collections.Counter[int]()
        for doubts in self._doubts:
            counts[doubts.result] += int(np.count_nonzero(doubts.distances.view(np.uint16)))
        return counts

    def explain(self, run: Callable[[float, int], Sequence[Any]], noise: Iterable[tuple[float, int]]) -> None:
        """`run` gives the CPU's results under noise of that size and seed."""
        for size, seed in noise:
            if self._doubts:
                self._explain(run(size, seed))

    @np.errstate(all="ignore")
    def _explain(self, noisy: Sequence[Any]) -> None:
        actual = functools.lru_cache(maxsize=1)(lambda number: self._actual(number).reshape(-1))
        for doubts in self._doubts:
            values, distances = noisy[doubts.result].reshape(-1)[doubts.chunk], doubts.distances.astype(np.float32)
            if doubts.expected is None:  # by the triangle inequality, it has moved at least this far
                moved = np.abs(_distances(values, actual(doubts.result)[doubts.chunk]) - distances)
            else:
                moved = _distances(values, doubts.expected)
            doubts.distances.view(np.uint16)[...] *= distances > MARGIN * moved
        self._doubts = [doubts for doubts in self._doubts if doubts.distances.view(np.uint16).any()]


def _wide(array: Any) -> Any:
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def _distances(first: Any, second: Any) -> Any:
    """Unequal integers are 1 apart. A NaN or an infinity is endlessly far from all but itself."""
    if not is_inexact(second.dtype):
        return (first != second).astype(np.float32)
    first, second = _wide(first), _wide(second)
    distances = np.abs(first - second)
    if (odd := np.flatnonzero(~np.isfinite(distances))).size:
        x, y = first[odd], second[odd]
        # Which part of a complex number overflows, and to what, depends on the formula.
        same = ~np.isfinite(x) & ~np.isfinite(y) if y.dtype.kind == "c" else (x == y) | (np.isnan(x) & np.isnan(y))
        distances[odd] = np.where(same, 0, np.inf)
    return distances
