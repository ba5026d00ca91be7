"""Transposes, reshapes and pads."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Shapes")

Padding = Sequence[tuple[int, int, int]]
_HIGH_RANK = 6
_LONG = 65_536


@defect(
    "transpose",
    "reshape",
    symptom="merges a transpose into a broadcast, and then aborts or misplaces the values",
    source="jax#25302, M3",
)
def transposed_broadcast(op: Op) -> Match | None:
    x, order = op.inputs[0], op.params["permutation" if op.name == "transpose" else "dimensions"]
    if order is None or not x.broadcast:
        return None
    maker = x.made_by("broadcast_in_dim")
    if not maker:
        return Match(order=tuple(order), axes=None)
    # Where each axis of the broadcast's operand ends up.
    axes = tuple(list(order).index(axis) for axis in maker.params["broadcast_dimensions"])
    return Match(maker.inputs[0], order=tuple(order), axes=axes, shape=tuple(x.shape[axis] for axis in order))


@rule(
    transposed_broadcast,
    evidence="compiler",
    again=True,
    example=Example(lambda x: jnp.broadcast_to(x, (3, 3)).T, floats(1, 3)),
    near_miss=Example(lambda x: (jnp.broadcast_to(x, (3, 3)) * 2).T, floats(1, 3)),
)
def transpose_before_broadcast(
    x: Any, *, order: tuple[int, ...], axes: tuple[int, ...] | None, out: Any, shape: tuple[int, ...] = ()
) -> Any:
    """`transpose(broadcast(x))` becomes `broadcast(transpose(x))`. Where other operations that the plugin may fold
    away lie between the two, the transpose gets a barrier instead.
    """
    if axes is None:
        return lax.transpose(lax.optimization_barrier(x), order).reshape(out.shape)
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(axes).tolist()), shape, sorted(axes)).reshape(out.shape)


@defect(
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    symptom="aborts on a reshape of 8-bit integers with six axes, as in `tile`",
    source="jax#20413",
    modelled=False,
)
def bytes_of_high_rank(op: Op) -> bool:
    x, result = op.inputs[0], op.output
    reshapes = op.name != "broadcast_in_dim" or 0 < x.ndim < result.ndim
    return max(x.ndim, result.ndim) >= _HIGH_RANK and reshapes and x.dtype in (np.int8, np.uint8)


@rule(
    bytes_of_high_rank,
    evidence="mac",
    example=Example(lambda x: jnp.tile(x, (4, 5, 1)), ints(1, 1, 3, dtype=np.uint8)),
    near_miss=Example(lambda x: jnp.tile(x, (4, 5, 1)), ints(1, 1, 3)),
)
def reshape_bytes_as_int32(x: Any, *, original: Any) -> Any:
    """int8 and uint8 are converted to int32 for a reshape to or from six or more axes."""
    return original(x.astype(np.int32)).astype(x.dtype)


@defect("pad", symptom="writes an interior pad over other arrays that hold its fill value", source="M3")
def interior_pad(op: Op) -> bool:
    return any(interior for _, _, interior in op.params["padding_config"])


@rule(
    interior_pad,
    evidence="mac",
    example=Example(lambda x: (lax.pad(x, 0.0, [(0, 0, 1)]), jnp.zeros(5)), floats(3)),
    near_miss=Example(lambda x: lax.pad(x, 0.0, [(1, 1, 0)]), floats(3)),
)
def interleave_fill(x: Any, fill: Any, *, padding_config: Padding) -> Any:
    """An interior pad becomes a concatenation with the fill along a new axis, a reshape, and a pad of the edges."""
    edges = []
    for axis, (low, high, interior) in enumerate(padding_config):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if interior and size > 1:
            rows = x.reshape(int(np.prod(before)) * size, 1, -1)
            gaps = lax.broadcast(fill, (rows.shape[0], interior, rows.shape[2]))
            x = lax.concatenate([rows, gaps], 1).reshape(*before, size * (interior + 1), *after)
            high -= interior  # the last element has a gap after it too
        edges.append((low, high, 0))
    x, edges = _cropped(x, edges)
    return lax.pad(x, fill, edges) if any(low or high for low, high, _ in edges) else x


def _cropped(x: Any, edges: Padding) -> tuple[Any, list[tuple[int, int, int]]]:
    """What negative edges leave of x, and the padding that it still needs."""
    starts, ends, rest = [], [], []
    for size, (low, high, _) in zip(x.shape, edges):
        start = min(max(-low, 0), size)
        end = max(size + min(high, 0), start)
        missing = low + size + high - (end - start)
        before = min(max(low, 0), missing)
        starts.append(start)
        ends.append(end)
        rest.append((before, missing - before, 0))
    return lax.slice(x, starts, ends), rest


def _only_edges(op: Op) -> bool:
    return not interior_pad.condition(op)


@defect("pad", symptom="crashes on a pad in a loop", source="M3")
def pad_in_loop(op: Op) -> bool:
    return op.in_loop and _only_edges(op)


@defect("pad", symptom="can pad with 0 in place of a value that is computed at run time", source="M3")
def pad_with_computed_fill(op: Op) -> bool:
    return op.inputs[1].constant is None and _only_edges(op)


def _shifted(x: Any) -> Any:
    return lax.pad(x, 1.0, [(1, 0, 0)])[:-1]


@rule(
    pad_in_loop,
    evidence="mac",
    example=Example(lambda x: lax.fori_loop(0, 2, lambda _, y: _shifted(y), x), floats(4)),
    near_miss=Example(_shifted, floats(4)),
)
def concatenate_edges(x: Any, fill: Any, *, padding_config: Padding, out: Any) -> Any:
    """A pad in a loop becomes a concatenation with blocks of the fill value, along each axis."""
    x, edges = _cropped(x, padding_config)
    if not x.size:
        return lax.broadcast(fill, out.shape)
    for axis, (low, high, _) in enumerate(edges):
        before, after = (lax.broadcast(fill, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in (low, high))
        x = lax.concatenate([part for part in (before, x, after) if part.size], axis)
    return x


@rule(
    pad_with_computed_fill,
    evidence="mac",
    example=Example(lambda x, fill: lax.pad(x, fill, [(1, 2, 0)]), array([1, 2], np.int8), np.int8(-7)),
    near_miss=Example(lambda x: lax.pad(x, np.int8(-7), [(1, 2, 0)]), array([1, 2], np.int8)),
)
def concatenate_computed_fill(x: Any, fill: Any, *, padding_config: Padding, out: Any) -> Any:
    """A pad whose fill is not a literal becomes a concatenation with blocks of that value."""
    return concatenate_edges(x, fill, padding_config=padding_config, out=out)


@defect("pad", symptom="crashes as it folds a negative pad of a constant", source="compiler")
def negative_pad_of_constant(op: Op) -> bool:
    return op.inputs[0].foldable and _only_edges(op) and any(min(edge) < 0 for edge in op.params["padding_config"])


@rule(
    negative_pad_of_constant,
    evidence="compiler",
    example=Example(lambda x: x + lax.pad(jnp.ones(4), 0.0, [(-1, 1, 0)]), floats(4)),
    near_miss=Example(lambda x: lax.pad(x, 0.0, [(-1, 1, 0)]), floats(4)),
)
def slice_before_pad(x: Any, fill: Any, *, padding_config: Padding) -> Any:
    """The negative edges of a constant's pad become a slice."""
    x, edges = _cropped(x, padding_config)
    return lax.pad(x, fill, edges)


