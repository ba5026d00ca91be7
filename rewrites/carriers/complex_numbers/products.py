"""Dots and convolutions on pairs, as up to four real ones."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.axes import stacked_pair
from metalsafe.rewrites.carriers.complex_numbers.arithmetic import ZERO, Pair

_LARGE = 1 << 16  # elements, from which reading an operand takes longer than the further operations


def bilinear(left: Any, right: Any, *, bind: Callable[..., Any], **params: Any) -> Pair:
    """Either operand may be real. Three products would do for two pairs, but would lose the smaller part's digits."""

    def product(x: Any, y: Any) -> Any:
        x, y = jnp.asarray(x, np.float32), jnp.asarray(y, np.float32)
        return bind(x, y, **params | {"preferred_element_type": None})

    match left, right:
        case (a, b), (c, d):
            return product(a, c) - product(b, d), product(a, d) + product(b, c)
        case (a, b), c:
            return product(a, c), product(b, c)
        case a, (c, d):
            return product(a, c), product(a, d)
    return product(left, right), ZERO


def dot(left: Any, right: Any, *, bind: Callable[..., Any], dimension_numbers: Any, **params: Any) -> Pair:
    """Beside a far larger operand, the parts of the small one are stacked, so that the large one is read once."""
    sizes = [x[0].size if isinstance(x, tuple) else 0 for x in (left, right)]
    if max(sizes) < _LARGE or not 0 < 4 * min(sizes) <= max(sizes):
        return bilinear(left, right, bind=bind, dimension_numbers=dimension_numbers, **params)
    small, (summed, batch) = sizes.index(min(sizes)), dimension_numbers
    operands = [left, right]
    operands[small] = stacked_pair(operands[small][0], operands[small][1], 0)
    numbers = tuple(
        tuple(tuple(axis + (side == small) for axis in axes) for side, axes in enumerate(sides))
        for sides in (summed, batch)
    )
    axis = left[0].ndim - len(summed[0]) if small else len(batch[0])  # where the result has the new axis
    products = bilinear(*operands, bind=lax.dot_general, dimension_numbers=numbers, precision=params["precision"])
    (ac, ad), (bc, bd) = ([lax.index_in_dim(x, i, axis, keepdims=False) for i in range(2)] for x in products)
    return ac - bd, ad + bc
