"""Logarithms, roots and hyperbolic functions.

The plugin takes `log1p(x)` for `log(1 + x)` and `expm1(x)` for `exp(x) - 1`, also inside the functions that it
builds from them, and so loses every digit of a small argument.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import MOVES, survivors
from metalsafe.ir.nodes import Op, Value, is_float
from metalsafe.rewrites.algorithms.formulas import in_float32, polynomial
from metalsafe.rewrites.registry import Defect, Example, Match, defect, rules_of
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Elementwise")

LOG_2 = math.log(2)
_HUGE = 2.0**30  # beyond it 1 is lost beside x, and well beyond it x * x overflows
_TINY = array([3e-9, -2e-8, 5e-6])

# Their result holds only values of their operand.
_KEEP_VALUES = MOVES | {"convert_element_type", "optimization_barrier"}


def _all_that_is_left(op: Op) -> Value | None:
    """The one operand that varies, if the rest of the operation may be folded away."""
    left = survivors(op, suspected=True, barriers=True)
    if op.name in _KEEP_VALUES:
        return left[0]
    varying = {x for x in op.inputs if not x.foldable}
    return next((x for x in left if varying == {x} and x.size <= op.output.size), None)


@defect("log", symptom="aborts on the logarithm of a comparison", source="jax#25935")
def log_of_comparison(op: Op) -> Match | None:
    value, is_mask = op.inputs[0], True
    while (maker := value.maker) and value.dtype != np.bool_:
        if not (left := _all_that_is_left(maker)):
            return None
        value, is_mask = left, is_mask and maker.name in _KEEP_VALUES
    computed = value.maker is not None or (op.in_loop and value.constant is None)
    return Match(is_mask=is_mask) if value.dtype == np.bool_ and computed and is_float(op.output.dtype) else None


@rule(
    log_of_comparison,
    evidence="compiler",
    example=Example(lambda k: jnp.log(k == 1), ints(6, below=3)),
    near_miss=Example(lambda k: jnp.log((k == 1) + 0.5), ints(6, below=3)),
)
def log_of_mask_as_where(x: Any, *, is_mask: bool) -> Any:
    """`log(mask)` becomes `where(mask, 0, -inf)`.

    If the operand only may be the mask, as in `log(mask * constants)`, a select comes before the logarithm too.
    """
    number, is_set = x.dtype.type, x != 0
    return jnp.where(is_set, number(0) if is_mask else lax.log(jnp.where(is_set, x, number(1))), number(-np.inf))


def _on_floats(name: str, operation: str, symptom: str, source: str, *, modelled: bool = True) -> Defect:
    """A defect of every use of this operation on floats."""

    def condition(op: Op) -> bool:
        return is_float(op.output.dtype)

    condition.__name__ = name
    return defect(operation, symptom=symptom, source=source, modelled=modelled)(condition)


@rule(
    _on_floats("no_cbrt", "cbrt", "has no cube root", "jax#21389"),
    evidence="compiler",
    example=Example(lax.cbrt, array([-27, 0, 1e-20, 5, np.inf])),
    near_miss=Example(lax.sqrt, array([4, 5])),
)
@in_float32
def cbrt_by_newton(x: Any) -> Any:
    """`cbrt(x)` becomes `abs(x) ** (1 / 3)` with the sign of `x`, and one Newton step."""
    root = lax.pow(abs(x), np.float32(1 / 3))
    root = jnp.where(x < 0, -root, root)
    return jnp.where((x != 0) & lax.is_finite(x), root - (root - x / (root * root)) * (1 / 3), x)


@rule(
    _on_floats("log1p_near_zero", "log1p", "loses a small argument of `log1p`", "M3"),
    evidence="mac",
    example=Example(lax.log1p, _TINY),
    near_miss=Example(lambda x: lax.log(x + 3), floats(3)),
)
@in_float32
def compensate_log1p(x: Any) -> Any:
    """`log1p(x)` becomes `log(u) * x / (u - 1)` with `u = 1 + x`, which undoes the rounding of `u`."""
    rounded = 1 + x
    kept = rounded - 1
    return jnp.where(kept == 0, x, lax.log(rounded) * jnp.where(kept == x, 1, x / kept))


@rule(
    _on_floats("expm1_near_zero", "expm1", "loses a small argument of `expm1`", "M3"),
    evidence="compiler",
    example=Example(lax.expm1, _TINY),
    near_miss=Example(lax.exp, _TINY),
)
@in_float32
def expm1_by_series(x: Any) -> Any:
    """`expm1(x)` becomes `x` divided by the Bernoulli series near zero, and `exp(x) - 1` elsewhere."""
    square = x * x
    series = 1 + x * (x * (1 / 12 - square * (1 / 720)) - 0.5)
    return jnp.where(square < 0.35**2, x / series, lax.exp(x) - 1)


tanh_near_zero = _on_floats("tanh_near_zero", "tanh", "loses a small argument of `tanh`", "M3", modelled=False)


@rule(tanh_near_zero, evidence="compiler", example=Example(lax.tanh, _TINY), near_miss=Example(lax.sin, _TINY))
def tanh_by_fraction(x: Any) -> Any:
    """`tanh(x)` becomes a continued fraction near zero. NaN takes that side too, and so is kept."""
    square = x * x
    # The fraction is only a small correction to x, so it is accurate enough in 16 bits.
    return jnp.where(square >= 0.2**2, lax.tanh(x), x / (1 + square / (3 + square * 0.2)))


@rule(
    _on_floats("sinh_near_zero", "sinh", "loses a small argument of `sinh`", "compiler"),
    evidence="compiler",
    example=Example(lax.sinh, _TINY),
    near_miss=Example(lax.sin, _TINY),
)
@in_float32
def sinh_by_series(x: Any) -> Any:
    """`sinh(x)` becomes its Taylor series near zero, and a difference of exponentials elsewhere."""
    square = x * x
    series = x * polynomial(square, [1 / math.factorial(n) for n in (1, 3, 5, 7)])
    return jnp.where(square < 0.5**2, series, lax.exp(x - LOG_2) - lax.exp(-LOG_2 - x))


@rule(
    _on_floats("asinh_near_zero", "asinh", "loses a small argument of `asinh`", "compiler"),
    evidence="compiler",
    example=Example(lax.asinh, _TINY),
    near_miss=Example(lax.atan, _TINY),
)
@in_float32
def asinh_by_log1p(x: Any) -> Any:
    """`asinh(x)` becomes `log1p(x + x * x / (1 + sqrt(1 + x * x)))` for positive `x`, and is odd."""
    size = abs(x)
    huge = size > _HUGE
    result = lax.log1p(jnp.where(huge, size, size + x * x / (1 + lax.sqrt(1 + x * x))))
    result = jnp.where(huge, result + LOG_2, result)
    return jnp.where(x > 0, result, jnp.where(x < 0, -result, x))


@rule(
    _on_floats("acosh_near_one", "acosh", "loses digits of `acosh` near 1", "compiler", modelled=False),
    evidence="compiler",
    example=Example(lax.acosh, array([1.0000001, 1.001, 3e38])),
    near_miss=Example(lax.cos, _TINY),
)
@in_float32
def acosh_by_log1p(x: Any) -> Any:
    """`acosh(x)` becomes `log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))`."""
    huge = x > _HUGE
    result = lax.log1p(jnp.where(huge, x, (x - 1) + lax.sqrt(x - 1) * lax.sqrt(x + 1)))
    return jnp.where(huge, result + LOG_2, result)


@rule(
    _on_floats("atanh_near_zero", "atanh", "loses a small argument of `atanh`", "compiler"),
    evidence="compiler",
    example=Example(lax.atanh, _TINY),
    near_miss=Example(lax.atan, _TINY),
)
@in_float32
def atanh_by_log1p(x: Any) -> Any:
    """`atanh(x)` becomes `(log1p(x) - log1p(-x)) / 2`."""
    return (lax.log1p(x) - lax.log1p(-x)) * 0.5
