"""What the rules for products, reductions and windows share: their element types, and moving and padding axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, Value, is_float
from metalsafe.rewrites.registry import Defect, defect

Padding = Sequence[tuple[int, int]]
EXACT_IN_FLOAT32 = 2**24  # every integer up to this size
_MAY_PASS_ON = MOVES | {"convert_element_type", "concatenate", "pad", "integer_pow", "dynamic_update_slice"}
_WITH_A_CONSTANT = frozenset({"add", "sub", "mul", "div", "pow", "select_n"})


def _is_plain(dtype: Any) -> bool:
    return dtype.kind in "biu" or dtype == np.float32 or is_half(dtype)


def is_half(dtype: Any) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def plain_defect(*operations: str, **evidence: Any) -> Callable[[Callable[[Op], Any]], Defect]:
    """A `defect` of operations on the element types that a GPU has. No rule for it sees float64 or complex."""

    def register(condition: Callable[[Op], Any]) -> Defect:
        @functools.wraps(condition)
        def on_plain_types(op: Op) -> Any:
            return all(_is_plain(value.dtype) for value in (*op.inputs, *op.outputs)) and condition(op)

        return defect(*operations, **evidence)(on_plain_types)

    return register


def may_fold_to(name: str, value: Value, depth: int = 8) -> bool:
    """Whether the plugin's simplifications may leave the result of this operation in the value's place."""
    op = value.maker
    if op is None:
        return False
    if op.name == name or op.blocks or not depth:
        return True
    passes = op.name in _MAY_PASS_ON or (op.name in _WITH_A_CONSTANT and any(x.foldable for x in op.inputs))
    return passes and any(may_fold_to(name, x, depth - 1) for x in op.inputs if x.size >= value.size)


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def grouped(x: Any, *groups: Sequence[int]) -> Any:
    """The array with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return lax.transpose(x, [axis for group in groups for axis in group]).reshape(sizes)


def split_axis(x: Any, axis: int, count: int) -> Any:
    """One axis as two, of which the first has this size."""
    return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])


def strided(x: Any, axis: int, start: int, count: int, stride: int = 1) -> Any:
    return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, axis)


def padded(x: Any, fill: Any, padding: Padding, dilation: Sequence[int] | None = None) -> Any:
    """The array dilated and padded with a constant. Negative amounts crop it, by a slice."""
    amounts = [(max(low, 0), max(high, 0), step - 1) for (low, high), step in zip(padding, dilation or [1] * x.ndim)]
    if any(map(any, amounts)):
        x = lax.pad(x, np.array(fill, x.dtype), amounts)
    return lax.slice(x, [max(-low, 0) for low, _ in padding], [n + min(p[1], 0) for n, p in zip(x.shape, padding)])


def padded_at_end(x: Any, fill: Any, axis: int, size: int) -> Any:
    return padded(x, fill, [(0, size - x.shape[axis] if i == axis else 0) for i in range(x.ndim)])
