"""Holds complex64 as two float32 arrays. This file says which function stands for each primitive."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, Value
from metalsafe.rewrites.algorithms import fft
from metalsafe.rewrites.algorithms.linalg import batched
from metalsafe.rewrites.carriers.carry import Carrier, Parts
from metalsafe.rewrites.carriers.complex_numbers import arithmetic, functions, indexing, products, reducing
from metalsafe.rewrites.carriers.complex_numbers.arithmetic import INF, ZERO, Pair
from metalsafe.rewrites.registry import ANY, Example, defect, rules_of
from metalsafe.rewrites.samples import floats

rule = rules_of("Complex numbers")

Function = Callable[..., Any]


def _pair(x: Any) -> Pair:
    return x if isinstance(x, tuple) else (x.astype(np.float32), ZERO)


def _cast(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    return _pair(x) if new_dtype == np.complex64 else lax.convert_element_type(x[0], new_dtype)


def _bitcast(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    return x if isinstance(x, tuple) and new_dtype == np.complex64 else NotImplemented


def _each_part(*operands: Any, bind: Function, **params: Any) -> Any:
    return tuple(bind(*(x[i] if isinstance(x, tuple) else x for x in operands), **params) for i in range(2))


def _reduce_extreme(z: Pair, *, largest: bool, axes: tuple[int, ...], **_: Any) -> Pair:
    reduce, loser = (jnp.max, -INF) if largest else (jnp.min, INF)
    real = reduce(z[0], axes)
    return real, reduce(jnp.where(z[0] == lax.expand_dims(real, axes), z[1], loser), axes)


def _iota(*, shape: tuple[int, ...], dimension: int, **_: Any) -> Pair:
    return lax.broadcasted_iota(np.float32, shape, dimension), ZERO


# Functions of the operands alone. No parameter of these primitives changes the result by more than rounding.
_ELEMENTWISE: dict[str, Function] = {
    "complex": lambda x, y: (x, y),
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "conj": lambda z: (z[0], -z[1]) if isinstance(z, tuple) else (z, np.float32(-0.0)),
    "eq": lambda z, w: (z[0] == w[0]) & (z[1] == w[1]),
    "ne": lambda z, w: (z[0] != w[0]) | (z[1] != w[1]),
    "abs": functions.absolute_as_on_cpu,
    "sign": arithmetic.sign,
    "mul": lambda z, w: arithmetic.multiply(_pair(z), _pair(w)),
    "div": arithmetic.divide,
    "sqrt": functions.sqrt_as_on_cpu,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "pow": lambda z, w: functions.power(z, _pair(w)),
    "optimization_barrier": lambda *operands: lax.optimization_barrier(operands),
}
_ELEMENTWISE |= {
    name: getattr(functions, name)
    for name in (
        "exp", "exp2", "expm1", "log", "log2", "log1p", "rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh",
        "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh",
    )
}  # fmt: skip

# Functions of pairs, which get the parameters and the primitive's `bind` by keyword.
_ON_PAIRS: dict[str, Function] = {
    "convert_element_type": _cast,
    "bitcast_convert_type": _bitcast,
    "integer_pow": lambda z, *, y, **_: arithmetic.integer_power(z, y),
    "iota": _iota,
    "reduce_max": partial(_reduce_extreme, largest=True),
    "reduce_min": partial(_reduce_extreme, largest=False),
    "dot_general": products.dot,
    "conv_general_dilated": products.bilinear,
    "fft": fft.transform,
    "sort": indexing.sort,
    "gather": indexing.gather,
    "scatter": indexing.scatter_set,
    "scatter-add": indexing.scatter_add,
    "scatter-sub": indexing.scatter_sub,
    "scatter-mul": indexing.scatter_mul,
    "scatter-max": partial(indexing.scatter_extreme, largest=True),
    "scatter-min": partial(indexing.scatter_extreme, largest=False),
}
_ON_PAIRS |= dict.fromkeys(
    (
        "neg", "add", "sub", "select_n", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "pad",
        "concatenate", "dynamic_slice", "dynamic_update_slice", "reduce_sum", "cumsum", "reduce_window_sum",
    ),
    _each_part,
)  # fmt: skip

# Functions of complex arrays and the parameters. The operations in them are carried in turn.
_ON_WHOLES: dict[str, Function] = {
    "reduce": reducing.reduce,
    "reduce_prod": reducing.product,
    "cumprod": partial(reducing.cumulate, lax.mul),
    "cummax": partial(reducing.cumulate, lax.max),
    "cummin": partial(reducing.cumulate, lax.min),
    "cumlogsumexp": partial(reducing.cumulate, jnp.logaddexp),
    "reduce_window": reducing.window,
    "reduce_window_max": partial(reducing.pool, "max", -np.inf),
    "reduce_window_min": partial(reducing.pool, "min", np.inf),
    **batched.ALGORITHMS,
}


@defect(ANY, symptom="has no complex numbers, and no FFT", source="jax#16416, jax#33883")
def complex_elements(op: Op) -> bool:
    return any(value.dtype == np.complex64 for value in (*op.inputs, *op.outputs))


@rule(
    complex_elements,
    name="complex_as_pairs",
    kind="carrier",
    evidence="mac",
    optional=True,
    example=Example(lambda z: jnp.fft.fft(z * z), floats(12).view(np.complex64)),
    near_miss=Example(lambda x: x * x, floats(6)),
)
class ComplexAsPairs(Carrier):
    """A complex64 array becomes its real and imaginary parts, so `z * w` becomes `(ac - bd, ad + bc)`, and an FFT
    becomes one to three products with small matrices, and elementwise operations.
    """

    def parts(self, dtype: Any) -> tuple[Any, ...]:
        return (np.dtype(np.float32),) * 2 if dtype == np.complex64 else ()

    def split(self, whole: Any) -> Parts:
        parts = [whole.real, whole.imag]
        return [np.array(part) for part in parts] if isinstance(whole, np.ndarray | np.generic) else parts

    def join(self, parts: Parts, dtype: Any) -> Any:
        if not all(isinstance(part, np.ndarray | np.generic) for part in parts):
            return lax.complex(*parts)
        whole = np.empty(parts[0].shape, dtype)
        whole.real, whole.imag = parts  # real + 1j * imag would turn an infinity into NaN
        return whole

    def translate(self, op: Op) -> Function | None:
        if any(value.dtype == np.complex128 for value in (*op.inputs, *op.outputs)):
            return None
        function: Function
        if division := self.variant(op):
            function = division
        elif op.name in _ELEMENTWISE:
            function = _ELEMENTWISE[op.name]
        elif op.name in _ON_PAIRS:
            function = partial(_ON_PAIRS[op.name], bind=op.primitive.bind, **op.params)
        else:
            return None
        return function if op.primitive.multiple_results else partial(_in_full, function, op.output.shape)

    def variant(self, op: Op) -> Function | None:
        return _shorter_division(op.inputs[1]) if op.name == "div" else None

    def decompose(self, op: Op) -> Function | None:
        return partial(_ON_WHOLES[op.name], **op.params) if op.name in _ON_WHOLES else None


def _shorter_division(divisor: Value) -> Function | None:
    """JAX converts a real divisor to complex before it divides."""
    while maker := divisor.made_by(*MOVES, "convert_element_type"):
        divisor = maker.inputs[0]
    if divisor.constant is not None:
        return (
            arithmetic.divide_by_constant if np.any(np.imag(divisor.constant)) else arithmetic.divide_by_real_constant
        )
    return None if divisor.dtype.kind == "c" else arithmetic.divide_by_real


def _in_full(function: Function, shape: tuple[int, ...], *operands: Any) -> Any:
    """Lets a function give a scalar for a part."""
    result = function(*operands)
    return tuple(jnp.broadcast_to(part, shape) for part in result) if isinstance(result, tuple) else result
