"""Pooling, other reductions over windows, and their derivatives."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value, is_float
from metalsafe.rewrites.algorithms import folds
from metalsafe.rewrites.algorithms.axes import grouped
from metalsafe.rewrites.algorithms.folds import MONOIDS, identity
from metalsafe.rewrites.algorithms.window import Window
from metalsafe.rewrites.registry import Example, Match, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Windows")

_LONG_WINDOW = 32  # a guess: the one report is of 600, and a network's poolings are shorter
_POOLS = {"reduce_window_sum": "add", "reduce_window_max": "max", "reduce_window_min": "min"}


def with_window(condition: Any, op: Op, **facts: Any) -> Match | None:
    return Match(window=Window.of(op), **facts) if condition else None


def sample_pool(monoid: str, sizes: tuple[int, ...] = (1, 2, 2, 1), padding: str = "VALID") -> Any:
    return lambda x: lax.reduce_window(x, identity(monoid, x.dtype), MONOIDS[monoid], sizes, [1] * x.ndim, padding)


IMAGE = floats(1, 3, 3, 2)
IMAGE_WITH_NAN = array([[1, np.nan, 2], [3, 5, 4]]).reshape(1, 2, 3, 1)


@plain_defect(
    "reduce_window",
    symptom="drops the initial value of a windowed reduction, and all of its body but the first operation",
    source="jax#21387",
)
def custom_window(op: Op) -> Match | None:
    return with_window(True, op)


@rule(
    custom_window,
    evidence="mac",
    example=Example(lambda x: lax.reduce_window(x, -np.inf, jnp.logaddexp, (1, 2, 2, 1), (1,) * 4, "VALID"), IMAGE),
    near_miss=Example(sample_pool("add"), IMAGE),
)
def fold_shifted_slices(*operands: Any, jaxpr: Any, consts: Any, window: Window, out: Any) -> Any:
    """`lax.reduce_window` applies its body to the initial value and to shifted slices of the array.

    A body that is one addition, maximum or minimum stays a pooling.
    """
    xs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if monoid := folds.monoid_of(jaxpr):
        if monoid in _POOLS.values():
            total = window.pool(xs[0], monoid)
        else:
            (total,) = window.slide(folds.combine_by(monoid), [window.pad(xs[0], identity(monoid, out.dtype))])
        return MONOIDS[monoid](lax.broadcast(initial[0], out.shape), total)
    combine = folds.elementwise(jaxpr, consts)
    return window.fold_present(combine, xs, initial, out.shape) if combine else NotImplemented


@plain_defect(*_POOLS, symptom="pools integers as if they were floats", source="M3")
def integer_pooling(op: Op) -> Match | None:
    return with_window(not is_float(op.output.dtype), op)


@rule(
    integer_pooling,
    evidence="mac",
    example=Example(sample_pool("add"), ints(1, 3, 4, 1, below=7)),
    near_miss=Example(sample_pool("add"), IMAGE),
)
def pool_by_slices(x: Any, *, window: Window, operation: str) -> Any:
    """Pooling of integers or bools combines shifted slices, one axis at a time."""
    monoid = _POOLS[operation]
    if x.dtype == np.bool_:
        monoid = "and" if monoid == "min" else "or"
    return window.slide(folds.combine_by(monoid), [window.pad(x, identity(monoid, x.dtype))])[0]


@plain_defect(
    "reduce_window_sum",
    symptom="seems to sum long windows by a running sum, so that large values spoil the windows after them",
    source="pytorch#179608",
)
def pooling_by_running_sum(op: Op) -> Match | None:
    windows = zip(op.params["window_dimensions"], op.output.shape)
    return with_window(any(size >= _LONG_WINDOW and count > 1 for size, count in windows), op)


def _burst() -> Any:
    return np.concatenate([3.4e6 + 1e5 * floats(1800), 1e-3 * abs(floats(4000))]).reshape(1, 1, 1, -1)


@rule(
    pooling_by_running_sum,
    evidence="mac",
    example=Example(sample_pool("add", (1, 1, 1, 600)), _burst),
    near_miss=Example(sample_pool("add", (1, 1, 1, 31)), _burst),
)
def sum_each_window(x: Any, *, window: Window) -> Any:
    """Sums over windows of 32 or more along an axis become float32 sums of shifted slices, whose lengths double."""
    return window.slide(folds.combine_by("add"), [window.pad(x.astype(np.float32), 0)])[0].astype(x.dtype)


@plain_defect(
    *_POOLS,
    symptom="pools only four axes, by sum or maximum, without dilating or cropping them",
    source="jax#21387",
)
def pooling_form(op: Op) -> Match | None:
    return with_window(op.name == "reduce_window_min" or op.output.ndim != 4 or _resizes(Window.of(op)), op)


def _resizes(window: Window) -> bool:
    return any(step > 1 for step in window.base_dilation) or any(min(pair) < 0 for pair in window.padding)


@rule(
    pooling_form,
    evidence="mac",
    again=True,
    example=Example(sample_pool("min", (1, 2, 1)), floats(2, 6, 3)),
    near_miss=Example(sample_pool("add"), IMAGE),
)
def pool_four_axes(x: Any, *, window: Window, operation: str, out: Any) -> Any:
    """The operand of a pooling is dilated and cropped first, negated for a minimum, and reshaped to four axes.

    With more axes than that, it is pooled two axes at a time.
    """
    monoid = _POOLS[operation]
    if monoid == "min":
        return -window.pool(-x, "max")
    if _resizes(window):
        return window.unpadded.pool(window.pad(x, identity(monoid, x.dtype)), monoid)
    active = window.active
    while active:
        axes = active[:2] if active[0] + 1 in active else active[:1]
        first, end, shape = axes[0], axes[-1] + 1, x.shape
        x = grouped(x, range(first), [first], axes[1:], range(end, x.ndim))
        x = window.on_axes([None, *axes, None, None][:4]).pool(x, monoid)
        x, active = x.reshape(*shape[:first], *out.shape[first:end], *shape[end:]), active[len(axes) :]
    return x


@plain_defect("reduce_window_max", symptom="skips NaN in max pooling", source="M3")
def pooling_drops_nan(op: Op) -> Match | None:
    return with_window(not op.inputs[0].no_nan, op)


@rule(
    pooling_drops_nan,
    group="nan",
    evidence="mac",
    example=Example(sample_pool("max"), IMAGE_WITH_NAN),
    near_miss=Example(sample_pool("add"), IMAGE),
)
def keep_nan_in_pooling(x: Any, *, window: Window) -> Any:
    """Max pooling gives NaN where a second pooling, of `x != x`, finds one."""
    return jnp.where(window.pool((x != x).astype(x.dtype), "max") > 0, np.nan, window.pool(x, "max"))


def _never_negative(value: Value, depth: int = 4) -> bool:
    """Whether no element is below zero. It may be NaN."""
    op = value.maker
    if value.scalar is not None:
        return not value.scalar < 0
    if not is_float(value.dtype):
        return value.within(0, 2**64)
    if op is None or not depth:
        return False
    if op.name == "select_n" and len(op.inputs) == 3:
        # `maximum(x, 0)` is `where(x <= 0, 0, x)` once it keeps NaN.
        test, (kept, floor) = op.inputs[0].made_by("le"), op.inputs[1:]
        bound = test.inputs[1] if test and test.inputs[0] is kept else kept
        return _never_negative(floor, depth - 1) and _never_negative(bound, depth - 1) and bound.no_nan
    if op.name in ("max", "reshape", "transpose", "convert_element_type", "optimization_barrier"):
        return any(_never_negative(x, depth - 1) for x in op.inputs)
    return op.name in ("abs", "exp")


@plain_defect("reduce_window_max", symptom="pads max pooling with 0, and gives 0 for a window of -inf", source="M3")
def pooling_floor_of_zero(op: Op) -> Match | None:
    window = Window.of(op)
    # Only then is each window sure to hold an element of the operand.
    overlaps = all(max(pair) < size and (step == 1 or not any(pair)) for size, _, pair, _, step in window.by_axis)
    return with_window(not (overlaps and _never_negative(op.inputs[0])), op)


@rule(
    pooling_floor_of_zero,
    evidence="mac",
    example=Example(sample_pool("max", padding="SAME"), -abs(IMAGE)),
    near_miss=Example(lambda x: sample_pool("max", padding="SAME")(abs(x)), IMAGE),
)
def pool_above_minus_infinity(x: Any, *, window: Window) -> Any:
    """Max pooling is padded with -inf beforehand, and gives -inf where a second pooling finds nothing else."""
    x, window = window.pad(x, -np.inf), window.unpadded
    return jnp.where(window.pool((x != -np.inf).astype(x.dtype), "max") > 0, window.pool(x, "max"), -np.inf)
