"""What the rules for gathers and scatters share: the range of each start index, and the shape of a window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from metalsafe.ir.nodes import Value, limits

SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


def batching_axes(numbers: Any) -> tuple[int, ...]:
    """The operand's batching axes in the dimension numbers of a gather or a scatter. Early JAX has none."""
    return tuple(getattr(numbers, "operand_batching_dims", ()))


def scatter_window(numbers: Any, rank: int, updates_shape: Sequence[int]) -> tuple[int, ...]:
    """The size of one update along each axis of the operand."""
    sizes = iter(updates_shape[axis] for axis in numbers.update_window_dims)
    single = {*numbers.inserted_window_dims, *batching_axes(numbers)}
    return tuple(1 if axis in single else next(sizes) for axis in range(rank))


def at_targets(x: Any, indices: Any, updates_shape: Sequence[int], numbers: Any, mode: Any, fill: Any = None) -> Any:
    """For each update, the element of `x` that a scatter would hit, or `fill` if it is dropped."""
    window = scatter_window(numbers, x.ndim, updates_shape)
    mode = "clip" if mode == lax.GatherScatterMode.CLIP else "fill"
    # The fields of the two kinds of dimension numbers correspond, in order.
    return lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode=mode, fill_value=fill)


def last_starts(shape: Sequence[int], window: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """Along each of these axes, the last position at which the window fits."""
    return tuple(shape[axis] - window[axis] for axis in axes)


def columns_in_range(indices: Value, lasts: Sequence[int]) -> list[bool]:
    """For each position along the last axis, whether the indices there are surely between 0 and its last start."""
    return [low >= 0 and high <= last for (low, high), last in zip(_column_bounds(indices), lasts, strict=True)]


def _column_bounds(indices: Value) -> list[tuple[int, int]]:
    count, op = indices.shape[-1], indices.maker
    if count > 1 and isinstance(indices.constant, np.ndarray):
        return [(int(column.min()), int(column.max())) for column in indices.constant.reshape(-1, count).T]
    if count > 1 and op and op.name == "clamp" and op.inputs[0].scalar == 0 and op.inputs[2].shape:
        return [(min(low, 0), high) for low, high in _column_bounds(op.inputs[2])]
    if count > 1 and op and op.inputs and op.inputs[0].shape:
        source = op.inputs[0]
        if op.name == "concatenate" and op.params["dimension"] == indices.ndim - 1:
            return [bounds for part in op.inputs for bounds in _column_bounds(part)]
        same_columns = source.shape[-1] == count and (
            (op.name == "reshape" and op.params["dimensions"] is None)
            or (op.name == "broadcast_in_dim" and op.params["broadcast_dimensions"][-1] == indices.ndim - 1)
            or (op.name == "convert_element_type" and source.dtype.kind in "iu" and indices.bounds is not None)
        )  # fmt: skip
        if same_columns:
            return _column_bounds(source)
    return [indices.bounds or limits(indices.dtype)] * count


def per_column(numbers: Sequence[int], like: Any) -> Any:
    """An array of the indices' type with one number for each position along the last axis, or a scalar for all."""
    row = np.array([min(number, limits(like.dtype)[1]) for number in numbers], like.dtype)
    return row[0] if len(set(numbers)) == 1 else lax.broadcast_in_dim(row, like.shape, [like.ndim - 1])


def clamped(indices: Any, lasts: Sequence[int]) -> Any:
    """Clamps in the indices' own type, since a conversion first could wrap them into range."""
    return lax.clamp(indices.dtype.type(0), indices, per_column(lasts, indices))


def leads(axes: Sequence[int]) -> bool:
    """Whether these are the first axes, in order. For any others the plugin transposes the operand."""
    return tuple(axes) == tuple(range(len(axes)))
