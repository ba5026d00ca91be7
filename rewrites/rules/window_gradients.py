"""The derivatives of max and min pooling, which follow the element that each window selects."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import may_fold_to
from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.algorithms import folds
from metalsafe.rewrites.algorithms.axes import grouped, is_half, other_axes, padded
from metalsafe.rewrites.algorithms.folds import Combine, identity
from metalsafe.rewrites.registry import Example, Match, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.rules.windows import IMAGE, IMAGE_WITH_NAN, Window, sample_pool, with_window
from metalsafe.rewrites.samples import floats, ints

rule = rules_of("Window gradients")


def _keeping(select: Callable[[Any, Any], Any]) -> Combine:
    """Keeps the earlier of two elements, with what it carries, if `select` holds for them."""

    def combine(xs: folds.Arrays, ys: folds.Arrays) -> folds.Arrays:
        kept = select(xs[0], ys[0])
        return [lax.select(kept, x, y) for x, y in zip(xs, ys)]

    return combine


def _loser(select_prim: Any, dtype: Any) -> Any:
    return identity("max" if select_prim.name == "ge" else "min", dtype)


def _positions(x: Any, start: int = 0) -> Any:
    return (lax.iota(np.int32, x.size) + start).reshape(x.shape)


def _add_at(positions: Any, source: Any, shape: tuple[int, ...]) -> Any:
    """The sums of `source` by flat position, counted from 1. Position 0 stands for padding."""
    terms = source.astype(np.float32 if is_half(source.dtype) else np.int32 if source.dtype == bool else source.dtype)
    totals = jnp.zeros(math.prod(shape) + 1, terms.dtype)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    totals = lax.scatter_add(totals, positions.reshape(-1, 1), terms.reshape(-1), numbers, mode="promise_in_bounds")
    return totals[1:].reshape(shape).astype(source.dtype)


def _gradient(pool: Any) -> Any:
    return lambda x: jax.vjp(pool, x)[1](jnp.ones_like(pool(x)))[0]


@plain_defect("select_and_gather_add", symptom="refuses the forward derivative of max pooling", source="jax#21387")
def pooling_tangent(op: Op) -> Match | None:
    return with_window(True, op)


@rule(
    pooling_tangent,
    evidence="compiler",
    example=Example(lambda x: jax.jvp(sample_pool("max"), (x,), (x * x,))[1], IMAGE),
    near_miss=Example(sample_pool("max"), IMAGE),
)
def select_from_slices(tangent: Any, x: Any, *, select_prim: Any, window: Window, out: Any) -> Any:
    """The tangent of max or min pooling is picked from shifted slices, by comparing those of the operand."""
    initial = [_loser(select_prim, x.dtype), np.zeros((), tangent.dtype)]
    return window.fold_present(_keeping(select_prim.bind), [x, tangent], initial, out.shape)[1]


@plain_defect(
    "select_and_scatter", symptom="drops the bodies and initial value of `select_and_scatter`", source="compiler"
)
def custom_selection(op: Op) -> Match | None:
    return with_window(True, op)


def _select_least_size(x: Any) -> Any:
    def body(function: Any) -> Any:
        return jax.make_jaxpr(function)(np.float32(0), np.float32(0)).jaxpr

    bodies = {"select_jaxpr": body(lambda a, b: abs(a) <= abs(b)), "scatter_jaxpr": body(lax.add)}
    window = {"window_dimensions": (2,), "window_strides": (1,), "padding": ((0, 1),)}
    return lax.select_and_scatter_p.bind(x, x, np.float32(1), **bodies, **window, select_consts=(), scatter_consts=())


@rule(
    custom_selection,
    evidence="compiler",
    example=Example(_select_least_size, floats(5)),
    near_miss=Example(_gradient(sample_pool("max")), IMAGE),
)
def scatter_to_selected(
    x: Any, source: Any, initial: Any, *, select_jaxpr: Any, select_consts: Any, scatter_jaxpr: Any, window: Window
) -> Any:
    """A `select_and_scatter` that adds finds each window's element from shifted slices, and scatters to it."""
    select = folds.elementwise(select_jaxpr, select_consts)
    if select is None or folds.monoid_of(scatter_jaxpr) != "add":
        return NotImplemented
    combine = _keeping(lambda a, b: select([a], [b])[0])
    return initial + _add_at(window.fold_present(combine, [x, _positions(x, 1)], (), source.shape)[1], source, x.shape)


