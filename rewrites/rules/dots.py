"""Matrix products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, is_float, limits
from metalsafe.rewrites.algorithms.axes import (
    EXACT_IN_FLOAT32,
    grouped,
    is_half,
    other_axes,
    padded_at_end,
    split_axis,
)
from metalsafe.rewrites.registry import Example, Match, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import array, floats, ints

rule = rules_of("Dots")

_STACKED = (((2,), (1,)), ((0,), (0,)))
# The type to which an algorithm rounds its operands, and that of its sums. XLA may keep more bits than it names.
_ALGORITHMS = {"F16_F16_F16": ("float16", "float16"), "F16_F16_F32": ("float16", "float32")}
_ALGORITHMS["BF16_BF16_BF16"] = ("bfloat16", "bfloat16")
_AT_MOST_FLOAT32 = ("DEFAULT", "F32_F32_F32", "TF32_TF32_F32", "BF16_BF16_F32")


def _algorithm(op: Op) -> Any:
    """JAX 0.4.34 has a parameter for it, and later versions put it in the place of the precision."""
    precision = op.params["precision"]
    return op.params.get("algorithm") or (precision if hasattr(precision, "accumulation_type") else None)


@plain_defect("dot_general", symptom="cannot be given a dot algorithm", source="compiler")
def dot_algorithm(op: Op) -> Match | None:
    algorithm = _algorithm(op)
    return None if algorithm is None else Match(preset=getattr(algorithm, "name", ""))


def _with_algorithm(x: Any, y: Any) -> Any:
    if hasattr(lax, "DotAlgorithmPreset"):
        return lax.dot(x, y, precision="F32_F32_F32")
    return lax.dot(x, y, algorithm="F32_F32_F32")


@rule(
    dot_algorithm,
    evidence="compiler",
    example=Example(_with_algorithm, floats(2, 3), floats(3, 4)),
    near_miss=Example(functools.partial(lax.dot, precision="highest"), floats(2, 3), floats(3, 4)),
)
def dot_in_float32(x: Any, y: Any, *, dimension_numbers: Any, preset: str, out: Any) -> Any:
    """A dot with an algorithm of at most float32's accuracy becomes a plain float32 one."""
    if preset not in _ALGORITHMS and not preset.startswith(_AT_MOST_FLOAT32):
        return NotImplemented
    if not is_float(out.dtype):
        return lax.dot_general(x, y, dimension_numbers, preferred_element_type=out.dtype)
    operands, sums = map(jnp.dtype, _ALGORITHMS.get(preset, ("float32", "float32")))
    x, y = (z.astype(operands).astype(np.float32) for z in (x, y))
    return lax.dot_general(x, y, dimension_numbers, "highest").astype(sums).astype(out.dtype)


@plain_defect(
    "dot_general",
    "conv_general_dilated",
    symptom="refuses a product whose operands and result differ in type",
    source="https://github.com/elixir-nx/nx/pull/1504",
)
def product_of_mixed_types(op: Op) -> bool:
    return any(x.dtype != op.output.dtype for x in op.inputs)


@rule(
    product_of_mixed_types,
    evidence="mac",
    example=Example(functools.partial(lax.dot, preferred_element_type=np.float32), *[floats(3, 3, dtype="f2")] * 2),
    near_miss=Example(lax.dot, *[floats(3, 3, dtype="f2")] * 2),
)
def product_in_one_type(x: Any, y: Any, *, original: Any, out: Any) -> Any:
    """The operands of a dot or convolution are converted to the type of its result, or to float32 if that is wider."""
    if x.dtype != y.dtype:
        x, y = x.astype(out.dtype), y.astype(out.dtype)
    dtype = np.dtype(np.float32) if is_float(x.dtype) and x.dtype != out.dtype else out.dtype
    return original(x.astype(dtype), y.astype(dtype), preferred_element_type=dtype).astype(out.dtype)


def _on_stacks(product: Callable[[Any, Any], Any], x: Any, y: Any, dimension_numbers: Any, out: Any) -> Any:
    """A dot, by a function from `[batch, m, k]` and `[batch, k, n]` to `[batch, m, n]`."""
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x = grouped(x, x_batch, other_axes(x.ndim, (*x_batch, *x_summed)), x_summed)
    y = grouped(y, y_batch, y_summed, other_axes(y.ndim, (*y_batch, *y_summed)))
    return product(x, y).reshape(out.shape)


@plain_defect("dot_general", symptom="aborts on an einsum that sums nothing", source="jax#20115", modelled=False)
def dot_without_contraction(op: Op) -> bool:
    return not op.params["dimension_numbers"][0][0]


