"""The ways to cut an operation along one axis, so that it can be computed a piece at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metalsafe.ir.nodes import Op
from metalsafe.rewrites.algorithms.axes import other_axes
from metalsafe.rewrites.algorithms.geometry import REDUCTIONS, Indexing, active_axes
from metalsafe.rewrites.algorithms.indices import SCATTERS

_MATRICES = ("cholesky", "lu", "triangular_solve", "geqrf", "householder_product")
IN_TURN = "in turn"  # as a join: each piece goes on from the result of the one before


class Cut(NamedTuple):
    size: int  # of the axis
    operands: tuple[int | None, ...]  # that axis in each operand, or None for one that every piece reads whole
    result: int | None  # that axis in the results, or None if the pieces are joined by `join`
    join: str = ""  # a monoid, or IN_TURN
    column: int | None = None  # the column of a gather's or scatter's indices that points along the axis


def cuts(op: Op) -> Iterator[Cut]:
    name, params, inputs = op.name, op.params, op.inputs
    if op.blocks or op.effects or not op.outputs:
        return
    shape = op.output.shape

    def through(result: int, *operands: int | None) -> Cut:
        return Cut(shape[result], (*operands, *[None] * (len(inputs) - len(operands))), result)

    if name in ("slice", "concatenate", "rev", "iota"):  # a piece of these reads another span of the same axis
        yield from (through(axis, *[axis] * len(inputs)) for axis in range(len(shape)))
    elif (active := active_axes(op)) is not None:
        for axis in other_axes(len(shape), active):
            yield through(axis, *(axis if x.ndim and x.shape[axis] == shape[axis] else None for x in inputs))
        if name == "dynamic_update_slice":
            for axis, size in enumerate(inputs[1].shape):
                yield Cut(size, (None, axis, *[None] * len(shape)), None, IN_TURN)
    elif name == "broadcast_in_dim":
        kept = {axis: i for i, axis in enumerate(params["broadcast_dimensions"]) if inputs[0].shape[i] == shape[axis]}
        yield from (through(axis, kept.get(axis)) for axis in range(len(shape)))
    elif name == "transpose":
        yield from (through(axis, source) for axis, source in enumerate(params["permutation"]))
    elif name in ("squeeze", "bitcast_convert_type") or (name == "reshape" and params["dimensions"] is None):
        before = inputs[0].shape
        starts = {math.prod(before[:axis]): axis for axis in range(len(before)) if before[axis] > 1}
        for axis in range(len(shape) if name != "bitcast_convert_type" else min(len(shape), len(before))):
            if shape[axis] > 1 and (source := starts.get(math.prod(shape[:axis]))) is not None:
                yield through(axis, source)
    elif name in REDUCTIONS:
        reduced = params["dimensions" if name == "reduce" else "axes"]
        for result, axis in enumerate(other_axes(inputs[0].ndim, reduced)):
            yield through(result, *(axis if x.ndim else None for x in inputs))
        yield from (Cut(inputs[0].shape[axis], (axis,), None, REDUCTIONS[name]) for axis in reduced if REDUCTIONS[name])
    elif name in _MATRICES:
        yield from (through(axis, *[axis] * len(inputs)) for axis in range(inputs[0].ndim - 2))
    elif name == "dot_general":
        yield from _of_dot(op)
    elif name == "conv_general_dilated":
        yield from _of_convolution(op)
    elif name == "gather" or name in SCATTERS:
        yield from _of_indexing(op)


def _of_dot(op: Op) -> Iterator[Cut]:
    (x, y), ((x_summed, y_summed), (x_batch, y_batch)) = op.inputs, op.params["dimension_numbers"]
    kept: list[tuple[int | None, int | None]] = [*zip(x_batch, y_batch)]
    kept += [(axis, None) for axis in other_axes(x.ndim, (*x_batch, *x_summed))]
    kept += [(None, axis) for axis in other_axes(y.ndim, (*y_batch, *y_summed))]
    yield from (Cut(op.output.shape[result], axes, result) for result, axes in enumerate(kept))
    join = "or" if op.output.dtype == np.bool_ else "add"
    yield from (Cut(x.shape[axes[0]], axes, None, join) for axes in zip(x_summed, y_summed))


def _of_convolution(op: Op) -> Iterator[Cut]:
    (batch, summed, *_), (features, kernel_summed, *_), result = op.params["dimension_numbers"]
    by_features, by_batch = op.params["feature_group_count"] > 1, op.params["batch_group_count"] > 1
    if not by_batch:
        yield Cut(op.output.shape[result[0]], (batch, None), result[0])
    if not by_features:
        yield Cut(op.inputs[0].shape[summed], (summed, kernel_summed), None, "add")
    if not by_batch and not by_features:
        yield Cut(op.output.shape[result[1]], (None, features), result[1])


def _of_indexing(op: Op) -> Iterator[Cut]:
    (x, indices, *updates), indexing = op.inputs, Indexing.of(op)
    batched = {own: axis for axis, own in indexing.batched}
    for own, data in enumerate(indexing.position_axes):
        size, axis = indices.shape[own], batched.get(own)
        if not updates:
            yield Cut(size, (axis, own), data)
        else:
            yield Cut(size, (axis, own, data), axis, IN_TURN if axis is None else "")
    for axis, data in indexing.window_axes:
        if indexing.window[axis] == x.shape[axis] and axis not in indexing.indexed:
            yield Cut(x.shape[axis], (axis, None, data), axis) if updates else Cut(x.shape[axis], (axis, None), data)
    for column, axis in enumerate(indexing.indexed):
        if indexing.window[axis] == 1 and x.shape[axis] < 2**31:
            size = x.shape[axis]
            yield (
                Cut(size, (axis, None, None), axis, "", column)
                if updates
                else Cut(size, (axis, None), None, IN_TURN, column)
            )
