"""Scatters."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.jaxprs import inner_jaxprs, opened
from metalsafe.compat.names import enable_x64, eval_jaxpr
from metalsafe.ir.nodes import Op, limits
from metalsafe.ir.tracing import is_wide
from metalsafe.rewrites.algorithms import low_rank
from metalsafe.rewrites.algorithms.crowds import CROWD, PER_ELEMENT, add_rows
from metalsafe.rewrites.algorithms.geometry import Indexing
from metalsafe.rewrites.algorithms.indices import (
    SCATTERS,
    at_targets,
    batching_axes,
    clamped,
    columns_in_range,
    last_starts,
    leads,
    per_column,
    scatter_window,
)
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Scatters")

_Mode = lax.GatherScatterMode
_PAIR = array([1, 0], np.int32)
_ELEMENTS = lax.ScatterDimensionNumbers((), (0,), (0,))
_WINDOWS = lax.ScatterDimensionNumbers((1,), (), (0,))


def _window(op: Op) -> tuple[int, ...]:
    return scatter_window(op.params["dimension_numbers"], op.output.ndim, op.inputs[2].shape)


def _lasts(op: Op) -> tuple[int, ...]:
    return last_starts(op.output.shape, _window(op), op.params["dimension_numbers"].scatter_dims_to_operand_dims)


def _clips_wide_unsigned(op: Op) -> bool:
    """JAX clamps these in a signed type of the same width, which can make each one -1. Only its lowering can tell."""
    dtype = op.inputs[1].dtype
    return bool(op.params["mode"] == _Mode.CLIP and dtype.kind == "u" and dtype.itemsize >= 4)


@defect(*SCATTERS, symptom="differs from the CPU in a scatter that clips unsigned indices", source="compiler")
def scatter_clips_unsigned(op: Op) -> bool:
    if not _clips_wide_unsigned(op):
        return False
    window, axes = _window(op), op.params["dimension_numbers"].scatter_dims_to_operand_dims
    return any(window[axis] > 1 for axis in axes) or (op.name == "scatter" and op.params["update_jaxpr"] is not None)


@defect("scatter", symptom="takes the function of `.at[].apply` for its first operation, or refuses it", source="M3")
def scatter_with_body(op: Op) -> bool:
    return op.params["update_jaxpr"] is not None


@rule(
    scatter_with_body,
    evidence="compiler",
    example=Example(lambda x, i: x.at[i].apply(lambda v: v * v), floats(4), array([2, 0, 2], np.int32)),
    near_miss=Example(lambda x, i: x.at[i].set(1.0), floats(4), _PAIR),
)
def apply_in_rounds(x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    """`x.at[i].apply(f)` becomes `x.at[i].set(f(x[i]))`, in a loop that takes one of any equal indices at a time."""
    body, constants = params["update_jaxpr"], params["update_consts"]
    wide = any(is_wide(var.aval.dtype) for eqn in _equations(body) for var in eqn.outvars)
    positions = lax.iota(np.int32, x.size).reshape(x.shape)
    targets = at_targets(positions, indices, updates.shape, params["dimension_numbers"], params["mode"], x.size).ravel()

    def applied(flat: Any, chosen: Any) -> Any:
        old = flat.at[targets].get(mode="clip")
        with enable_x64(wide or jax.config.jax_enable_x64):
            (new,) = jax.vmap(lambda *pair: eval_jaxpr(body, constants, *pair))(old, updates.ravel())
        return lax.scatter(flat, chosen[:, None], new, _ELEMENTS, mode="drop")

    if (params["unique_indices"] and params["mode"] != _Mode.CLIP) or targets.size == 1:
        return applied(x.ravel(), targets).reshape(x.shape)
    turns, nowhere = lax.iota(np.int32, targets.size), np.int32(x.size)

    def next_round(state: tuple[Any, Any]) -> tuple[Any, Any]:
        flat, pending = state
        firsts = lax.scatter_min(
            jnp.full(x.size, turns.size, np.int32), pending[:, None], turns, _ELEMENTS, mode="drop"
        )
        now = firsts.at[targets].get(mode="clip") == turns
        return applied(flat, jnp.where(now, pending, nowhere)), jnp.where(now, nowhere, pending)

    return lax.while_loop(lambda state: state[1].min() < nowhere, next_round, (x.ravel(), targets))[0].reshape(x.shape)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from _equations(inner)


@defect("scatter-sub", symptom="refuses a scatter that subtracts", source="compiler")
def scatter_subtracts(op: Op) -> bool:
    return True


@rule(
    scatter_subtracts,
    evidence="compiler",
    example=Example(lambda x, i: x.at[i].subtract(2.0), floats(4), _PAIR),
    near_miss=Example(lambda x, i: x.at[i].add(2.0), floats(4), _PAIR),
)
def scatter_add_negated(x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any) -> Any:
    """`x.at[i].subtract(u)` becomes `x.at[i].add(-u)`."""
    return lax.scatter_add(x, indices, lax.neg(updates), dimension_numbers, mode=mode)


@defect(*SCATTERS, symptom="does not clamp the indices of a scatter", source="compiler", modelled=False)
def scatter_clips(op: Op) -> Match | None:
    if op.params["mode"] != _Mode.CLIP or _clips_wide_unsigned(op):
        return None
    return Match(lasts=None if all(columns_in_range(op.inputs[1], _lasts(op))) else _lasts(op))


@rule(
    scatter_clips,
    evidence="compiler",
    example=Example(lambda x, i: x.at[i].add(1.0, mode="clip"), floats(3), array([7, -9], np.int32)),
    near_miss=Example(lambda x, i: x.at[i].add(1.0), floats(3), array([7, -9], np.int32)),
)
def clamp_scatter_indices(x: Any, indices: Any, updates: Any, *, lasts: tuple[int, ...] | None, original: Any) -> Any:
    """A scatter in `clip` mode gets clamped indices, where they could be out of range, and needs that mode no more."""
    inside = indices if lasts is None else clamped(indices, lasts)
    return original(x, inside, updates, mode=_Mode.PROMISE_IN_BOUNDS)


@defect(
    *SCATTERS,
    symptom="writes the part of an overhanging window that is in range, and cuts 64-bit indices to 32 bits",
    source="M3",
)
def scatter_not_dropped(op: Op) -> Match | None:
    indices, numbers = op.inputs[1], op.params["dimension_numbers"]
    if op.params["mode"] == _Mode.CLIP:
        return None
    lasts, sizes = _lasts(op), tuple(op.output.shape[axis] for axis in numbers.scatter_dims_to_operand_dims)
    wraps = indices.dtype.itemsize > 4 and not indices.within(*limits(np.dtype(np.int32)))
    columns = zip(columns_in_range(indices, lasts), lasts, sizes)
    found = any(not inside and (wraps or last < size - 1) for inside, last, size in columns)
    # Batching axes become further indices, which a narrow type may not hold.
    narrow = batching_axes(numbers) and indices.dtype.itemsize < 4
    return Match(lasts=lasts, sizes=sizes) if found or narrow else None


@rule(
    scatter_not_dropped,
    evidence="mac",
    example=Example(
        lambda x, i, u: lax.scatter_add(x, i, u, _WINDOWS), floats(6), array([[0], [4]], np.int32), floats(2, 3)
    ),
    near_miss=Example(lambda x, i: x.at[i].add(1.0), floats(6), array([0, 9], np.int32)),
)
def move_dropped_windows_out(
    x: Any, indices: Any, updates: Any, *, lasts: tuple[int, ...], sizes: tuple[int, ...], original: Any
) -> Any:
    """A scatter index whose window does not fit becomes the size of its axis, so that none of the window is written."""
    inside = clamped(indices, lasts)
    narrowed = inside.astype(np.int32)
    moved = lax.select(lax.eq(inside, indices), narrowed, jnp.broadcast_to(per_column(sizes, narrowed), indices.shape))
    return original(x, moved, updates, mode=_Mode.FILL_OR_DROP, indices_are_sorted=False, unique_indices=False)


@defect(*SCATTERS, symptom="loses the transposes that it adds to scatter with a broadcast", source="compiler")
def scatter_transposes_broadcast(op: Op) -> Match | None:
    (x, _, updates), numbers = op.inputs, op.params["dimension_numbers"]
    reordered = bool(batching_axes(numbers)) or not leads(numbers.scatter_dims_to_operand_dims)
    windows_last = leads([axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims])
    guarded = (x.broadcast and reordered, False, updates.broadcast and (reordered or not windows_last))
    return Match(guarded=guarded) if any(guarded) else None


@rule(
    scatter_transposes_broadcast,
    evidence="compiler",
    example=Example(lambda x, i, u: x.at[:, i].add(u), floats(2, 5), _PAIR, floats(1, 2)),
    near_miss=Example(lambda x, i, u: x.at[i].add(u), floats(5, 2), _PAIR, floats(1, 2)),
)
def barrier_before_scatter(*operands: Any, guarded: tuple[bool, ...], original: Any) -> Any:
    """A broadcast that is scattered along an inner axis, or scattered into, goes through a barrier."""
    return original(*(lax.optimization_barrier(x) if guard else x for x, guard in zip(operands, guarded)))


@defect(
    "scatter-add",
    symptom="takes seconds to add half a million updates onto a few elements, or gives up with sums that are too small",
    source="pytorch#111173",
)
def crowded_scatter(op: Op) -> Match | None:
    """Nothing tells how the indices will be distributed, unless they are constants."""
    (_, indices, updates), indexing = op.inputs, Indexing.of(op)
    positions = math.prod(indices.shape[:-1]) // math.prod(indices.shape[axis] for _, axis in indexing.batched)
    if updates.size < CROWD or positions < PER_ELEMENT or op.params["unique_indices"]:
        return None
    overlap = math.prod(size for size, whole in zip(indexing.window, op.output.shape) if size < whole)
    if isinstance(indices.constant, np.ndarray) and indices.shape[-1] and op.params["mode"] != _Mode.CLIP:
        columns = indices.constant.reshape(-1, indices.shape[-1]).T
        if min(np.unique(x, return_counts=True)[1].max() for x in columns) * overlap < PER_ELEMENT:
            return None
    return Match(indexing=indexing, overlaps=overlap > 1)


def _embedding_gradient(tokens: Any) -> Any:
    return jnp.zeros((5000, 32)).at[tokens].add(tokens[:, None] % 3 + jnp.ones(32))


@rule(
    crowded_scatter,
    evidence="compiler",
    example=Example(_embedding_gradient, lambda: ints(20_000, below=5000) * (np.arange(20_000) % 10 == 0)),
    near_miss=Example(_embedding_gradient, lambda: ints(9000, below=2)),
)
def spread_over_copies(
    x: Any, indices: Any, updates: Any, *, indexing: Indexing, overlaps: bool, dimension_numbers: Any, mode: Any
) -> Any:
    """The updates of a histogram are dealt out among copies of the result, which are then summed. In a larger result
    only the rows that a sample of the indices finds get copies, as a padding token's does in an embedding's gradient.
    """
    if mode == _Mode.CLIP:  # of unsigned indices, which only JAX's own lowering clips as the CPU does
        return NotImplemented
    if overlaps:
        places = lax.iota(np.int32, x.size).reshape(x.shape)
        targets = at_targets(places, indices, updates.shape, dimension_numbers, mode, x.size)
        return add_rows(x.reshape(-1, 1), targets.ravel(), updates.reshape(-1, 1)).reshape(x.shape)

    def add(low: Any, targets: Any, rows: Any, **_: Any) -> Any:
        return add_rows(low, targets.ravel(), rows)

    return low_rank.indexed(add, (x, indices, updates), indexing, mode, x.shape)
