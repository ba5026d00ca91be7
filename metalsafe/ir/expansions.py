"""Primitives that are read as the plainer operations that they stand for, so that the rules see all of those."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.keys import is_key, key_impl, key_operation
from metalsafe.compat.names import abstract_token
from metalsafe.compat.primitives import generic_lowering, has_own_lowering
from metalsafe.ir import fused
from metalsafe.system.plugins import JAX_METAL

# Each result is the operand in the same position.
IDENTITIES = frozenset({
    "copy", "device_put", "name", "stop_gradient", "sharding_constraint", "sharding_cast", "layout_constraint",
    "reshard", "stage", "pbroadcast", "pvary", "random_wrap", "random_unwrap", "random_clone",
})  # fmt: skip
# JAX lowers them through an array function, but the rules know them whole.
_KEPT = frozenset({
    "argmax", "argmin", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "conj", "select_and_gather_add",
})  # fmt: skip
# The CPU has a lowering of its own, but the generic one gives the same result.
_SAME_EVERYWHERE = frozenset({"random_gamma", "bcsr_dot_general"})
_ONE_DEVICE_REDUCTIONS: dict[str, Any] = {
    "psum": jnp.sum,
    "psum2": jnp.sum,
    "psum_invariant": jnp.sum,
    "pmax": jnp.max,
    "pmin": jnp.min,
}
_ONE_DEVICE_MOVES = frozenset({"all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter"})
_KEY_MOVES = frozenset({
    "concatenate", "transpose", "rev", "pad", "gather", "scatter", "dynamic_slice", "dynamic_update_slice", "select_n",
})  # fmt: skip


def _split(x: Any, *, sizes: tuple[int, ...], axis: int, **_: Any) -> list[Any]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends)]


def _tile(x: Any, *, reps: tuple[int, ...], **_: Any) -> Any:
    spread = lax.broadcast_in_dim(x, [n for pair in zip(reps, x.shape) for n in pair], range(1, 2 * x.ndim, 2))
    return spread.reshape([count * size for count, size in zip(reps, x.shape)])


_PLAINER: dict[str, Callable[..., Any]] = {
    "add_any": lambda x, y: lax.bitwise_or(x, y) if x.dtype == np.bool_ else lax.add(x, y),
    "square": lambda x, **_: lax.mul(x, x),
    "split": _split,
    "stack": lambda *xs, axis, **_: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, *, axis, **_: [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])],
    "tile": _tile,
}


def on_stored_values(eqn: Any) -> Callable[..., Any] | None:
    """A function for the equation whose operands and results hold keys as their uint32 data."""
    name, params = eqn.primitive.name, eqn.params
    inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
    if name in ("empty", "empty2", "axis_index"):
        return lambda: jnp.zeros(*stored_type(outputs[0]))
    if name in _ONE_DEVICE_MOVES or (name == "ppermute" and params["perm"]):
        return lambda *xs: [x.reshape(stored_type(aval)[0]) for x, aval in zip(xs, outputs)]
    if name == "ppermute":
        return lambda *xs: [jnp.zeros_like(x) for x in xs]
    if name in _ONE_DEVICE_REDUCTIONS:
        axes = [axis for axis in params["axes"] if isinstance(axis, int)]
        return lambda *xs: [_ONE_DEVICE_REDUCTIONS[name](x, axes).astype(x.dtype) if axes else x for x in xs]
    keys = [aval for aval in inputs + outputs if is_key(aval.dtype)]
    if not keys:
        return None
    return key_operation(name, keys[0], params) or _on_key_data(eqn, keys[0].dtype)


def _on_key_data(eqn: Any, key_dtype: Any) -> Callable[..., Any] | None:
    name, params = eqn.primitive.name, eqn.params
    tail = key_impl(key_dtype).key_shape
    shape, rank = stored_type(eqn.outvars[0].aval)[0] if eqn.outvars else (), len(tail)
    if name in ("squeeze", "convert_element_type") or (name == "reshape" and params["dimensions"] is None):
        return lambda x: x.reshape(shape)
    if name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], *range(len(shape) - rank, len(shape)))
        return lambda x: lax.broadcast_in_dim(x, shape, axes)
    if name == "slice":
        strides = params["strides"] and (*params["strides"], *[1] * rank)
        return lambda x: lax.slice(
            x, (*params["start_indices"], *[0] * rank), (*params["limit_indices"], *tail), strides
        )
    if name in ("eq", "ne"):
        return lambda x, y: jnp.all(x == y, range(-rank, 0)) if name == "eq" else jnp.any(x != y, range(-rank, 0))
    if name not in _KEY_MOVES and name != "reshape":
        return None
    moved: Callable[..., Any] = functools.partial(eqn.primitive.bind, **params)
    for _ in tail:
        moved = jax.vmap(moved, tuple(-1 if is_key(var.aval.dtype) else None for var in eqn.invars), -1)
    return moved


def is_native(primitive: Any, platform: str) -> bool:
    """Whether a GPU's plugin lowers the primitive itself, as a fused kernel or a factorization of its own.

    The plainer operations would be slower there, or missing. The CPU runs it whole too, by its generic lowering.
    jax-metal has no lowerings, and is given only operations that the rules know.
    """
    if platform in ("cpu", JAX_METAL.platform) or not has_own_lowering(primitive, platform):
        return False
    fused.complete_for_cpu(primitive)
    return True


def on_jax_values(eqn: Any) -> Callable[..., Any] | None:
    """A function for the equation that takes and gives JAX's own types."""
    primitive = eqn.primitive
    function = _PLAINER.get(primitive.name) or _implementation(primitive)
    return function and functools.partial(function, **eqn.params)


@functools.lru_cache(maxsize=1024)
def _implementation(primitive: Any) -> Callable[..., Any] | None:
    own = has_own_lowering(primitive, "cpu") and primitive.name not in _SAME_EVERYWHERE
    return None if own or primitive.name in _KEPT else generic_lowering(primitive)


def stored_type(aval: Any) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype of the array that holds a value of this JAX type. A token is held as nothing."""
    if aval is abstract_token:
        return (0,), np.dtype(bool)
    if is_key(aval.dtype):
        return (*aval.shape, *key_impl(aval.dtype).key_shape), np.dtype(np.uint32)
    return aval.shape, np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype
