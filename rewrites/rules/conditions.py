"""What the conditions of several families of defects share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from metalsafe.ir.nodes import Op, Value, is_integer
from metalsafe.rewrites.algorithms.axes import EXACT_IN_FLOAT32, is_half
from metalsafe.rewrites.registry import Defect, defect


def _is_plain(dtype: Any) -> bool:
    return dtype.kind in "biu" or dtype == np.float32 or is_half(dtype)


def plain_defect(*operations: str, **evidence: Any) -> Callable[[Callable[[Op], Any]], Defect]:
    """A `defect` of operations on the element types that a GPU has. No rule for it sees float64 or complex."""

    def register(condition: Callable[[Op], Any]) -> Defect:
        @functools.wraps(condition)
        def on_plain_types(op: Op) -> Any:
            return all(_is_plain(value.dtype) for value in (*op.inputs, *op.outputs)) and condition(op)

        return defect(*operations, **evidence)(on_plain_types)

    return register


def exceeds_float32(value: Value) -> bool:
    """Whether it may hold an integer that float32 would round."""
    return is_integer(value.dtype) and not value.within(-EXACT_IN_FLOAT32, EXACT_IN_FLOAT32)
