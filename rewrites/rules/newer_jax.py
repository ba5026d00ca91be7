"""Elementwise operations that later releases of JAX have added, or write in a form that the plugin cannot read.

Each condition asks the installed JAX what it does, so none of these rules fires on the releases that jax-metal runs.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.jaxprs import array_type
from metalsafe.compat.lowering import fits_stablehlo
from metalsafe.compat.primitives import math_implementation
from metalsafe.ir.nodes import Op
from metalsafe.ir.tracing import trace
from metalsafe.rewrites.algorithms.exact import halves, two_sum
from metalsafe.rewrites.algorithms.formulas import bits_of, high_product, in_float32, polynomial, unsigned
from metalsafe.rewrites.registry import Example, defect, rules_of
from metalsafe.rewrites.samples import array, floats
from metalsafe.system.plugins import JAX_METAL

rule = rules_of("Newer JAX")

STABLEHLO_VERSION = str(JAX_METAL.stablehlo)
_NEAR_MISS = Example(lambda x: lax.exp(x) * x, floats(3))
_UNREADABLE = "cannot read the form in which this JAX writes it"


@functools.cache
def _is_unreadable(name: str) -> bool:
    jaxpr = trace(getattr(lax, name), [array_type((2,), np.dtype(np.float32))], x64=False)
    return not fits_stablehlo(jaxpr, STABLEHLO_VERSION)


@defect(
    *"exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt sin cos tan tanh erfc".split(),  # noqa: SIM905
    symptom="cannot be asked for an accuracy",
    source="compiler",
)
def accuracy_requested(op: Op) -> bool:
    accuracy = op.params.get("accuracy")
    return accuracy is not None and getattr(accuracy, "name", "") != "DEFAULT"


@rule(
    accuracy_requested,
    evidence="compiler",
    example=Example(lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), floats(3)),
    near_miss=_NEAR_MISS,
)
def use_the_only_accuracy(x: Any, *, accuracy: Any, original: Any) -> Any:
    """`exp(x, accuracy=HIGHEST)` becomes `exp(x)`, the best that there is. A stated tolerance goes to the CPU."""
    return original(x, accuracy=None) if isinstance(accuracy, lax.AccuracyMode) else NotImplemented


@defect("asin", "acos", "cosh", "erf", symptom=_UNREADABLE, source="compiler")
def written_as_composite(op: Op) -> bool:
    return _is_unreadable(op.name)


@rule(written_as_composite, evidence="compiler", example=Example(lax.erf, floats(5)), near_miss=_NEAR_MISS)
@in_float32
def composite_as_formula(x: Any, *, operation: str) -> Any:
    """`asin` and `acos` become an `atan2`, `cosh` two exponentials, and `erf` a series or `1 - erfc`."""
    if operation == "cosh":
        return lax.exp(x - math.log(2)) + lax.exp(-math.log(2) - x)
    if operation == "erf":
        terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
        far = 1 - lax.erfc(abs(x))
        return jnp.where(x * x < 0.5**2, x * polynomial(x * x, terms), jnp.where(x < 0, -far, far))
    other_side = lax.sqrt((1 - x) * (1 + x))
    return lax.atan2(x, other_side) if operation == "asin" else lax.atan2(other_side, x)


_SPECIAL = ("erfc", "erf_inv", "lgamma", "digamma")
_ADDED = ("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi", "exp2m1", "log2p1")


@defect(*_SPECIAL, *_ADDED, symptom=_UNREADABLE, source="compiler")
def written_with_fma(op: Op) -> bool:
    return op.name in _ADDED or _is_unreadable(op.name)


@rule(written_with_fma, evidence="compiler", example=Example(lax.lgamma, floats(5)), near_miss=_NEAR_MISS)
@in_float32
def special_function_in_the_open(*operands: Any, operation: str) -> Any:
    """`lgamma`, `erf_inv`, `sinpi` and their kin become JAX's own formulas for them, which the other rules then see."""
    function = math_implementation(operation)
    return function(*jnp.broadcast_arrays(*operands)) if function else NotImplemented


@defect("fma", "fmuladd", symptom="has no fused multiply-add", source="compiler")
def no_fma(op: Op) -> bool:
    return True


@rule(no_fma, evidence="compiler", example=Example(lambda x: lax.fma(x, x, -x * x), floats(5)), near_miss=_NEAR_MISS)
@in_float32
def fma_by_exact_product(x: Any, y: Any, z: Any, *, operation: str) -> Any:
    """`fma(x, y, z)` becomes `x * y + z` plus the rounding errors of both steps. `fmuladd` does not need them."""
    if operation == "fmuladd":
        return x * y + z
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    # Products of halves are exact, so it does not matter which of these steps a compiler fuses.
    total, error = z, 0
    for term in (x_high * y_high, x_high * y_low, x_low * y_high, x_low * y_low):
        total, lost = two_sum(total, term)
        error += lost
    return jnp.where(lax.is_finite(error) & (x * y != 0), total + error, x * y + z)


@defect("log2", symptom="has no `log2`", source="compiler", modelled=False)
def no_log2(op: Op) -> bool:
    return True


@rule(no_log2, evidence="compiler", example=Example(lambda x: lax.log2(x), array([8192, 0.3])), near_miss=_NEAR_MISS)
@in_float32
def log2_by_log(x: Any) -> Any:
    """`log2(x)` becomes `log(x) / log(2)`, rounded to a whole number for a power of two."""
    result = lax.log(x) * (1 / math.log(2))
    return jnp.where(bits_of(x) & 0x7FFFFF == 0, lax.round(result), result)


@defect("mulhi", symptom="has no `mulhi`", source="compiler")
def no_mulhi(op: Op) -> bool:
    return True


@rule(
    no_mulhi,
    evidence="compiler",
    example=Example(lambda x: lax.mulhi(x, x[::-1]), array([-(2**31), 70001, 123456789], np.int32)),
    near_miss=_NEAR_MISS,
)
def mulhi_by_half_words(x: Any, y: Any) -> Any:
    """`mulhi(x, y)` becomes a long multiplication of half words."""
    if x.dtype.kind not in "iu":
        return NotImplemented
    result = high_product(x.astype(unsigned(x.dtype)), y.astype(unsigned(x.dtype))).astype(x.dtype)
    # Read as unsigned, a negative factor is too great by the base, which adds the other factor once.
    return result if x.dtype.kind == "u" else result - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0)


@defect("mul", symptom="gets the casts inside `mul(out_dtype=...)` unrepaired", source="compiler", modelled=False)
def product_with_casts(op: Op) -> bool:
    return any(x.dtype != op.output.dtype for x in op.inputs)


@rule(
    product_with_casts,
    evidence="compiler",
    example=Example(lambda x: lax.mul(x, x, out_dtype=np.float32), floats(3, dtype=np.float16)),
    near_miss=_NEAR_MISS,
)
def cast_before_product(x: Any, y: Any, *, out: Any) -> Any:
    """`mul(x, y, out_dtype=t)` becomes `x.astype(t) * y.astype(t)`."""
    return lax.mul(x.astype(out.dtype), y.astype(out.dtype))