def _scatter_by_position(source: Any, x: Any, select_prim: Any, window: Window) -> Any:
    candidates = [window.pad(x, _loser(select_prim, x.dtype)), window.pad(_positions(x, 1), 0)]
    return _add_at(window.fold(_keeping(select_prim.bind), candidates, (), source.shape)[1], source, x.shape)


@plain_defect(
    "select_and_scatter_add", symptom="has no pooling gradient for integers, or over five axes", source="jax#21387"
)
def pooling_gradient_unsupported(op: Op) -> Match | None:
    return with_window(not is_float(op.output.dtype) or (op.output.ndim > 4 and len(Window.of(op).active) > 3), op)


@rule(
    pooling_gradient_unsupported,
    evidence="compiler",
    example=Example(_gradient(sample_pool("max", (1, 2, 2, 2, 2))), floats(2, 2, 3, 2, 3)),
    near_miss=Example(_gradient(sample_pool("max")), IMAGE),
)
def scatter_to_winners(source: Any, x: Any, *, select_prim: Any, window: Window) -> Any:
    """The gradient of max or min pooling is added at the positions that a comparison of shifted slices finds."""
    return _scatter_by_position(source, x, select_prim, window)


@plain_defect("select_and_scatter_add", symptom="skips NaN in the gradient of max pooling", source="M3")
def pooling_gradient_skips_nan(op: Op) -> Match | None:
    return with_window(not op.inputs[1].no_nan, op)


@rule(
    pooling_gradient_skips_nan,
    group="nan",
    evidence="compiler",
    example=Example(_gradient(sample_pool("max")), IMAGE_WITH_NAN[:, ::-1]),
    near_miss=Example(lambda x: _gradient(sample_pool("max"))(x.astype(np.float32)), ints(1, 3, 3, 2)),
)
def branch_on_nan_in_pooling(source: Any, x: Any, *, select_prim: Any, window: Window, original: Any) -> Any:
    """The gradient of max pooling is found from shifted slices if the operand holds a NaN, and as before if not."""
    return lax.cond(
        jnp.any(x != x), lambda: _scatter_by_position(source, x, select_prim, window), lambda: original(source, x)
    )


@plain_defect(
    "select_and_scatter_add",
    symptom="takes a pooling's gradient only for a maximum over four axes, and pads it with 0",
    source="M3",
)
def pooling_gradient_form(op: Op) -> Match | None:
    window = Window.of(op)
    return with_window(op.params["select_prim"].name != "ge" or op.output.ndim != 4 or window != window.unpadded, op)


@rule(
    pooling_gradient_form,
    evidence="compiler",
    example=Example(_gradient(sample_pool("max", padding="SAME")), -abs(IMAGE)),
    near_miss=Example(_gradient(sample_pool("max")), IMAGE),
)
def pooling_gradient_on_four_axes(source: Any, x: Any, *, select_prim: Any, window: Window, original: Any) -> Any:
    """The operand of a pooling's gradient is negated for a minimum, padded with -inf, and reshaped to four axes."""
    x = window.pad(x if select_prim.name == "ge" else -x, -np.inf)
    axes = [*range(x.ndim)] if x.ndim <= 4 else window.active
    order = [*other_axes(x.ndim, axes), *axes]
    spare = 4 - len(axes)
    groups = [other_axes(x.ndim, axes), *[[]] * (spare - 1)][:spare] + [[axis] for axis in axes]
    plain = window.unpadded.on_axes([*[None] * spare, *axes])
    options = {"window_dimensions": plain.sizes, "window_strides": plain.strides, "padding": plain.padding}
    result = original(grouped(source, *groups), grouped(x, *groups), select_prim=lax.ge_p, **options)
    result = result.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    return padded(result, 0, [(-low, -high) for low, high in window.padding])


@plain_defect(
    "select_and_scatter_add",
    symptom="merges a pad before a pooling's gradient and any slice after it into padding with 0",
    source="compiler",
)
def pooling_gradient_of_pad(op: Op) -> bool:
    return may_fold_to("pad", op.inputs[1])


def _gradient_of_padded(x: Any) -> Any:
    return _gradient(sample_pool("max"))(padded(x, -np.inf, [(0, 0), (0, 1), (0, 1), (0, 0)]))[:, :-1, :-1]


@rule(
    pooling_gradient_of_pad,
    evidence="compiler",
    example=Example(_gradient_of_padded, -abs(IMAGE)),
    near_miss=Example(_gradient(sample_pool("max")), IMAGE),
)
def barrier_before_pooling_gradient(source: Any, x: Any, *, original: Any) -> Any:
    """A padded operand of a pooling's gradient goes through a barrier."""
    return original(source, lax.optimization_barrier(x))
