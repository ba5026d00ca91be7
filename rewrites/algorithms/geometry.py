"""Which axes each kind of operation works along, and which it only passes through, and how large arrays may be."""

from typing import Any, NamedTuple

from metalsafe.ir.nodes import Op, Value
from metalsafe.rewrites.algorithms.axes import other_axes
from metalsafe.rewrites.algorithms.indices import batching_axes, scatter_window
from metalsafe.rewrites.algorithms.window import Window

# What MPSGraph can hold.
MOST_AXES = 16
MOST_BYTES = 2**32

# An operand is a scalar, or has the result's rank and along each axis its size or 1.
ELEMENTWISE = frozenset("""
    abs neg sign floor ceil round is_finite add sub mul div rem pow integer_pow max min clamp nextafter
    sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta bessel_i0e bessel_i1e fma fmuladd mulhi
    not and or xor shift_left shift_right_logical shift_right_arithmetic population_count clz
    eq ne lt le gt ge eq_to lt_to le_to select_n convert_element_type reduce_precision threefry2x32
""".split())  # fmt: skip  # noqa: SIM905
# What joins the results of a reduction's parts, if anything does.
REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul", "argmax": "", "argmin": "", "reduce": ""}
_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


def is_huge(value: Value) -> bool:
    return value.nbytes > MOST_BYTES or max(value.shape, default=0) >= MOST_BYTES // 2


def is_unfit(value: Value) -> bool:
    return value.ndim > MOST_AXES or is_huge(value)


def is_elementwise(op: Op) -> bool:
    if op.name == "bitcast_convert_type":
        return op.inputs[0].ndim == op.output.ndim
    return op.name in ELEMENTWISE or (op.name == "optimization_barrier" and len(op.inputs) == 1)


def active_axes(op: Op) -> list[int] | None:
    """For an operation whose arrays all have one rank, the axes that it does something along. Otherwise None."""
    name, params = op.name, op.params
    if is_elementwise(op):
        return []
    if name in ("sort", "concatenate"):
        return [params["dimension"]]
    if name in _RUNNING or name == "top_k":
        return [params.get("axis", -1) % op.output.ndim]
    if name == "rev":
        return sorted(params["dimensions"])
    if name == "pad":
        return [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    if name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        window = op.inputs[1] if name == "dynamic_update_slice" else op.output
        return [axis for axis, size in enumerate(window.shape) if size != op.inputs[0].shape[axis]]
    return Window.of(op).active if "window_dimensions" in params else None


class Indexing(NamedTuple):
    """A gather or a scatter. The "data" is the result of the one, and the updates of the other."""

    window: tuple[int, ...]  # the size along each axis of the operand
    indexed: tuple[int, ...]  # the operand's axis for each column of the indices
    batched: tuple[tuple[int, int], ...]  # an axis of the operand, and the axis of the indices that runs along it
    window_axes: tuple[tuple[int, int], ...]  # an axis of the operand, and the data's axis for the window along it
    position_axes: tuple[int, ...]  # the data's axis for each axis of the indices but the last

    @staticmethod
    def of(op: Op) -> "Indexing":
        numbers: Any = op.params["dimension_numbers"]
        rank, data = op.inputs[0].ndim, op.output if op.name == "gather" else op.inputs[2]
        window = op.params["slice_sizes"] if op.name == "gather" else scatter_window(numbers, rank, data.shape)
        # The fields of the two kinds of dimension numbers correspond, in order.
        offsets, collapsed, indexed, *batching = numbers
        kept = other_axes(rank, (*collapsed, *batching_axes(numbers)))
        positions = tuple(other_axes(data.ndim, offsets))
        return Indexing(tuple(window), tuple(indexed), tuple(zip(*batching)), tuple(zip(kept, offsets)), positions)
