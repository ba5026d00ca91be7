"""Gathers, scatters and sorts on pairs."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms.indices import at_targets
from metalsafe.rewrites.carriers.complex_numbers.arithmetic import INF, ONE, ZERO, Pair, choose, multiply


def gather(z: Pair, indices: Any, *, bind: Callable[..., Any], fill_value: Any, **params: Any) -> Pair:
    fills = (None, None) if fill_value is None else (complex(fill_value).real, complex(fill_value).imag)
    real, imag = (bind(part, indices, fill_value=fill, **params) for part, fill in zip(z, fills))
    return real, imag


def sort(*operands: Any, dimension: int, is_stable: bool, num_keys: int, **_: Any) -> list[Any]:
    """A complex key is two keys, the real part first."""
    groups = [x if isinstance(x, tuple) else (x,) for x in operands]
    keys = sum(map(len, groups[:num_keys]))
    parts = iter(lax.sort([part for group in groups for part in group], dimension, is_stable, keys))
    return [(next(parts), next(parts)) if isinstance(x, tuple) else next(parts) for x in operands]


def scatter_set(z: Pair, indices: Any, updates: Pair, *, update_jaxpr: Any, **params: Any) -> Any:
    if update_jaxpr is not None:
        return NotImplemented
    return tuple(_scatter(lax.scatter, part, indices, new, params) for part, new in zip(z, updates))


def scatter_add(z: Pair, indices: Any, updates: Pair, **params: Any) -> Any:
    return tuple(_scatter(lax.scatter_add, part, indices, new, params) for part, new in zip(z, updates))


def scatter_sub(z: Pair, indices: Any, updates: Pair, **params: Any) -> Any:
    return scatter_add(z, indices, (-updates[0], -updates[1]), **params)


def scatter_extreme(z: Pair, indices: Any, updates: Pair, *, largest: bool, **params: Any) -> Pair:
    """The real parts compete first, and then the imaginary parts of the winners."""
    combine, loser = (lax.scatter_max, -INF) if largest else (lax.scatter_min, INF)
    real = _scatter(combine, z[0], indices, updates[0], params)
    winners = jnp.where(
        updates[0] == at_targets(real, indices, updates[0].shape, *_geometry(params), 0), updates[1], loser
    )
    return real, _scatter(combine, jnp.where(z[0] == real, z[1], loser), indices, winners, params)


def scatter_mul(z: Pair, indices: Any, updates: Pair, **params: Any) -> Pair:
    """Sorts the updates by the element that they hit, and multiplies each run of them together."""
    shape, size = z[0].shape, z[0].size
    positions = jnp.arange(size, dtype=np.int32).reshape(shape)
    positions = at_targets(positions, indices, updates[0].shape, *_geometry(params), size)
    positions, real, imag = positions.ravel(), updates[0].ravel(), updates[1].ravel()
    if not params["unique_indices"] and positions.size > 1:
        positions, real, imag = lax.sort((positions, real, imag), num_keys=1)
        _, (real, imag) = lax.associative_scan(_multiply_in_run, (positions, (real, imag)))
        ends = jnp.append(positions[:-1] != positions[1:], True)
        positions = jnp.where(ends, positions, size)
    hit, real, imag = (
        jnp.zeros(size, np.float32).at[positions].set(x, mode="drop").reshape(shape) for x in (ONE, real, imag)
    )
    return choose(hit != ZERO, multiply(z, (real, imag)), z)


def _multiply_in_run(earlier: tuple[Any, Pair], later: tuple[Any, Pair]) -> tuple[Any, Pair]:
    return later[0], choose(earlier[0] == later[0], multiply(earlier[1], later[1]), later[1])


def _scatter(combine: Callable[..., Any], x: Any, indices: Any, updates: Any, params: dict[str, Any]) -> Any:
    options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
    return combine(x, indices, updates, params["dimension_numbers"], **options)


def _geometry(params: dict[str, Any]) -> tuple[Any, Any]:
    return params["dimension_numbers"], params["mode"]
