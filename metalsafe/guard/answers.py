"""Gives an operation's results a form that is the same for all right answers, where JAX allows several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.ir.nodes import Op
from metalsafe.ir.rounding import is_inexact


def has_several_answers(op: Op) -> bool:
    """Eigenvectors and singular vectors have a free sign, and some orders leave ties open."""
    is_unstable_sort = op.name == "sort" and not op.params["is_stable"] and len(op.outputs) > op.params["num_keys"]
    return is_unstable_sort or (op.name in ("eigh", "svd", "approx_top_k") and len(op.outputs) > 1)


def comparable(op: Op, results: Sequence[Any]) -> list[Any]:
    arrays = list(map(_in_32_bits, results))
    if not has_several_answers(op):
        return arrays
    if op.name == "sort":
        keys = op.params["num_keys"]
        return [*arrays[:keys], *(np.sort(x, op.params["dimension"]) for x in arrays[keys:])]
    return arrays[:1] if op.name == "approx_top_k" else _products(op, arrays)


@np.errstate(all="ignore")
def _in_32_bits(array: Any) -> Any:
    """The GPU holds wider numbers only where the user has asked for them to be narrowed."""
    narrow = np.dtype(np.complex64 if array.dtype.kind == "c" else np.float32)
    return array.astype(narrow) if is_inexact(array.dtype) and array.dtype.itemsize > narrow.itemsize else array


@np.errstate(all="ignore")
def _products(op: Op, results: list[Any]) -> list[Any]:
    """The values, the matrix that the vectors rebuild, and their products with each other."""

    def adjoint(matrix: Any) -> Any:
        return matrix.swapaxes(-1, -2).conj()

    values, left, right = (results[1], results[0], adjoint(results[0])) if op.name == "eigh" else results
    rank = values.shape[-1]
    rebuilt = left[..., :rank] * values[..., None, :] @ right[..., :rank, :]
    return [values, rebuilt, adjoint(left) @ left, right @ adjoint(right)]
