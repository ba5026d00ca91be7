"""Operations on arrays of many axes, as the same operations on fewer.

Each function reshapes its operands, and reshapes its results back. Between two such operations the reshapes cancel.
One that cannot get down to `MOST_AXES` at once takes a step towards that, and is applied again to what it made.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms import geometry
from metalsafe.rewrites.algorithms.axes import grouped, other_axes
from metalsafe.rewrites.algorithms.geometry import Indexing
from metalsafe.rewrites.algorithms.indices import clamped

INDEX_AXES = 2  # the plugin's indices for a gather or a scatter have this many axes more than its operand
_Mode = lax.GatherScatterMode
Runs = list[list[int]]


def _per_step() -> int:
    """So many axes, and the runs between them, always fit."""
    return (geometry.MOST_AXES - 1) // 2


def _runs(rank: int, kind: Callable[[int], Hashable]) -> Runs:
    """The neighbouring axes that are of one kind."""
    return [list(run) for _, run in itertools.groupby(range(rank), kind)]


def _merged(x: Any, runs: Runs) -> Any:
    return x.reshape([math.prod(x.shape[axis] for axis in run) for run in runs]) if x.ndim else x


def transpose(x: Any, order: Sequence[int]) -> Any:
    shape = [x.shape[axis] for axis in order]
    long = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    places = [[axis for axis in order if axis in long].index(axis) for axis in long]
    runs = _runs(len(long), lambda axis: places[axis] - axis)
    x = _merged(x.reshape([x.shape[axis] for axis in long]), runs)
    order = sorted(range(len(runs)), key=lambda run: places[runs[run][0]])
    if len(order) <= geometry.MOST_AXES:
        return lax.transpose(x, order).reshape(shape)
    first = [*order[: _per_step()], *sorted(order[_per_step() :])]
    return transpose(transpose(x, first), [first.index(axis) for axis in order]).reshape(shape)


def broadcast(x: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    x = x.reshape([x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))])
    while stretched := [axis for axis in range(x.ndim) if x.shape[axis] != shape[axis]]:
        if len(_runs(x.ndim, stretched.__contains__)) > geometry.MOST_AXES:
            stretched = stretched[: _per_step()]
        runs = _runs(x.ndim, stretched.__contains__)
        sizes = [shape[axis] if axis in stretched else size for axis, size in enumerate(x.shape)]
        x = jnp.broadcast_to(_merged(x, runs), [math.prod(sizes[axis] for axis in run) for run in runs]).reshape(sizes)
    return x


def iota(dtype: Any, shape: Sequence[int], axis: int) -> Any:
    sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    return lax.broadcasted_iota(dtype, sizes, 1).reshape(shape)


def elementwise(function: Callable[..., Any], operands: Sequence[Any], shape: Sequence[int]) -> Any:
    runs = _runs(len(shape), lambda axis: tuple(x.shape[axis] == shape[axis] for x in operands if x.ndim))
    if len(runs) > geometry.MOST_AXES:
        operands, runs = [jnp.broadcast_to(x, shape) if x.ndim else x for x in operands], [[*range(len(shape))]]
    results = function(*(_merged(x, runs) for x in operands))
    return [result.reshape(shape) for result in (results if isinstance(results, list | tuple) else [results])]


def reduction(function: Callable[..., Any], x: Any, axes: Sequence[int]) -> Any:
    runs = _runs(x.ndim, axes.__contains__)
    if len(runs) > geometry.MOST_AXES:
        runs = [other_axes(x.ndim, axes), sorted(axes)]
    return function(grouped(x, *runs), axes=tuple(i for i, run in enumerate(runs) if run[0] in axes))


def dot(function: Callable[..., Any], x: Any, y: Any, numbers: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = numbers
    lead = int(bool(x_batch))
    x = grouped(x, *[x_batch] * lead, other_axes(x.ndim, (*x_batch, *x_summed)), x_summed)
    y = grouped(y, *[y_batch] * lead, y_summed, other_axes(y.ndim, (*y_batch, *y_summed)))
    return function(x, y, dimension_numbers=(((lead + 1,), (lead,)), ((0,) * lead,) * 2))


def along(
    name: str, function: Callable[..., Any], operands: Sequence[Any], active: Sequence[int], **params: Any
) -> Any:
    """An operation that works along the active axes, with the others merged. Its results keep that shape."""
    x = operands[0]
    runs = _runs(x.ndim, lambda axis: axis if axis in active else None)
    if len(runs) > geometry.MOST_AXES - (name == "dynamic_update_slice") * INDEX_AXES:
        return _in_two_steps(name, operands, active[: _per_step()], params)
    firsts, operands = [run[0] for run in runs], [_merged(y, runs) for y in operands]
    sizes = operands[0].shape

    def picked(items: Sequence[Any], passive: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axis] if axis in active else default for axis, default in zip(firsts, passive))

    if name.startswith("dynamic"):
        starts = operands[-x.ndim :]
        operands[-x.ndim :] = picked(starts, [starts[0].dtype.type(0)] * len(runs))
    passive = {"start_indices": 0, "strides": 1, "padding_config": (0, 0, 0)}
    changes = {key: picked(params[key], [item] * len(runs)) for key, item in passive.items() if params.get(key)}
    changes |= {key: picked(params[key], sizes) for key in ("limit_indices", "slice_sizes") if key in params}
    moved: dict[str, Any] = {key: firsts.index(active[0]) for key in ("dimension", "axis") if key in params}
    if name == "rev":
        moved["dimensions"] = tuple(map(firsts.index, active))
    return function(*operands, **changes, **moved)


def _in_two_steps(name: str, operands: Sequence[Any], first: Sequence[int], params: dict[str, Any]) -> Any:
    x, *rest = operands
    if name.startswith("dynamic"):
        axes, starts = tuple(range(x.ndim)), jnp.stack(rest[-x.ndim :])
        if name == "dynamic_slice":
            return lax.gather(x, starts, lax.GatherDimensionNumbers(axes, (), axes), params["slice_sizes"], mode="clip")
        starts = clamped(starts, [size - part for size, part in zip(x.shape, rest[0].shape)])
        return lax.scatter(x, starts, rest[0], lax.ScatterDimensionNumbers(axes, (), axes), mode="drop")
    for step in (first, other_axes(x.ndim, first)):
        if name == "rev":
            x = lax.rev(x, [axis for axis in params["dimensions"] if axis in step])
        elif name == "pad":
            x = lax.pad(x, rest[0], [c if i in step else (0, 0, 0) for i, c in enumerate(params["padding_config"])])
        else:
            spans = zip(params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim)
            x = lax.slice(x, *zip(*(span if i in step else (0, x.shape[i], 1) for i, span in enumerate(spans))))
    return x


def indexed(
    function: Callable[..., Any], operands: Sequence[Any], indexing: Indexing, mode: Any, shape: Sequence[int]
) -> Any:
    """A gather or a scatter whose operand has one axis for all that are indexed at a point, and one for all that are
    taken whole. Only those along which it takes a part stay as they are.
    """
    (x, indices, *updates), window = operands, indexing.window
    starts, fits = _starts(x.shape, indices, indexing)
    points = [axis for axis in starts if window[axis] == 1]
    parts, whole = [axis for axis in starts if window[axis] > 1], other_axes(x.ndim, list(starts))
    if len(parts) + 2 + INDEX_AXES > geometry.MOST_AXES:
        return NotImplemented
    point = jnp.zeros_like(fits, np.int32)
    for axis in points:
        point = point * np.int32(x.shape[axis]) + starts[axis]
    low = grouped(x, points, *([axis] for axis in parts), whole)
    if mode == _Mode.FILL_OR_DROP or (updates and mode != _Mode.CLIP):
        point, mode = jnp.where(fits, point, np.int32(len(low))), _Mode.FILL_OR_DROP
    indices = jnp.stack([point, *(starts[axis] for axis in parts)], 1)
    numbers = tuple(range(1, low.ndim)), (0,), tuple(range(low.ndim - 1))
    sizes = (*(window[axis] for axis in parts), low.shape[-1])
    options = {"mode": mode, "indices_are_sorted": False, "unique_indices": False}
    order, data_axis = [*points, *parts, *whole], dict(indexing.window_axes)
    layout = [*indexing.position_axes, *(data_axis[axis] for axis in order if axis in data_axis)]
    if updates:
        rows = updates[0].transpose(layout).reshape(-1, *sizes)
        low, layout = (
            function(low, indices, rows, dimension_numbers=lax.ScatterDimensionNumbers(*numbers), **options),
            order,
        )
    else:
        low = function(
            low, indices, dimension_numbers=lax.GatherDimensionNumbers(*numbers), slice_sizes=(1, *sizes), **options
        )
    return low.reshape([shape[axis] for axis in layout]).transpose(np.argsort(layout).tolist())


def _starts(shape: Sequence[int], indices: Any, indexing: Indexing) -> tuple[dict[int, Any], Any]:
    """For each axis that is not taken whole, every window's clamped start; and whether each window fitted as given."""
    rows = indices.reshape(-1, indices.shape[-1])
    inside = clamped(rows, [shape[axis] - indexing.window[axis] for axis in indexing.indexed])
    starts = {axis: inside[:, column].astype(np.int32) for column, axis in enumerate(indexing.indexed)}
    starts |= {axis: iota(np.int32, indices.shape[:-1], own).ravel() for axis, own in indexing.batched}
    unindexed = {axis: jnp.zeros(len(rows), np.int32) for axis in range(len(shape))} | starts
    fits = functools.reduce(
        lax.bitwise_and, (inside[:, i] == rows[:, i] for i in range(rows.shape[1])), jnp.ones(len(rows), bool)
    )
    return {axis: x for axis, x in unindexed.items() if indexing.window[axis] < shape[axis]}, fits
