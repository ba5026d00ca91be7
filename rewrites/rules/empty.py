"""Operations that make something out of an empty operand. Those with empty results never reach the rules."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float, limits
from metalsafe.rewrites.algorithms.indices import SCATTERS, batching_axes
from metalsafe.rewrites.registry import ANY, Example, Match, defect, rules_of
from metalsafe.rewrites.samples import floats

rule = rules_of("Empty")


def _lowest(dtype: Any) -> Any:
    return -np.inf if is_float(dtype) else limits(dtype)[0]


def _highest(dtype: Any) -> Any:
    return np.inf if is_float(dtype) else limits(dtype)[1]


_GIVE_ZERO = (
    "reduce_sum", "reduce_or", "reduce_xor", "reduce_window_sum", "dot_general", "conv_general_dilated",
    "select_and_scatter_add", "select_and_gather_add",
)  # fmt: skip
# The value of every element of the result, from its dtype.
_IDENTITIES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_GIVE_ZERO, lambda _: 0),
    "reduce_prod": lambda _: 1,
    "reduce_and": lambda dtype: ~dtype.type(0),
    "reduce_max": _lowest,
    "reduce_window_max": _lowest,
    "reduce_min": _highest,
    "reduce_window_min": _highest,
}
_FILLED_BY_LAST_OPERANDS = ("pad", "reduce", "reduce_window", "select_and_scatter")
_COMBINERS: dict[str, Callable[..., Any]] = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}
# The plugin is trusted with no other operation that can have an empty operand and a result that is not empty.
_KNOWN = frozenset(
    {*_IDENTITIES, *_FILLED_BY_LAST_OPERANDS, *SCATTERS, "concatenate", "dynamic_update_slice", "gather"}
)


@defect(ANY, symptom="aborts on an operation that reads an empty array", source="jax#19841, M3")
def reads_empty_array(op: Op) -> Match | None:
    if op.name in _KNOWN and any(0 in value.shape for value in op.inputs):
        return Match(results=len(op.outputs))
    return None


@rule(
    reads_empty_array,
    evidence="mac",
    again=True,
    example=Example(lambda a, b: a[:, :0] @ b[:0], floats(2, 3), floats(3, 4)),
    near_miss=Example(lambda a, b: a[:, :1] @ b[:1], floats(2, 3), floats(3, 4)),
)
def leave_out_empty_operands(
    *operands: Any,
    operation: str,
    original: Any,
    out: Any,
    results: int,
    dimension_numbers: Any = None,
    slice_sizes: tuple[int, ...] = (),
    update_jaxpr: Any = None,
) -> Any:
    """A reduction, product or pad of an empty array becomes a fill, an empty update is dropped, and an operation with
    no indices, such as `x.at[...].add(u)`, becomes a slice or an elementwise one.
    """
    if operation in _IDENTITIES:
        return jnp.full(out.shape, out.dtype.type(_IDENTITIES[operation](out.dtype)))
    if operation in _FILLED_BY_LAST_OPERANDS:
        return [lax.broadcast(fill, out.shape) for fill in operands[-results:]]
    if operation == "concatenate":
        kept = [x for x in operands if x.size]
        return kept[0] if len(kept) == 1 else original(*kept)
    if operation == "gather":
        return _gather_at_origin(operands[0], dimension_numbers, slice_sizes, out.shape)
    if operation == "dynamic_update_slice" or not operands[2].size:
        return operands[0]
    x, indices, updates = operands
    if updates.shape == x.shape and indices.ndim == 1 and (operation != "scatter" or update_jaxpr is None):
        return updates if operation == "scatter" else _COMBINERS[operation](x, updates)
    return _scatter_at_origin(x, indices, updates, dimension_numbers, original)


def _gather_at_origin(x: Any, numbers: Any, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    if not x.size:
        return NotImplemented
    batching, batch_axes = batching_axes(numbers), [i for i in range(len(shape)) if i not in numbers.offset_dims]
    window = lax.slice(
        x, [0] * x.ndim, [x.shape[axis] if axis in batching else size for axis, size in enumerate(sizes)]
    )
    kept = [axis for axis in range(x.ndim) if axis not in numbers.collapsed_slice_dims]
    offsets = iter(numbers.offset_dims)
    axes = [
        batch_axes[numbers.start_indices_batching_dims[batching.index(axis)]] if axis in batching else next(offsets)
        for axis in kept
    ]
    window = lax.transpose(lax.squeeze(window, numbers.collapsed_slice_dims), np.argsort(axes).tolist())
    return lax.broadcast_in_dim(window, shape, sorted(axes))


def _scatter_at_origin(x: Any, indices: Any, updates: Any, numbers: Any, original: Any) -> Any:
    """The same scatter with an index of 0 into a new axis."""
    inserted = (0, *(axis + 1 for axis in numbers.inserted_window_dims))
    moved = numbers._replace(inserted_window_dims=inserted, scatter_dims_to_operand_dims=(0,))
    if batching := batching_axes(numbers):
        moved = moved._replace(operand_batching_dims=tuple(axis + 1 for axis in batching))
    zeros = jnp.zeros((*indices.shape[:-1], 1), np.int32)
    return original(x.reshape(1, *x.shape), zeros, updates, dimension_numbers=moved).reshape(x.shape)
