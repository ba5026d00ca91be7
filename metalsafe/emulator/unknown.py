"""Makes the stand-in for jax-metal round as another chip would, and gives it silent defects that no rule knows.

The plain stand-in computes with XLA's own functions, so it agrees with the CPU far better than a real GPU can. Each
change holds for the programs that this process compiles inside its `with` block.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .mps.faults import FAULTS
from .mps.parse import Op
from .mps.rules import RULES, is_float

_FUNCTIONS = "sin cos tan tanh exponent logarithm erf power square_root reverse_square_root divide atan2"
_SUMS = "matmul reduction_sum conv_2d conv_2d_data_gradient conv_2d_weights_gradient"


@contextlib.contextmanager
def corrupted(**changes: Callable[..., Array]) -> Iterator[None]:
    """Each keyword is an MPS operation, with a function from its right result and its operands to a wrong result."""

    def changed(name: str, change: Callable[..., Array]) -> Callable[..., Array]:
        meaning = FAULTS.get(name) or RULES[name]

        def rule(op: Op, *operands: Array) -> Array:
            right = meaning(op, *operands)
            return right if isinstance(right, tuple | list) else change(right, *operands).astype(right.dtype)

        return rule

    before = dict(FAULTS)
    FAULTS.update({f"mps.{name}": changed(f"mps.{name}", change) for name, change in changes.items()})
    try:
        yield
    finally:
        FAULTS.clear()
        FAULTS.update(before)


def rounding_differently() -> contextlib.AbstractContextManager[None]:
    """Functions are off by up to 2 units in the last place, and sums by as much of the size of their terms."""
    functions = dict.fromkeys(_FUNCTIONS.split(), lambda right, *_: _nudged(right, abs(right)))
    sums = dict.fromkeys(_SUMS.split(), lambda right, *_: _nudged(right, abs(right) + _typical(right)))
    return corrupted(**functions, **sums)


def _typical(x: Array) -> Any:
    return jnp.mean(jnp.where(jnp.isfinite(x), abs(x), 0).astype(np.float32)) / 4 if is_float(x) else 0


def _nudged(x: Array, size: Array) -> Array:
    """The same number is always moved in the same way. Whole numbers stay, since a GPU computes those exactly too."""
    if not is_float(x):
        return x
    bits = lax.bitcast_convert_type(x.astype(np.float32), np.uint32)
    units = ((bits * np.uint32(2654435761)) >> 16) % 5
    step = float(jnp.finfo(x.dtype).eps) / (2 if x.dtype.itemsize == 4 else 4)
    moved = x.astype(np.float32) + (units.astype(np.float32) - 2) * step * size.astype(np.float32)
    return jnp.where(jnp.isfinite(x) & (x != jnp.trunc(x)), moved, x)
