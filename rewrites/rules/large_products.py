"""Matrix products that some chips get wrong."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.algorithms import low_rank
from metalsafe.rewrites.algorithms.axes import is_half, other_axes, split_axis
from metalsafe.rewrites.registry import Example, Macs, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import floats

rule = rules_of("Dots")

_TOO_MANY_TERMS = 32_767
_LEAST_SIDE = 16  # a thinner product is computed in another way, and right
_RUN = 16_384  # well below the limit, which was found by trial
_UNROLLED = 4


@plain_defect(
    "dot_general",
    symptom="adds stray memory into a matrix product that sums 32,767 terms or more",
    source="pytorch#195163",
    macs=Macs(until_chip=3),
)
def long_sum(op: Op) -> bool:
    (summed, batch), x = op.params["dimension_numbers"], op.inputs[0]
    if math.prod(x.shape[axis] for axis in summed[0]) < _TOO_MANY_TERMS or not is_float(op.output.dtype):
        return False
    sides = [math.prod(y.shape[i] for i in other_axes(y.ndim, (*s, *b))) for y, s, b in zip(op.inputs, summed, batch)]
    return min(sides) >= _LEAST_SIDE


def _gram(x: Any) -> Any:
    # The fault adds what lies behind the operands, which in fresh memory is zero. So other rows lie there.
    rows = x[: len(x) * 2 // 3]
    return rows.T @ rows


@rule(
    long_sum,
    evidence="compiler",
    example=Example(_gram, lambda: abs(floats(75_000, 25))),
    near_miss=Example(_gram, lambda: floats(49_149, 25)),
)
def sum_in_runs(x: Any, y: Any, *, dimension_numbers: Any, precision: Any, out: Any) -> Any:
    """A product that sums 32,767 terms or more becomes the float32 sum of products of at most 16,384 terms each."""
    product = functools.partial(_in_runs, precision=precision)
    x, y = x.astype(np.float32), y.astype(np.float32)
    if len(dimension_numbers[0][0]) > 1:
        return low_rank.dot(product, x, y, dimension_numbers).reshape(out.shape).astype(out.dtype)
    return product(x, y, dimension_numbers).astype(out.dtype)


def _in_runs(x: Any, y: Any, dimension_numbers: Any, precision: Any) -> Any:
    ((i,), (j,)), (x_batch, y_batch) = dimension_numbers
    size = x.shape[i]
    count = -(-size // _RUN)

    def product(start: int, stop: int) -> Any:
        parts = lax.slice_in_dim(x, start, stop, axis=i), lax.slice_in_dim(y, start, stop, axis=j)
        return lax.dot_general(*parts, dimension_numbers, precision)

    if count <= _UNROLLED:
        return functools.reduce(lax.add, (product(size * k // count, size * (k + 1) // count) for k in range(count)))
    # Many runs are one batched product, so that the program does not grow with the sum.
    count = size // _RUN
    xs, ys = (split_axis(lax.slice_in_dim(z, 0, count * _RUN, axis=k), k, count) for z, k in ((x, i), (y, j)))
    batch = [i, *(axis + (axis > i) for axis in x_batch)], [j, *(axis + (axis > j) for axis in y_batch)]
    total = lax.dot_general(xs, ys, (([i + 1], [j + 1]), batch), precision).sum(0)
    return total + product(count * _RUN, size) if size % _RUN else total


@plain_defect(
    "dot_general",
    symptom="gives a batched half-precision product that differs from run to run",
    source="pytorch#180776",
    macs=Macs(since_chip=5),
)
def batched_half_product(op: Op) -> bool:
    return is_half(op.output.dtype) and bool(op.params["dimension_numbers"][1][0])


def _in_bfloat16(x: Any, y: Any) -> Any:
    return x.astype(jnp.bfloat16) @ y.astype(jnp.bfloat16)


@rule(
    batched_half_product,
    evidence="mac",
    example=Example(_in_bfloat16, lambda: floats(2, 13, 1024), lambda: floats(2, 1024, 64)),
    near_miss=Example(_in_bfloat16, floats(2, 13, 8), floats(8, 4)),
)
def batched_product_in_float32(x: Any, y: Any, *, dimension_numbers: Any, precision: Any) -> Any:
    """A float16 or bfloat16 product with batch axes is computed in float32, and rounded once."""
    return lax.dot_general(x.astype(np.float32), y.astype(np.float32), dimension_numbers, precision).astype(x.dtype)