@rule(
    dot_without_contraction,
    evidence="compiler",
    example=Example(lambda x, y: lax.dot_general(x, y, (((), ()), ((0, 1), (1, 0)))), floats(2, 3), floats(3, 2)),
    near_miss=Example(jnp.matmul, floats(2, 3), floats(3, 2)),
)
def dot_as_multiply(x: Any, y: Any, *, dimension_numbers: Any, out: Any) -> Any:
    """A dot that contracts no axis becomes a broadcast multiplication."""
    return _on_stacks(jnp.multiply, x, y, dimension_numbers, out)


@plain_defect("dot_general", symptom="refuses an integer or bool dot, or computes it in float32", source="M3")
def integer_dot(op: Op) -> Match | None:
    if is_float(op.output.dtype):
        return None
    return Match(magnitudes=tuple(max(map(abs, x.bounds or limits(x.dtype))) for x in op.inputs))


@rule(
    integer_dot,
    evidence="compiler",
    example=Example(jnp.matmul, ints(3, 5, below=2**15), ints(5, 2, below=2**15)),
    near_miss=Example(jnp.matmul, floats(3, 5), floats(5, 2)),
)
def dot_of_bytes(x: Any, y: Any, *, dimension_numbers: Any, magnitudes: tuple[int, int], out: Any) -> Any:
    """An integer or bool dot becomes float32 products of its operands' bytes, over runs short enough to be exact.

    A small or thin one becomes a multiplication and a sum.
    """
    return _on_stacks(functools.partial(_exact_product, magnitudes=magnitudes), x, y, dimension_numbers, out)


