"""Keeps NaN through the elementwise operations that would lose it. `METALSAFE_DISABLE=nan` saves their cost."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.rules.elementwise import tanh_near_zero
from metalsafe.rewrites.samples import array, ints

rule = rules_of("NaNs")

_WITH_NAN = array([np.nan, -0.75, 2])


def _may_meet_nan(op: Op) -> bool:
    return is_float(op.output.dtype) and not all(x.no_nan for x in op.inputs)


@defect("max", "min", symptom="ignores NaN in `maximum` and `minimum`", source="M3")
def extremum_drops_nan(op: Op) -> Match | None:
    if not _may_meet_nan(op):
        return None
    x, y = sorted(op.inputs, key=lambda value: value.no_nan)
    return Match(x, y, y_is_number=y.no_nan, y_is_neutral=bool(y.scalar == (-np.inf if op.name == "max" else np.inf)))


@rule(
    extremum_drops_nan,
    group="nan",
    evidence="mac",
    example=Example(lambda x: jnp.maximum(x, 0), _WITH_NAN),
    near_miss=Example(lambda k: jnp.maximum(k.astype(np.float32), 3), ints(4)),
)
def extremum_by_select(x: Any, y: Any, *, y_is_number: bool, y_is_neutral: bool, operation: str, out: Any) -> Any:
    """`maximum(x, 0)` becomes `where(x <= 0, 0, x)`, with one more test if either operand can be NaN."""
    if y_is_neutral:  # as in softmax
        return jnp.broadcast_to(x, out.shape)
    takes_y = x <= y if operation == "max" else x >= y
    return jnp.where(takes_y if y_is_number else takes_y | (y != y), y, x)


@defect("clamp", symptom="ignores NaN in `clamp`", source="M3")
def clamp_drops_nan(op: Op) -> bool:
    return _may_meet_nan(op)


@rule(
    clamp_drops_nan,
    group="nan",
    evidence="mac",
    example=Example(lambda x: lax.clamp(np.float32(0), x, np.float32(1)), _WITH_NAN),
    near_miss=Example(lambda k: lax.clamp(np.int32(2), k, np.int32(5)), ints(4)),
)
def clamp_as_max_and_min(low: Any, x: Any, high: Any) -> Any:
    """`clamp(low, x, high)` becomes `minimum(maximum(x, low), high)`, each of which then keeps NaN."""
    return lax.min(lax.max(x, low), high)


@defect("sign", "tanh", symptom="gives a number for the `sign` or `tanh` of NaN", source="M3")
def number_from_nan(op: Op) -> bool:
    return _may_meet_nan(op) and tanh_near_zero.name not in op.cured  # that cure keeps NaN already


@rule(
    number_from_nan,
    group="nan",
    evidence="mac",
    example=Example(lax.sign, _WITH_NAN),
    near_miss=Example(lambda k: lax.sign(k.astype(np.float32)), ints(4)),
)
def pass_nan_through(x: Any, *, original: Any) -> Any:
    """`sign(x)` becomes `where(x != x, x, sign(x))`, and so does `tanh`."""
    return jnp.where(x != x, x, original(x))
