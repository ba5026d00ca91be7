"""One piece of an operation that is cut along an axis: what it reads, and how it is computed from that."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value
from metalsafe.rewrites.algorithms.cuts import IN_TURN, Cut
from metalsafe.rewrites.algorithms.geometry import Indexing
from metalsafe.rewrites.algorithms.indices import clamped, last_starts


class Span(NamedTuple):
    """A part of an array, or with no axis the whole."""

    value: Value
    axis: int | None = None
    start: int = 0
    stop: int = 0


class Piece(NamedTuple):
    """`function` takes the spans, and in a cut that goes in turn, after the first piece, the result so far."""

    spans: list[Span]
    function: Callable[..., Any]


def piece_of(op: Op, cut: Cut, start: int, stop: int) -> Piece:
    spans = [Span(x) if axis is None else Span(x, axis, start, stop) for x, axis in zip(op.inputs, cut.operands)]
    params, axis, bind = dict(op.params), cut.result, op.primitive.bind
    if cut.column is not None:
        return Piece(spans, _at_shifted_indices(op, cut, start))
    if cut.join == IN_TURN:
        return Piece(spans, _going_on(op, cut, start))
    if axis is None:
        return Piece(spans, lambda *parts: bind(*parts, **params))
    x, source = (op.inputs[0], cut.operands[0]) if op.inputs else (op.output, None)
    if op.name in ("reshape", "squeeze") and source is not None:
        return _of_reshape(x, source, op.output.shape, axis, start, stop)
    if op.name == "iota":
        return Piece(
            [], _of_iota(op, _with(op.output.shape, axis, stop - start), start * (axis == params["dimension"]))
        )
    if op.name == "broadcast_in_dim":
        params["shape"] = _with(op.output.shape, axis, stop - start)
    elif op.name in ("dynamic_slice", "gather") and source is not None:
        params["slice_sizes"] = _with(params["slice_sizes"], source, min(params["slice_sizes"][source], stop - start))
    elif op.name == "slice":
        first, stride = params["start_indices"][axis], params["strides"][axis] if params["strides"] else 1
        spans = [Span(x, axis, first + start * stride, first + (stop - 1) * stride + 1)]
        params["start_indices"] = _with(params["start_indices"], axis, 0)
        params["limit_indices"] = _with(params["limit_indices"], axis, spans[0].stop - spans[0].start)
    elif op.name == "rev" and axis in params["dimensions"]:
        spans = [Span(x, axis, cut.size - stop, cut.size - start)]
    elif op.name == "concatenate" and axis == params["dimension"]:
        ends = np.cumsum([part.shape[axis] for part in op.inputs]).tolist()
        places = [(part, end - part.shape[axis], end) for part, end in zip(op.inputs, ends)]
        spans = [Span(part, axis, max(start, low) - low, min(stop, high) - low) for part, low, high in places]
        return Piece([span for span in spans if span.start < span.stop], lambda *parts: lax.concatenate(parts, axis))
    return Piece(spans, lambda *parts: bind(*parts, **params))


def _with(items: Sequence[int], index: int, item: int) -> tuple[int, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _of_iota(op: Op, shape: tuple[int, ...], first: int) -> Callable[[], Any]:
    dtype = op.output.dtype
    counts = dtype if dtype.kind in "iu" else np.dtype(np.uint32)  # an integer one wraps around, as the whole does
    offset = np.int64(first).astype(counts)
    return lambda: (lax.broadcasted_iota(counts, shape, op.params["dimension"]) + offset).astype(dtype)


def _of_reshape(x: Value, source: int, shape: tuple[int, ...], axis: int, start: int, stop: int) -> Piece:
    """The two axes have equally many elements before them. A piece may begin or end inside a row of the operand."""
    row, own_row = math.prod(x.shape[source + 1 :]), math.prod(shape[axis + 1 :])
    low, high, result = start * own_row, stop * own_row, _with(shape, axis, stop - start)
    marks = sorted({low, high, min(-(-low // row) * row, high), max(high // row * row, low)})
    runs = list(itertools.pairwise(marks))
    spans = [Span(x, source, first // row, -(-last // row)) for first, last in runs]

    def function(*parts: Any) -> Any:
        if low % row == high % row == 0:
            return parts[0].reshape(result)
        flat = [part.reshape(math.prod(shape[:axis]), -1) for part in parts]
        kept = [lax.slice_in_dim(y, a % row, a % row + b - a, axis=1) for y, (a, b) in zip(flat, runs)]
        return lax.concatenate(kept, 1).reshape(result)

    return Piece(spans, function)


def _going_on(op: Op, cut: Cut, start: int) -> Callable[..., Any]:
    """A part of the updates is written into the result so far."""
    axis, count = cut.operands[1], len(op.inputs)

    def function(x: Any, *rest: Any) -> Any:
        (x,), operands = rest[count - 1 :] or [x], list(rest[: count - 1])
        if op.name == "dynamic_update_slice":
            update, *starts = operands
            lasts = last_starts(x.shape, op.inputs[1].shape, range(x.ndim))
            inside = [clamped(first, [last]).astype(np.int32) for first, last in zip(starts, lasts)]
            operands = [update, *(first + np.int32(start) if i == axis else first for i, first in enumerate(inside))]
        return op.primitive.bind(x, *operands, **op.params)

    return function


def _at_shifted_indices(op: Op, cut: Cut, start: int) -> Callable[..., Any]:
    """A gather from, or a scatter into, the part of its operand that begins at `start`."""
    indexing, mode = Indexing.of(op), op.params["mode"]
    params = op.params | {"indices_are_sorted": False, "unique_indices": False}

    def function(x: Any, indices: Any, *rest: Any) -> Any:
        if mode == lax.GatherScatterMode.CLIP:
            indices = clamped(indices, last_starts(op.inputs[0].shape, indexing.window, indexing.indexed))
        if indices.dtype.itemsize < 4 or mode == lax.GatherScatterMode.CLIP:
            indices = indices.astype(np.int32)
        offsets = np.array([start * (column == cut.column) for column in range(indices.shape[-1])], indices.dtype)
        shifted = indices - jnp.broadcast_to(offsets, indices.shape)
        if op.name != "gather":
            return op.primitive.bind(x, shifted, *rest, **params | {"mode": lax.GatherScatterMode.FILL_OR_DROP})
        result = op.primitive.bind(x, shifted, **params)
        if not rest:
            return result
        reached = indices[..., cut.column] >= indices.dtype.type(start)
        return lax.select(lax.broadcast_in_dim(reached, result.shape, indexing.position_axes), result, rest[0])

    return function