def _exact_product(x: Any, y: Any, magnitudes: tuple[int, int]) -> Any:
    (batch, m, k), n, dtype = x.shape, y.shape[2], x.dtype
    if dtype == np.bool_:  # a sum of zeros and ones may be rounded, but never to zero
        return _float_product(x, y) > 0
    if k * math.prod(magnitudes) <= EXACT_IN_FLOAT32:
        return _float_product(x, y).astype(np.int32).astype(dtype)
    if min(m, k, n) <= 4 or batch * m * k * n <= 2**14:
        return lax.reduce(x[..., None] * y[:, None], dtype.type(0), lax.add, [2])
    run = EXACT_IN_FLOAT32 // math.prod(min(magnitude, 255) for magnitude in magnitudes)
    if k <= run:
        return _product_of_bytes(x, y, magnitudes)
    count = -(-k // run)
    size = -(-k // count) * count
    xs = split_axis(padded_at_end(x, 0, 2, size), 2, count).transpose(2, 0, 1, 3)
    ys = split_axis(padded_at_end(y, 0, 1, size), 1, count).transpose(1, 0, 2, 3)
    if min(m, n) <= run:  # the products of all runs together are no larger than an operand
        products = _product_of_bytes(grouped(xs, (0, 1), [2], [3]), grouped(ys, (0, 1), [2], [3]), magnitudes)
        return lax.reduce(split_axis(products, 0, count), dtype.type(0), lax.add, [0])

    def add_run(total: Any, pair: tuple[Any, Any]) -> tuple[Any, None]:
        return total + _product_of_bytes(*pair, magnitudes), None

    return lax.scan(add_run, jnp.zeros((batch, m, n), dtype), (xs, ys))[0]


def _float_product(x: Any, y: Any) -> Any:
    return lax.dot_general(x.astype(np.float32), y.astype(np.float32), _STACKED, "highest")


def _product_of_bytes(x: Any, y: Any, magnitudes: tuple[int, int]) -> Any:
    width = x.dtype.itemsize
    wide = np.dtype(np.int64 if width == 8 else np.int32)
    x_bytes, y_bytes = _bytes(x, magnitudes[0]), _bytes(y, magnitudes[1])
    total = None
    for place in reversed(range(min(width, len(x_bytes) + len(y_bytes) - 1))):  # higher places wrap away
        terms = [] if total is None else [total * wide.type(256)]
        for i, x_byte in enumerate(x_bytes):
            if 0 <= place - i < len(y_bytes):
                terms.append(_float_product(x_byte, y_bytes[place - i]).astype(np.int32).astype(wide))
        total = functools.reduce(lax.add, terms)
    return lax.convert_element_type(total, x.dtype)


def _bytes(x: Any, magnitude: int) -> list[Any]:
    """Digits in base 256, lowest first. The last has the sign, and none is beyond ±255."""
    digits: list[Any] = []
    while magnitude > 255 and len(digits) + 1 < x.dtype.itemsize:
        digits.append(x & x.dtype.type(255))
        x, magnitude = x >> x.dtype.type(8), -(-magnitude // 256)
    return [digit.astype(np.float32) for digit in (*digits, x)]


@plain_defect("dot_general", symptom="refuses a batched dot that contracts several axes", source="jax#20114")
def batched_contractions(op: Op) -> bool:
    (summed, _), (batch, _) = op.params["dimension_numbers"]
    return len(summed) > 1 and bool(batch)


@rule(
    batched_contractions,
    evidence="compiler",
    example=Example(lambda x, y: jnp.einsum("bij,bjik->bk", x, y), floats(2, 3, 4), floats(2, 4, 3, 5)),
    near_miss=Example(lambda x, y: jnp.einsum("ij,jik->k", x, y), floats(3, 4), floats(4, 3, 5)),
)
def merge_contractions(x: Any, y: Any, *, dimension_numbers: Any, precision: Any, out: Any) -> Any:
    """The contracted axes of a batched dot are reshaped into one."""
    return _on_stacks(lambda x, y: lax.dot_general(x, y, _STACKED, precision), x, y, dimension_numbers, out)


@plain_defect("dot_general", symptom="rounds each term of a half-precision vector product", source="compiler")
def half_vector_product(op: Op) -> bool:
    return is_half(op.output.dtype) and not op.output.ndim


@rule(
    half_vector_product,
    evidence="compiler",
    example=Example(jnp.dot, array([300, 300, 1], np.float16), array([300, -300, 1], np.float16)),
    near_miss=Example(jnp.dot, floats(3), floats(3)),
)
def vector_product_in_float32(x: Any, y: Any, *, dimension_numbers: Any) -> Any:
    """A float16 or bfloat16 dot of two vectors is computed in float32, as on the CPU."""
    return lax.dot_general(x.astype(np.float32), y.astype(np.float32), dimension_numbers).astype(x.dtype)


@plain_defect(
    "dot_general", symptom="loses the transpose that a dot needs of a broadcast, or crashes on it", source="compiler"
)
def dot_of_broadcast(op: Op) -> Match | None:
    (x_summed, y_summed), (batch, _) = op.params["dimension_numbers"]
    x, y = op.inputs
    hidden = (
        not batch and x.broadcast and tuple(x_summed) != tuple(range(x.ndim - len(x_summed), x.ndim)),
        not batch and y.broadcast and tuple(y_summed) != tuple(range(len(y_summed))),
    )
    return Match(hidden=hidden) if any(hidden) else None


@rule(
    dot_of_broadcast,
    evidence="compiler",
    example=Example(jax.grad(lambda w, x: jnp.tanh((x @ w).mean(1)).sum()), floats(5, 6), floats(2, 4, 5)),
    near_miss=Example(lambda x, w: jnp.broadcast_to(x, (4, 3)) @ w, floats(1, 3), floats(3, 2)),
)
def barrier_before_dot(*operands: Any, hidden: tuple[bool, bool], original: Any) -> Any:
    """A broadcast that a dot must transpose goes through a barrier first."""
    return original(*(lax.optimization_barrier(x) if hide else x for x, hide in zip(operands, hidden)))


@plain_defect("ragged_dot_general", symptom="refuses the windowed sum inside a ragged dot", source="compiler")
def ragged_dot_lowering(op: Op) -> bool:
    return True


@rule(
    ragged_dot_lowering,
    evidence="compiler",
    example=Example(lax.ragged_dot, floats(5, 3), floats(2, 3, 4), array([2, 3], np.int32)),
    near_miss=Example(jnp.matmul, floats(5, 3), floats(3, 4)),
)
def dot_per_group(
    x: Any, y: Any, sizes: Any, *, ragged_dot_dimension_numbers: Any, group_offset: Any, precision: Any, out: Any
) -> Any:
    """A ragged dot becomes a loop of plain ones, each with the other groups' rows set to zero."""
    numbers = ragged_dot_dimension_numbers
    (summed, y_summed), (batch, y_batch) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if group_offset is not None or sizes.ndim > 1 or ragged in batch:
        return NotImplemented
    sizes = sizes.astype(np.int32)
    ends, rows = lax.cumsum(sizes), lax.broadcasted_iota(np.int32, x.shape, ragged)

    def product(span: Any, right: Any, axes: Any) -> Any:
        left = lax.select((span[0] <= rows) & (rows < span[1]), x, jnp.zeros_like(x))
        return lax.dot_general(left, right, axes, precision, preferred_element_type=out.dtype)

    if ragged in summed:
        return lax.map(lambda span: product(span, y, numbers.dot_dimension_numbers), (ends - sizes, ends))
    (group,) = numbers.rhs_group_dimensions
    y_summed, y_batch = ([axis - (axis > group) for axis in axes] for axes in (y_summed, y_batch))

    def add_group(total: Any, part: Any) -> tuple[Any, None]:
        return total + product(part[:2], part[2], ((summed, y_summed), (batch, y_batch))), None

    return lax.scan(add_group, jnp.zeros(out.shape, out.dtype), (ends - sizes, ends, jnp.moveaxis(y, group, 0)))[0]
