"""Slices and updates at run-time positions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value
from metalsafe.rewrites.algorithms.indices import clamped, last_starts
from metalsafe.rewrites.registry import Example, Macs, Match, defect, rules_of
from metalsafe.rewrites.samples import floats

rule = rules_of("Slices")

_LONG_UPDATE = 1 << 14


def _starts(op: Op) -> list[tuple[Value, int]]:
    """Each start, with the last position at which the window fits."""
    x = op.inputs[0]
    window = op.output.shape if op.name == "dynamic_slice" else op.inputs[1].shape
    return list(zip(op.inputs[len(op.inputs) - x.ndim :], last_starts(x.shape, window, range(x.ndim))))


def _known(start: Value, last: int) -> int | None:
    """The start after clamping, if that is the same in every run."""
    if start.scalar is not None:
        return min(max(int(start.scalar), 0), last)
    return None if last else 0


@defect("dynamic_slice", symptom="does not clamp the start of a slice", source="jax#21393", modelled=False)
def slice_start_known(op: Op) -> Match | None:
    starts = tuple(_known(*pair) for pair in _starts(op))
    return None if None in starts else Match(op.inputs[0], starts=starts)


@rule(
    slice_start_known,
    evidence="mac",
    example=Example(lambda x: lax.dynamic_slice(x, [3], [2]), floats(4)),
    near_miss=Example(lambda x, i: lax.dynamic_slice(x, [i], [2]), floats(4), np.int32(1)),
)
def static_slice(x: Any, *, starts: tuple[int, ...], slice_sizes: tuple[int, ...]) -> Any:
    """A `dynamic_slice` whose position is known becomes a `slice`, which needs no clamp and is safe in a loop."""
    return lax.slice(x, starts, [start + size for start, size in zip(starts, slice_sizes)])


@defect(
    "dynamic_slice",
    "dynamic_update_slice",
    symptom="does not clamp the start of a slice or an update, and refuses a slice's start of under 32 bits",
    source="jax#21392, jax#21393, M3",
)
def start_not_clamped(op: Op) -> Match | None:
    starts = _starts(op)
    loose = tuple(None if start.within(0, last) else last for start, last in starts)
    narrow = op.name == "dynamic_slice" and any(start.dtype.itemsize < 4 for start, _ in starts)
    if narrow or any(last is not None for last in loose):
        return Match(known=tuple(_known(*pair) for pair in starts), loose=loose)
    return None


@rule(
    start_not_clamped,
    evidence="mac",
    example=Example(lambda x, i: lax.dynamic_slice(x, [i], [2]), floats(4), np.int32(3)),
    near_miss=Example(lambda x, i: lax.dynamic_slice(x, [i % 3], [2]), floats(4), np.int32(5)),
)
def clamp_starts(*operands: Any, known: Sequence[int | None], loose: Sequence[int | None], original: Any) -> Any:
    """The start `i` of a `dynamic_slice` or `dynamic_update_slice` becomes `int32(clamp(0, i, size - window))`."""

    def safe(start: Any, position: int | None, last: int | None) -> Any:
        if position is not None:
            return np.int32(position)
        return (start if last is None else clamped(start, [last])).astype(np.int32)

    return original(*operands[: -len(known)], *map(safe, operands[-len(known) :], known, loose))


@defect("dynamic_slice", symptom="segfaults on a run-time slice of part of a row in a loop", source="jax#23931")
def partial_row_in_loop(op: Op) -> bool:
    return op.in_loop and op.output.shape[1:] != op.inputs[0].shape[1:]


@defect(
    "dynamic_slice",
    symptom="segfaults on a run-time slice in a loop before macOS 15",
    source="jax#20750, jax#21552",
    macs=Macs(until_macos=(15,)),
)
def slice_in_loop(op: Op) -> bool:
    return op.in_loop


def _sum_of_rows(x: Any, width: int, *, looped: bool = True) -> Any:
    def step(i: Any, total: Any) -> Any:
        return total + x[i, :width]

    return lax.fori_loop(0, len(x), step, jnp.zeros(width)) if looped else step(x.argmax() % len(x), 0)


@rule(
    partial_row_in_loop,
    evidence="compiler",
    example=Example(lambda x: _sum_of_rows(x, 2), floats(4, 3)),
    near_miss=Example(lambda x: _sum_of_rows(x, 3), floats(4, 3)),
)
def partial_row_as_gather(x: Any, *starts: Any, slice_sizes: tuple[int, ...]) -> Any:
    """In a loop, `table[i, :k]` becomes a gather of one window."""
    # Whole axes before a partial one get an index too, or the plugin would transpose all of x in every step.
    count = 1 + max((axis for axis in range(x.ndim) if slice_sizes[axis] < x.shape[axis]), default=0)
    indices = lax.concatenate([start.reshape(1, 1) for start in starts[:count]], 1)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(range(count)))
    return lax.gather(x, indices, numbers, slice_sizes, mode="clip").reshape(slice_sizes)


@rule(
    slice_in_loop,
    evidence="mac",
    example=Example(lambda x: _sum_of_rows(x, 3), floats(4, 3)),
    near_miss=Example(lambda x: _sum_of_rows(x, 3, looped=False), floats(4, 3)),
)
def rows_as_gather(x: Any, *starts: Any, slice_sizes: tuple[int, ...]) -> Any:
    """In a loop, `table[i]` becomes a gather with the index `[[i]]`."""
    return partial_row_as_gather(x, *starts, slice_sizes=slice_sizes)


@defect(
    "dynamic_update_slice",
    symptom="writes every position of a 1-D update into the program",
    source="compiler",
    modelled=False,
)
def long_flat_update(op: Op) -> bool:
    return op.output.ndim == 1 and op.inputs[1].size > _LONG_UPDATE


@rule(
    long_flat_update,
    evidence="compiler",
    example=Example(lambda x, i: lax.dynamic_update_slice(x, -x[9:], [i]), floats(20_000), np.int32(3)),
    near_miss=Example(lambda x, i: lax.dynamic_update_slice(x, -x[9:], [i]), floats(20), np.int32(3)),
)
def update_as_row(x: Any, update: Any, start: Any, *, original: Any) -> Any:
    """A long 1-D `dynamic_update_slice` gets a leading axis of size 1, so that the GPU computes the positions."""
    return original(x.reshape(1, -1), update.reshape(1, -1), start.dtype.type(0), start).reshape(-1)
