"""The least few elements of long rows, without sorting the rows.

The least k lie in the k runs whose own least elements are least. So one reduction reads the rows, and only the runs'
minima and the chosen runs are searched. Runs keep their order, so the earlier of equal elements wins.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import limits

# Costs count the elements that a reduction reads in the same time.
_SORT = 16  # for each element
_LAUNCH = 200_000
_SORTED, _ONE_BY_ONE = 0, 1  # in the place of the length of a run


def least(keys: Any, count: int) -> Any:
    """For rows of integers, the first `count` positions of a stable `argsort`."""
    rows, length = keys.shape
    run = _cheapest(rows, length, count)[1]
    if run == _SORTED:
        return lax.sort((keys, lax.broadcasted_iota(np.int32, keys.shape, 1)), is_stable=True)[1][:, :count]
    if run == _ONE_BY_ONE:
        return _one_by_one(keys, count)
    whole = length // run
    runs = keys[:, : whole * run].reshape(rows, whole, run)
    chosen = _below(least(runs.min(2), count), whole)
    chosen = _below(lax.sort(chosen), whole) if count > 1 else chosen
    candidates = picked(runs, chosen).reshape(rows, -1)
    if length % run:
        candidates = jnp.concatenate([candidates, keys[:, whole * run :]], 1)
    places = least(candidates, count)
    turns = lax.div(places, np.int32(run))
    return (jnp.where(turns < count, picked(chosen, turns), np.int32(whole)) - turns) * np.int32(run) + places


def _one_by_one(keys: Any, count: int) -> Any:
    places, found = lax.broadcasted_iota(np.int32, keys.shape, 1), []
    loser, left = keys.dtype.type(limits(keys.dtype)[1]), np.True_
    for _ in range(count):
        best = jnp.where(left, keys, loser).min(1, keepdims=True)
        found.append(jnp.where(left & (keys == best), places, np.int32(keys.shape[1])).min(1, keepdims=True))
        left = left & (places != found[-1])
    return jnp.concatenate(found, 1)


def picked(x: Any, places: Any) -> Any:
    """For each row of x, its items at that row of places."""
    rows, length, *item = x.shape
    flat = lax.broadcasted_iota(np.int32, places.shape, 0) * np.int32(length) + _below(places, length)
    numbers = lax.GatherDimensionNumbers(tuple(range(2, x.ndim)), (0,), (0,))
    return lax.gather(x.reshape(rows * length, *item), flat[..., None], numbers, (1, *item), mode="promise_in_bounds")


def _below(places: Any, limit: int) -> Any:
    """This also tells the other rules the range, which a sort hides."""
    return lax.clamp(np.int32(0), places, np.int32(limit - 1))


@functools.lru_cache(maxsize=4096)
def _cheapest(rows: int, length: int, count: int) -> tuple[int, int]:
    """The cost, and the length of a run."""
    choices = [(_LAUNCH + _SORT * rows * length, _SORTED), (2 * count * (_LAUNCH + rows * length), _ONE_BY_ONE)]
    for run in (1 << bits for bits in range(2, (length // (2 * count)).bit_length())):
        candidates = count * run + length % run
        own = 4 * _LAUNCH + rows * (length + _SORT * count + (4 if length % run else 2) * candidates)
        choices.append((own + _cheapest(rows, length // run, count)[0] + _cheapest(rows, candidates, count)[0], run))
    return min(choices)
