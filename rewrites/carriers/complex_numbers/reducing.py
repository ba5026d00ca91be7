"""Reductions, cumulative operations and windows that mix the two parts, as elementwise operations on complex arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.rewrites.algorithms import folds
from metalsafe.rewrites.algorithms.axes import grouped, other_axes
from metalsafe.rewrites.algorithms.folds import Arrays, Combine
from metalsafe.rewrites.algorithms.window import Window


def _fold(combine: Combine, xs: Arrays, axes: Sequence[int]) -> Arrays:
    kept = [[axis] for axis in other_axes(xs[0].ndim, axes)]
    return folds.fold_pairs(combine, [grouped(x, *kept, sorted(axes)) for x in xs])


def product(z: Any, *, axes: Sequence[int], **_: Any) -> Any:
    return _fold(folds.combine_by("mul"), [z], axes) if z.size else jnp.ones_like(z.sum(axes))


def reduce(*operands: Any, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> Any:
    xs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if (combine := folds.elementwise(jaxpr)) is None:
        return NotImplemented
    starts = [lax.broadcast(x, [xs[0].shape[axis] for axis in other_axes(xs[0].ndim, dimensions)]) for x in initial]
    if not xs[0].size:
        return starts
    totals = _fold(combine, xs, dimensions)
    return totals if totals[0].size == xs[0].size else combine(starts, totals)  # the CPU leaves one element as it is


def cumulate(function: Callable[..., Any], z: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
    return lax.associative_scan(function, z, reverse, axis)


def pool(monoid: str, initial: float, z: Any, **params: Any) -> Arrays:
    return _over_windows(folds.combine_by(monoid), [z], [np.complex64(initial)], params)


def window(*operands: Any, jaxpr: Any, consts: Arrays, **params: Any) -> Any:
    combine, count = folds.elementwise(jaxpr, consts), len(operands) // 2
    return _over_windows(combine, operands[:count], operands[count:], params) if combine else NotImplemented


def _over_windows(combine: Combine, xs: Arrays, initial: Arrays, params: dict[str, Any]) -> Arrays:
    geometry = [
        params[name] for name in ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    ]
    shape = lax.reduce_window_shape_tuple(xs[0].shape, *geometry)
    return Window(*map(tuple, geometry)).fold_present(combine, xs, initial, shape)
