"""Tests for the kinds of StableHLO operation that some plugin lacks. plugins.py says which plugin lacks which."""

import dataclasses
import re
from collections.abc import Callable, Mapping

DOUBLE = r"float64|complex128"
SUB_BYTE = r"u?int[24]"
TINY_FLOAT = r"float[468]([_E].*)?"  # as NumPy and as MLIR spell them

_ARITHMETIC = {"stablehlo.add", "stablehlo.multiply", "stablehlo.maximum", "stablehlo.minimum"}
_LOGICAL = {"stablehlo.and", "stablehlo.or", "stablehlo.xor"}
_CHOOSING = {"stablehlo.compare", "stablehlo.select", "stablehlo.and", "stablehlo.or"}
_CARRIERS = {"arguments", "func.call", "func.return", "stablehlo.reshape"}
_FACTORIZATIONS = r'"Qr"|Householder|geqrf|gesdd|gesvd|syevd|heevd|geev|gees'
_REAL = {"float32", "float16", "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple[Tensor, ...] = ()
    results: tuple[Tensor, ...] = ()
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    body: tuple[str, ...] = ()  # the names of the operations in its regions, but for the returns
    in_control: bool = False  # inside a loop or a branch
    of_constants: bool = False

    def holds(self, dtypes: str) -> bool:
        """Whether it reads or makes a value whose type matches the pattern."""
        # Under x64 JAX writes a Python scalar as a float64 constant and a cast, which no plugin computes.
        if self.name == "stablehlo.constant":
            return False
        operands = () if self.name == "stablehlo.convert" and self.of_constants else self.operands
        return any(re.fullmatch(dtypes, tensor.dtype) for tensor in operands + self.results)


def holding(dtypes: str) -> Callable[[Operation], bool]:
    return lambda op: op.holds(dtypes)


def double_beyond_casts(op: Operation) -> bool:
    return op.holds(DOUBLE) and op.name not in {*_CARRIERS, "stablehlo.convert"}


def double_beyond_copies(op: Operation) -> bool:
    return op.holds(DOUBLE) and op.name not in {*_CARRIERS, "stablehlo.dynamic_slice"}


def empty_array(op: Operation) -> bool:
    return any(0 in tensor.shape for tensor in op.operands + op.results)


def scatter_of_several(op: Operation) -> bool:
    return op.name == "stablehlo.scatter" and len(op.results) > 1


def custom_scatter(op: Operation) -> bool:
    return op.name == "stablehlo.scatter" and not _is_one_of(op.body, {*_ARITHMETIC, *_LOGICAL, "stablehlo.subtract"})


def wide_combining_scatter(op: Operation) -> bool:
    if op.name != "stablehlo.scatter" or not op.body or op.attributes.get("unique_indices") == "true":
        return False
    dtype = op.results[0].dtype
    return dtype.endswith("64") and (dtype, op.body) != ("complex64", ("stablehlo.add",))


def bitwise_reduction(op: Operation) -> bool:
    return op.name == "stablehlo.reduce" and op.results[0].dtype != "bool" and set(op.body) <= _LOGICAL


def custom_reduction(op: Operation) -> bool:
    if op.name != "stablehlo.reduce":
        return False
    if len(op.results) == 2 and "stablehlo.compare" in op.body and set(op.body) <= _CHOOSING:
        return False  # argmax or argmin
    return not (len(op.results) == 1 and _is_one_of(op.body, {*_ARITHMETIC, "stablehlo.and", "stablehlo.or"}))


def custom_window(op: Operation) -> bool:
    return op.name == "stablehlo.reduce_window" and not (len(op.results) == 1 and _is_one_of(op.body, _ARITHMETIC))


def mixed_matmul(op: Operation) -> bool:
    if op.name != "stablehlo.dot_general":
        return False
    left, right, result = (tensor.dtype for tensor in op.operands + op.results)
    if {left, right} & _REAL:
        return left != right or result not in (left, "float32")
    return (left, right, result) == ("int8", "int8", "int32")


def narrow_dot_algorithm(op: Operation) -> bool:
    return bool(re.search(r"= tf32|accumulation_type = b?f16", op.attributes.get("algorithm", "")))


def stateful_random(op: Operation) -> bool:
    return op.name == "stablehlo.rng"


def wide_mulhi(op: Operation) -> bool:
    return op.name.endswith(".mulhi") and op.holds("u?int64")


def complex_sort(op: Operation) -> bool:
    return op.name == "stablehlo.sort" and op.holds("complex64")


def complex_convolution(op: Operation) -> bool:
    return op.name == "stablehlo.convolution" and op.holds("complex64")


def householder_reflectors(op: Operation) -> bool:
    return op.attributes.get("call_target_name") in ('"Qr"', '"ProductOfElementaryHouseholderReflectors"')


def factorization_in_control_flow(op: Operation) -> bool:
    target = op.attributes.get("call_target_name", "")
    return op.in_control and (op.name == "stablehlo.cholesky" or bool(re.search(_FACTORIZATIONS, target)))


def cholesky_or_solve_beyond_float32(op: Operation) -> bool:
    return op.name in ("stablehlo.cholesky", "stablehlo.triangular_solve") and op.results[0].dtype != "float32"


def _is_one_of(body: tuple[str, ...], names: set[str]) -> bool:
    """Whether the body is a single one of these operations, or only picks an argument."""
    return len(body) <= 1 and set(body) <= names
