"""The conditions under which a maintained plugin fails on an operation. support.py says which plugin, and how."""

import math

from metalsafe.compat import jax_mps
from metalsafe.ir.nodes import Op, is_float
from metalsafe.system import installation


def is_complex(op: Op) -> bool:
    return any(value.dtype.kind == "c" for value in op.inputs)


def combines_wide_elements(op: Op) -> bool:
    combines = op.name != "scatter" or op.params["update_jaxpr"] is not None
    adds_complex = op.name == "scatter-add" and is_complex(op)
    return combines and op.output.dtype.itemsize == 8 and not (op.params["unique_indices"] or adds_complex)


def is_mixed_dot(op: Op) -> bool:
    """A float32 result of equal half-precision operands is not mixed."""
    left, right = (value.dtype for value in op.inputs)
    return op.name == "dot_general" and not (is_float(left) and left == right and op.output.dtype.name == "float32")


def has_options(op: Op) -> bool:
    return op.params.get("subset_by_index") is not None or op.params.get("algorithm") is not None


def is_complete_and_tall(op: Op) -> bool:
    rows, columns = op.inputs[0].shape[-2:]
    return op.params["full_matrices"] and rows > columns


def approximates(op: Op) -> bool:
    """Where jax-mps's `approx_top_k` leaves its exact path. The CPU's never does."""
    size = op.inputs[0].shape[op.params["reduction_dimension"]]
    return not op.params["aggregate_to_topk"] or (op.params["k"] > 1 and size >= 16384)


def has_inexact_quotient(op: Op) -> bool:
    """`a - trunc(a / b) * b` is exact if `b` is 1, 2, 4 and so on."""
    divisor = op.inputs[1].scalar
    exact = divisor is not None and float(divisor) >= 1 and math.frexp(divisor)[0] == 0.5
    return of_floats(op) and not exact


def rounds_to_tf32(op: Op) -> bool:
    """Only the matrix units of an M5 or later do."""
    wide = any(value.dtype.name in ("float32", "complex64") for value in op.inputs)
    return jax_mps.may_round_products() and wide and (installation.chip() or 5) >= 5


def may_hold_nan(op: Op) -> bool:
    return is_float(op.inputs[0].dtype) and not op.inputs[0].no_nan


def is_large_convolution(op: Op) -> bool:
    """The rules for these sizes count on jax-metal's layouts."""
    x, kernel = op.inputs
    lengths = [kernel.shape[axis] for axis in op.params["dimension_numbers"].rhs_spec[2:]]
    return max(lengths, default=0) >= 256 or max(*x.shape, *op.output.shape) >= 65_536


def of_floats(op: Op) -> bool:
    return is_float(op.output.dtype)


def compares_floats(op: Op) -> bool:
    return op.name not in ("cumsum", "cumprod") and of_floats(op)
