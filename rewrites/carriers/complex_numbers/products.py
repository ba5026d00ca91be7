"""Dots and convolutions on pairs, as up to four real ones."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from metalsafe.rewrites.carriers.complex_numbers.arithmetic import ZERO, Pair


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