@defect("pad", symptom="loses the data in a large pad of more than four axes", source="pytorch#194922")
def large_pad_of_many_axes(op: Op) -> bool:
    shape, padded = op.output.shape, [i for i, amounts in enumerate(op.params["padding_config"]) if any(amounts)]
    return len(shape) > 4 and bool(padded) and max(shape[-1], math.prod(shape[padded[0] + 1 :])) >= _LONG


def _earlier_frames(video: Any) -> Any:
    return lax.pad(video, 0.0, [(0, 0, 0)] * (video.ndim - 3) + [(2, 0, 0), (0, 0, 0), (0, 0, 0)])


@rule(
    large_pad_of_many_axes,
    evidence="mac",
    example=Example(_earlier_frames, lambda: floats(1, 1, 4, 256, 256)),
    near_miss=Example(_earlier_frames, lambda: floats(1, 4, 256, 256)),
)
def concatenate_large_edges(x: Any, fill: Any, *, padding_config: Padding, out: Any) -> Any:
    """A pad of five or more axes, with 65,536 elements after the first padded one, becomes a concatenation."""
    return concatenate_edges(x, fill, padding_config=padding_config, out=out)


@defect(
    "pad", symptom="loses the data in a pad of 65,536 rows with a fill other than 0", source="TabPFN, pytorch#152094"
)
def pad_of_many_rows(op: Op) -> bool:
    x, fill = op.inputs
    return bool(x.ndim and max(x.shape[0], op.output.shape[0]) >= _LONG and fill.scalar != 0)


def _more_rows(x: Any, fill: float = np.nan) -> Any:
    return lax.pad(x, fill, [(0, 8, 0), (0, 0, 0), (0, 0, 0)])


@rule(
    pad_of_many_rows,
    evidence="mac",
    example=Example(_more_rows, lambda: floats(70_000, 2, 4)),
    near_miss=Example(lambda x: _more_rows(x, 0.0), lambda: floats(70_000, 2, 4)),
)
def concatenate_to_many_rows(x: Any, fill: Any, *, padding_config: Padding, out: Any) -> Any:
    """A pad of 65,536 rows or more becomes a concatenation, unless its fill is 0."""
    return concatenate_edges(x, fill, padding_config=padding_config, out=out)
