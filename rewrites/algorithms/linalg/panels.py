"""The loop that LU and QR share: factor a panel of columns, and update the columns to its right."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.linalg.matrices import grown, keep, rows_of, window, with_window

_MOST_TRIPS = 16  # that pass over the whole matrix
Update = Callable[..., tuple[Any, Any, Any]]


def _blocking(size: int, narrow: int) -> tuple[int, int]:
    """How many panels cover the size, and their width. One wider than `narrow` is split again in an inner loop."""
    steps = -(-size // narrow)
    inner = 1 if steps <= _MOST_TRIPS else min(max(round(steps**0.5), 2 * -(-steps // _MOST_TRIPS)), _MOST_TRIPS)
    count = -(-steps // inner)
    return count, -(-size // (count * inner)) * inner


def sweep(factor: Callable[[Any], Any], update: Update, a: Any, narrow: int) -> tuple[Any, Any, Any]:
    """The factored matrix, a number for each of its steps, such as the pivot, and the order of its rows.

    `factor(panel)` gives the factored panel, and whatever else `update` needs. Its slices have fixed positions: the
    block on the diagonal is moved to the top for it, and the finished rows are zeros, which neither algorithm changes.
    `update(a, order, start, panel, *others)` gets the panel with that block back in its place. It gives the matrix,
    apart from the panel's own columns, the order, and the panel's numbers.
    """
    batch, rows, columns = a.shape
    size = min(rows, columns)
    count, width = _blocking(size, narrow)
    a = grown(a, max(count * width - rows, 0), max(count * width - columns, 0))

    def advance(carry: Any, _: None) -> Any:
        start, a, order = carry
        old = window(a, 2, start, width)
        block, below = window(old, 1, start, width), keep(rows_of(a) >= start + width, old)
        panel, *others = factor(with_window(below, 1, np.int32(0), block))
        panel = jnp.where(rows_of(a) >= start, with_window(panel, 1, start, panel[:, :width]), old)
        a, order, numbers = update(a, order, start, panel, *others)
        return (start + width, with_window(a, 2, start, panel), order), numbers

    order = lax.broadcasted_iota(np.int32, (batch, a.shape[1], 1), 1)
    (_, a, order), numbers = lax.scan(advance, (np.int32(0), a, order), None, count)
    return a[:, :rows, :columns], numbers.transpose(1, 0, 2).reshape(batch, -1)[:, :size], order[:, :rows, 0]
