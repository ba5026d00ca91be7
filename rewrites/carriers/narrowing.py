"""Computes float64 in float32, for a user who has asked for that. It is no equivalence, and so no rule."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.jaxprs import inner_jaxprs
from metalsafe.compat.primitives import has_lowering
from metalsafe.ir.nodes import Op
from metalsafe.rewrites.carriers.carry import Carrier, Parts

_NARROW = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.complex128): np.dtype(np.complex64)}
_SCATTERS = {"scatter-add": lax.scatter_add, "scatter-mul": lax.scatter_mul}
_SCATTERS |= {"scatter-min": lax.scatter_min, "scatter-max": lax.scatter_max}


class Float64AsFloat32(Carrier):
    def parts(self, dtype: Any) -> tuple[Any, ...]:
        return (_NARROW[dtype],) if dtype in _NARROW else ()

    def split(self, whole: Any) -> Parts:
        if isinstance(whole, np.ndarray) and whole.shape == () and abs(whole) == np.nextafter(1.0, 0):
            # The samplers keep away from ±1 with this constant, which must not round to it.
            return [np.asarray(np.nextafter(np.float32(1), np.float32(0)) * np.sign(whole), _NARROW[whole.dtype])]
        return [_saturated(whole) if isinstance(whole, np.ndarray) else whole.astype(_NARROW[whole.dtype])]

    def join(self, parts: Parts, dtype: Any) -> Any:
        return parts[0].astype(dtype)

    def translate(self, op: Op) -> Callable[..., Any] | None:
        function = _narrowed(op)
        return function and (lambda *operands: function(*(x[0] if isinstance(x, tuple) else x for x in operands)))


def _saturated(whole: Any) -> Any:
    """A finite number stays finite, and one that is not 0 stays so. Masks and floors such as `finfo.min` rely on it."""
    parts, limits = whole.ravel().view(np.float64), np.finfo(np.float32)
    with np.errstate(over="ignore", under="ignore"):
        narrow = parts.astype(np.float32)
    sizes = abs(narrow)
    lost = np.flatnonzero(((sizes > limits.max) | (sizes < limits.tiny)) & (narrow != parts))
    narrow[lost] = np.copysign(np.clip(sizes[lost], limits.tiny, limits.max), narrow[lost])
    return narrow.view(_NARROW[whole.dtype]).reshape(whole.shape)


def _narrowed(op: Op) -> Callable[..., Any] | None:
    params = op.params
    if op.name == "bitcast_convert_type":
        return _from_bits if op.inputs[0].dtype == np.uint64 else None
    if op.name in _SCATTERS:  # their parameters hold a float64 function
        options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return lambda *operands: _SCATTERS[op.name](*operands, params["dimension_numbers"], **options)
    if any(True for _ in inner_jaxprs(op)) or not has_lowering(op.primitive, "cpu"):
        return None
    params = {key: _NARROW.get(item, item) if isinstance(item, np.dtype) else item for key, item in params.items()}
    return lambda *operands: op.primitive.bind(*operands, **params)


def _from_bits(bits: Any) -> Any:
    """The float32 towards zero from the float64 with these bits. JAX makes uniform samples this way."""
    high, low = (bits >> np.uint64(32)).astype(np.uint32), bits.astype(np.uint32)
    exponent = ((high >> 20) & 0x7FF).astype(np.int32)
    fraction = ((high & 0xFFFFF) << 3) | (low >> 29)
    rebased = exponent - (1023 - 127)
    special = jnp.where(exponent == 0x7FF, fraction, np.uint32(0)) | np.uint32(0x7F800000)
    size = jnp.where(rebased >= 255, special, (rebased.astype(np.uint32) << 23) | fraction)
    return lax.bitcast_convert_type(
        jnp.where(rebased <= 0, np.uint32(0), size) | (high & np.uint32(1 << 31)), np.float32
    )
