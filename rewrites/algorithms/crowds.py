"""Adds many updates onto rows of an array, so that no row gets more than a few thousand of them in one scatter."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

# A scatter may be crowded if it has this many elements to add, and that many of them can land on one element.
CROWD, PER_ELEMENT = 500_000, 10_000
_FEW_ROWS = 2048
_STRIDE = 512  # one index in so many is sampled, so one that occurs 10,000 times is missed with a chance of 3e-9
_MOST_SAMPLES = 2**15 - 1
_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_SCRAMBLE = np.uint32(2654435761)  # Knuth's multiplier


def add_rows(x: Any, targets: Any, updates: Any) -> Any:
    """`x.at[targets].add(updates)` for two matrices. A target is an int32, and `len(x)` for an update to drop."""
    if updates.size < CROWD or len(updates) < PER_ELEMENT:
        return _added(x, targets, updates)
    return (_over_copies if len(x) <= _FEW_ROWS else _over_spare_rows)(x, targets, updates)


def _added(x: Any, targets: Any, updates: Any) -> Any:
    return lax.scatter_add(x, targets[:, None], updates, _ROWS, mode="drop")


def _over_copies(x: Any, targets: Any, updates: Any) -> Any:
    """The updates take turns among copies of the result, which are then summed."""
    copies = len(updates) // max(256, 2 * len(x))
    turns = lax.rem(lax.iota(np.int32, len(updates)), np.int32(copies))
    sums = _added(jnp.zeros((len(x) * copies, x.shape[1]), x.dtype), targets * np.int32(copies) + turns, updates)
    return x + lax.reduce(sums.reshape(len(x), copies, -1), x.dtype.type(0), lax.add, [1])


def _over_spare_rows(x: Any, targets: Any, updates: Any) -> Any:
    """Each target of a random sample gets a spare row for every time that it was drawn, and shares its updates among
    those. So each spare row gets about as many updates as a sample stands for, however the targets are distributed.
    """
    stride = max(_STRIDE, -(-len(targets) // _MOST_SAMPLES))
    count, size = len(targets) // stride, np.int32(len(x))
    drawn = np.arange(count) * stride + np.random.default_rng(0).integers(stride, size=count)
    samples = lax.sort(targets[drawn.astype(np.int32)])
    # For each target: its first spare row in the upper half of an integer, and their number in the lower.
    is_first = jnp.concatenate([np.array([True]), samples[1:] != samples[:-1]])
    marks = jnp.where(is_first, np.arange(count, dtype=np.int32) << 16, np.int32(0)) + np.int32(1)
    table = _added(jnp.zeros((len(x), 1), np.int32), samples, marks[:, None]).ravel()
    entries = table.at[targets].get(mode="clip")
    first, spares = entries >> np.int32(16), entries & np.int32(0xFFFF)
    fractions = (lax.iota(np.uint32, len(targets)) * _SCRAMBLE >> np.uint32(16)).astype(np.int32)
    moved = jnp.where(spares > 0, size + first + (fractions * spares >> np.int32(16)), targets)
    moved = jnp.where(targets < size, moved, size + np.int32(count))
    sums = _added(jnp.zeros((len(x) + count, x.shape[1]), x.dtype), moved, updates)
    return add_rows(x + sums[: len(x)], samples, sums[len(x) :])
