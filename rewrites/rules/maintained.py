"""Rules for the wrong values that only the maintained plugins give. rewrites/support.py says which has which."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, Value
from metalsafe.rewrites.algorithms.axes import is_half, padded_at_end
from metalsafe.rewrites.algorithms.folds import identity
from metalsafe.rewrites.algorithms.formulas import bits_of, width
from metalsafe.rewrites.algorithms.indices import (
    SCATTERS,
    at_targets,
    clamped,
    columns_in_range,
    last_starts,
    per_column,
    scatter_window,
)
from metalsafe.rewrites.registry import Example, Match, defect, rules_of
from metalsafe.rewrites.rules.conditions import exceeds_float32
from metalsafe.rewrites.rules.subnormals import BFLOAT16, may_be_subnormal, on_bits
from metalsafe.rewrites.samples import array, floats
from metalsafe.rewrites.support import NOT_JAX_METAL

rule = rules_of(NOT_JAX_METAL)

_Mode = lax.GatherScatterMode
_IN_RANGE = {"mode": _Mode.PROMISE_IN_BOUNDS, "indices_are_sorted": False, "unique_indices": False}
_MONOIDS = {
    "scatter-add": "add",
    "scatter-sub": "add",
    "scatter-mul": "mul",
    "scatter-min": "min",
    "scatter-max": "max",
}
_ONE_BEYOND = array([1, 3], np.int32)


@defect(
    *SCATTERS,
    symptom="writes an update whose index is out of range into the next row",
    source="https://github.com/tillahoffmann/jax-mps/issues/240",
    modelled=False,
)
def scatter_spills(op: Op) -> Match | None:
    (x, indices, updates), numbers = op.inputs, op.params["dimension_numbers"]
    window = scatter_window(numbers, x.ndim, updates.shape)
    lasts = last_starts(x.shape, window, numbers.scatter_dims_to_operand_dims)
    if op.params["mode"] == _Mode.CLIP or not updates.size or all(columns_in_range(indices, lasts)):
        return None
    return Match(lasts=lasts)


@rule(
    scatter_spills,
    evidence="compiler",
    example=Example(lambda x, i: x.at[:, i].add(1.0), floats(2, 3), _ONE_BEYOND),
    near_miss=Example(lambda x, i: x.at[:, i].add(1.0, mode="clip"), floats(2, 3), _ONE_BEYOND),
)
def neutralize_dropped_updates(
    x: Any, indices: Any, updates: Any, *, lasts: tuple[int, ...], operation: str, params: dict[str, Any], original: Any
) -> Any:
    """An update that is out of range gets a clamped index and a value that changes nothing, such as 0 for a sum."""
    numbers, inside = params["dimension_numbers"], clamped(indices, lasts)
    batches = math.prod(indices.shape[axis] for axis in getattr(numbers, "scatter_indices_batching_dims", ()))
    if (monoid := _MONOIDS.get(operation)) and (monoid == "add" or x.dtype.kind != "c"):
        neutral = jnp.full_like(updates, identity(monoid, x.dtype))
    elif params["update_jaxpr"] is None and math.prod(indices.shape[:-1]) == batches:
        neutral = at_targets(x, inside, updates.shape, numbers, _Mode.CLIP)  # no other update can have hit these
    else:
        return NotImplemented
    axes = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    fits = lax.broadcast_in_dim(lax.eq(inside, indices).all(-1), updates.shape, axes)
    return original(x, inside, lax.select(fits, updates, neutral), **_IN_RANGE)


@rule(
    scatter_spills,
    evidence="compiler",
    example=Example(lambda x, i: x.at[:, i].set(1.0), floats(2, 3), _ONE_BEYOND),
    near_miss=Example(lambda x, i: x.at[:, i % 3].set(1.0), floats(2, 3), _ONE_BEYOND),
)
def drop_into_spare_rows(
    x: Any, indices: Any, updates: Any, *, lasts: tuple[int, ...], dimension_numbers: Any, original: Any
) -> Any:
    """Updates that are out of range are written to rows that are added to the array, and cut off afterwards."""
    axis = dimension_numbers.scatter_dims_to_operand_dims[0]
    size, spare = x.shape[axis], scatter_window(dimension_numbers, x.ndim, updates.shape)[axis]
    inside = clamped(indices, lasts)
    fits, inside = lax.eq(inside, indices).all(-1, keepdims=True), inside.astype(np.int32)
    moved = jnp.where(fits, inside, per_column((size, *[0] * (len(lasts) - 1)), inside))
    result = original(padded_at_end(x, 0, axis, size + spare), moved, updates, **_IN_RANGE)
    return lax.slice_in_dim(result, 0, size, axis=axis)


def _taken(x: Any, positions: Any, axis: int) -> Any:
    """MLX gives a gather's result memory of its own, where a reversal is a view with a negative stride."""
    others = tuple(other for other in range(x.ndim) if other != axis)
    numbers, sizes = lax.GatherDimensionNumbers(others, (axis,), (axis,)), (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return lax.gather(x, positions[:, None], numbers, sizes, mode=_Mode.PROMISE_IN_BOUNDS)


def _may_be_reversed_view(value: Value) -> bool:
    """A view outlives its program, so an argument may be one."""
    while value.size > 1 and (maker := value.made_by(*MOVES - {"rev"}, "bitcast_convert_type")):
        value = maker.inputs[0]
    passed_on = value.maker is None or value.made_by("rev", "while", "scan", "cond", "optimization_barrier")
    return value.size > 1 and value.constant is None and bool(passed_on)


@defect(
    *SCATTERS,
    symptom="loses the first row of reversed updates, as in the gradient of a descending sort",
    source="https://github.com/Vedasheersh/macfoldkit/blob/71b4eed/experiments/mosaic_af2/SCATTER_BACKWARD_BUG.md",
    modelled=False,
)
def scatter_reads_reversed(op: Op) -> Match | None:
    views = tuple(map(_may_be_reversed_view, op.inputs[1:]))
    return Match(views=views) if any(views) else None


@rule(
    scatter_reads_reversed,
    evidence="compiler",
    example=Example(lambda x, u: x.at[np.array([2, 0])].add(u[:, ::-1]), floats(3, 4), floats(2, 4)),
    near_miss=Example(lambda x, u: x.at[np.array([2, 0])].add(2 * u[:, ::-1]), floats(3, 4), floats(2, 4)),
)
def copy_before_scatter(x: Any, *others: Any, views: tuple[bool, bool], original: Any) -> Any:
    """Indices or updates that may be a reversed view of another array are copied, by a gather."""

    def copied(y: Any) -> Any:
        axis = next(axis for axis, size in enumerate(y.shape) if size > 1)
        return _taken(y, lax.iota(np.int32, y.shape[axis]), axis)

    return original(x, *(copied(y) if view else y for y, view in zip(others, views)))


@defect(
    "rev",
    symptom="reads zeros from a reversed array that meets a scalar, as in `x[::-1] * 2`",
    source="https://github.com/tillahoffmann/jax-mps/issues/232",
    modelled=False,
)
def reversal_misread(op: Op) -> bool:
    return any(op.output.shape[axis] > 1 for axis in op.params["dimensions"])


@rule(
    reversal_misread,
    evidence="compiler",
    example=Example(lambda x: x[::-1] * 2, floats(8)),
    near_miss=Example(lambda x: x[::2] * 2, floats(8)),
)
def reverse_by_gather(x: Any, *, dimensions: tuple[int, ...]) -> Any:
    """`x[::-1]` becomes `x[size - 1 - arange(size)]`."""
    for axis in dimensions:
        x = _taken(x, np.int32(x.shape[axis] - 1) - lax.iota(np.int32, x.shape[axis]), axis)
    return x


@defect(
    "div",
    symptom="divides integers in float32",
    source="https://github.com/tillahoffmann/jax-mps/blob/7b2124a/src/pjrt_plugin/ops/arithmetic.cc",
    modelled=False,
)
def division_rounds_integers(op: Op) -> bool:
    return exceeds_float32(op.inputs[0])


@rule(
    division_rounds_integers,
    evidence="compiler",
    example=Example(lax.div, array([2**31 - 1, -(2**31), 50000003, 7], np.int32), array([6, -1, -3, 0], np.int32)),
    near_miss=Example(lambda x: (x & 0xFFFF) // 3, array([50000003], np.int32)),
)
def divide_by_modular_inverse(x: Any, y: Any) -> Any:
    """`x / y` of integers becomes a product of `x - x % y`, a multiple of `y`, with the inverse of `y`'s odd part."""
    divisor = jnp.where(y == 0, np.ones((), y.dtype), y)
    zeros = lax.population_count(~divisor & (divisor - 1))
    inverse = odd = divisor >> zeros
    for _ in range(width(x.dtype).bit_length() - 2):  # Newton's method, from 3 right bits, doubles them each time
        inverse = inverse * (2 - odd * inverse)
    return jnp.where(y == 0, ~np.zeros((), x.dtype), ((x - lax.rem(x, divisor)) >> zeros) * inverse)


@defect(
    "complex",
    "conj",
    symptom="makes a complex number as `x + y * 1j`, so that an infinite `y` spoils the real part",
    source="https://github.com/tillahoffmann/jax-mps/blob/4916337/src/pjrt_plugin/ops/sort_fft_complex.cc",
    modelled=False,
)
def complex_by_product(op: Op) -> bool:
    last = op.inputs[-1]
    finite = last.scalar is not None and np.isfinite(last.scalar)
    return not finite and (op.name == "complex" or last.dtype.kind == "c")


@rule(
    complex_by_product,
    evidence="compiler",
    example=Example(lax.complex, floats(4), array([np.inf, -np.inf, np.nan, 2])),
    near_miss=Example(lambda x: x.astype(np.complex64), floats(4)),
)
def add_infinite_parts(*operands: Any, operation: str, out: Any) -> Any:
    """A complex number is made with 0 for an imaginary part that is not finite, which a constant then adds."""
    x, y = operands if operation == "complex" else (lax.real(*operands), -lax.imag(*operands))
    up, down, nan, zero = (np.array(complex(0, part), out.dtype) for part in (np.inf, -np.inf, np.nan, 0))
    finite = lax.is_finite(y)
    rest = jnp.where(finite, zero, jnp.where(y > 0, up, jnp.where(y < 0, down, nan)))
    return lax.complex(x, lax.select(finite, y, jnp.zeros_like(y))) + rest


@defect(
    "convert_element_type",
    symptom="does not round a value that is cast to 16 bits and back",
    source="https://github.com/dfm/jax-graft/blob/5a5c7cd/docs/op-coverage.md",
    modelled=False,
)
def round_trip_removed(op: Op) -> bool:
    (x,) = op.inputs
    if not is_half(x.dtype) or op.output.dtype != np.float32:
        return False
    while maker := x.made_by(*MOVES):
        x = maker.inputs[0]
    return bool((cast := x.made_by("convert_element_type")) and cast.inputs[0].dtype == np.float32)


@rule(
    round_trip_removed,
    evidence="compiler",
    example=Example(lambda x: x - x.astype(np.float16).astype(np.float32), floats(5)),
    near_miss=Example(lambda x: (x.astype(np.float16) * 3).astype(np.float32), floats(5)),
)
def barrier_between_casts(x: Any, *, original: Any) -> Any:
    """A value that is cast from float32 to 16 bits goes through a barrier before it is cast back."""
    return original(lax.optimization_barrier(x))


@defect(
    "abs",
    "neg",
    "select_n",
    "convert_element_type",
    symptom="flushes to zero the subnormal numbers that the CPU keeps, as in `jnp.spacing`",
    source="https://github.com/eterevsky/metaljax#coverage-and-known-gaps",
    modelled=False,
)
def subnormals_flushed(op: Op) -> bool:
    # To work on the bits of every weight that is cast for a product would undo the plugins' fusions.
    given = op.shows_bits
    return op.output.dtype in (np.float32, BFLOAT16) and any(may_be_subnormal(x, given=given) for x in op.inputs)


@rule(
    subnormals_flushed,
    evidence="compiler",
    example=Example(lambda x: bits_of(-x), array([1e-40, -1e-44])),
    near_miss=Example(lambda x: -(x * 3), floats(2)),
)
def keep_subnormals_on_bits(*operands: Any, operation: str, out: Any) -> Any:
    """`abs`, `neg`, `select` and a cast between float32 and bfloat16 work on the bits of what may be subnormal."""
    return on_bits(operation, operands, out.dtype)
