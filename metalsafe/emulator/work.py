"""Counts the floating-point operations of matrix products and of LAPACK's routines in a StableHLO module."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo

from . import stablehlo

# The usual leading terms, for a matrix whose longer side is m and whose shorter is n. The iterative ones are typical.
_ROUTINES: dict[str, Callable[[int, int], float]] = {
    "potrf": lambda m, n: n**3 / 3,
    "getrf": lambda m, n: m * n**2 - n**3 / 3,
    "geqrf|geqp3|orgqr|ungqr|ormqr|unmqr": lambda m, n: 2 * m * n**2 - 2 * n**3 / 3,
    "sytrd|hetrd": lambda m, n: 4 * n**3 / 3,
    "gehrd": lambda m, n: 10 * n**3 / 3,
    "syevd|heevd": lambda m, n: 9 * n**3,
    "gesdd|gesvd": lambda m, n: 6 * m * n**2 + 20 * n**3,
    "geev|gees": lambda m, n: 25 * n**3,
    "gtsv": lambda m, n: 8 * m * n,
}
# What JAX writes in their place for a platform without LAPACK.
_SAME_AS = {
    "stablehlo.cholesky": "potrf",
    "stablehlo.triangular_solve": "trsm",
    "Qr": "geqrf",
    "ProductOfElementaryHouseholderReflectors": "orgqr",
}


def of_product(op: Any) -> float:
    """The flops of a matrix product or a convolution; 0 for any other operation."""
    if op.name == "stablehlo.dot_general":
        axes = hlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
        terms = math.prod(shape(op.operands[0])[axis] for axis in axes)
    elif op.name == "stablehlo.convolution":
        outputs = hlo.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_output_feature_dimension
        terms = math.prod(size for axis, size in enumerate(shape(op.operands[1])) if axis != outputs)
    else:
        return 0.0
    return 2.0 * terms * math.prod(shape(op.results[0]))


def of_factorization(op: Any) -> float:
    """The flops of a factorization or a triangular solve; 0 for any other operation."""
    name = stablehlo.target(op) or op.name
    routine = re.fullmatch(r"(?:lapack|blas)_[sdcz]([a-z0-9]+)(?:_ffi)?", name)
    name = routine[1] if routine else _SAME_AS.get(name, "")
    matrices = [value for value in op.operands if len(shape(value)) >= 2] if name else []
    if not matrices:
        return 0.0
    *batch, rows, columns = shape(matrices[0])
    scale = 4 if "complex" in str(matrices[0].type) else 1
    if name == "trsm":
        return scale * rows * math.prod(shape(matrices[1]))
    count = next((count for names, count in _ROUTINES.items() if name in names.split("|")), None)
    return scale * math.prod(batch) * count(max(rows, columns), min(rows, columns)) if count else 0.0


def in_lapack(module: Any) -> float:
    """The flops of one run that XLA's own estimate leaves out. As there, a loop's body counts once."""
    functions = stablehlo.functions(module)

    @functools.cache
    def of_function(name: str) -> float:
        ops = list(stablehlo.nested(functions[name]))
        own = sum(of_factorization(op) for op in ops if op.name == "stablehlo.custom_call")
        return own + sum(of_function(op.attributes["callee"].value) for op in ops if op.name == "func.call")

    return of_function("main")


def shape(value: Any) -> list[int]:
    """A token counts as a scalar."""
    return value.type.shape if isinstance(value.type, mlir.ir.RankedTensorType) else []
