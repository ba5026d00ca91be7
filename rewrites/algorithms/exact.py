"""Steps of float32 arithmetic that lose nothing."""

from typing import Any

import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.formulas import bits_of


def halves(x: Any) -> tuple[Any, Any]:
    """Two floats of 12 bits each whose sum is x, so that the product of any two is exact."""
    high = lax.bitcast_convert_type(bits_of(x) & np.uint32(0xFFFFF000), np.float32)
    return high, x - high


def two_sum(x: Any, y: Any) -> tuple[Any, Any]:
    """The rounded sum and what the rounding lost. The barrier keeps a compiler from cancelling a constant."""
    total = lax.optimization_barrier(x + y)
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)
