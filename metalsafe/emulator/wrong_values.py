"""The wrong values that the maintained plugins are known to give. plugins.py says which gives which.

Each function gets an operation of the module and changes it if it meets the fault. It shows the reported symptom, which
need not be the plugin's exact garbage. docs/plugins.md has the sources.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo

from . import stablehlo
from .editing import Editor
from .plugins import STAND_INS
from .settings import Settings

Fault = Callable[[Editor, Any], None]
_FAULTS: dict[str, tuple[frozenset[str], Fault]] = {}
_COMBINERS = {
    "": "set",
    "add": "add",
    "subtract": "subtract",
    "multiply": "multiply",
    "minimum": "min",
    "maximum": "max",
}
_EMPTY_OR_TINY = re.compile(r"[<x]0x|f[468]E|i[24]>")
_FLUSHED = ("float32", "bfloat16")


def miscomputed(module: Any, chosen: Settings) -> Any:
    """A module that gives the plugin's values."""
    if chosen.depth != "values":
        return module
    listed, editor = STAND_INS[chosen.plugin].wrong_values.split(), Editor(module)
    named = [(_short(op), op) for op in editor.originals]
    # The faults that look at an operand's maker come first in this file, before the others replace it.
    for name, (operations, fault) in _FAULTS.items():
        if name in listed and (name != "tf32_product" or (chosen.chip or 5) >= 5):
            for op in [op for short, op in named if short in operations and not editor.has_replaced(op)]:
                if not any(_EMPTY_OR_TINY.search(str(value.type)) for value in (*op.operands, *op.results)):
                    fault(editor, op)
    return editor.finish()


def _fault(operations: str) -> Callable[[Fault], None]:
    return lambda fault: _FAULTS.update({fault.__name__: (frozenset(operations.split()), fault)})


def _short(op: Any) -> str:
    """Its name without the dialect. A composite or a custom call goes by what it stands for."""
    name = op.attributes["name"].value if op.name == "stablehlo.composite" else stablehlo.target(op) or op.name
    return name.rpartition(".")[2]


def _maker(value: Any) -> Any:
    return None if isinstance(value.owner, mlir.ir.Block) else value.owner.operation


def _made_by(value: Any, name: str) -> bool:
    return (maker := _maker(value)) is not None and _short(maker) == name


def _dtype(value: Any) -> Any:
    return stablehlo.specs([value])[0].dtype


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(_dtype(value), jnp.floating)


def _body(op: Any) -> str:
    return " ".join(_short(inner) for inner in stablehlo.nested(op) if inner.name != "stablehlo.return")


def _zeroed(x: Any, *, start: int, stop: int | None) -> Any:
    rows = np.arange(len(x))
    return jnp.where(np.isin(rows, rows[start:stop]).reshape(-1, *[1] * (x.ndim - 1)), x.dtype.type(0), x)


def _without_nan(x: Any, *, instead: float) -> Any:
    return jnp.where(x != x, instead, x)


def _flushed(x: Any, *_: Any) -> Any:
    bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    exponent = (bits >> jnp.finfo(x.dtype).nmant) & 0xFF
    sign = bits & bits.dtype.type(1 << (8 * x.dtype.itemsize - 1))
    return lax.bitcast_convert_type(jnp.where(exponent == 0, sign, bits), x.dtype)


def _rounded(x: Any, *_: Any, bits: tuple[int, int]) -> Any:
    return lax.reduce_precision(x, *bits)


@_fault("scatter")
def reversed_updates(editor: Editor, op: Any) -> None:
    if _made_by(op.operands[-1], "reverse"):
        editor.change_operand(op, len(op.operands) - 1, _zeroed, start=0, stop=1)


@_fault("add subtract multiply divide")
def reversed_operand(editor: Editor, op: Any) -> None:
    for position in (0, 1):
        if _made_by(op.operands[position], "reverse") and _made_by(op.operands[1 - position], "broadcast_in_dim"):
            editor.change_operand(op, position, _zeroed, start=1, stop=None)


@_fault("convert")
def removed_round_trip(editor: Editor, op: Any) -> None:
    (x,) = op.operands
    if _made_by(x, "convert") and _is_float(x) and _dtype(_maker(x).operands[0]) == _dtype(op.result) == np.float32:
        editor.replace(op, jnp.asarray, _maker(x).operands)


@_fault("scatter")
def spilled_updates(editor: Editor, op: Any) -> None:
    if len(op.results) == 1 and _body(op) in _COMBINERS:
        found = hlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
        fields = found.update_window_dims, found.inserted_window_dims, found.scattered_dims_to_operand_dims
        numbers = tuple(map(tuple, (*fields, found.input_batching_dims, found.scatter_indices_batching_dims)))
        editor.replace(op, _scatter_unchecked, op.operands, numbers=numbers, combiner=_COMBINERS[_body(op)])


def _scatter_unchecked(x: Any, indices: Any, updates: Any, *, numbers: tuple[Any, ...], combiner: str) -> Any:
    """Works out addresses with no check. One beyond the array, which would hit other memory, wraps around."""
    windows, inserted, indexed, batching, _ = numbers
    sizes = iter(updates.shape[axis] for axis in windows)
    window = [1 if axis in (*inserted, *batching) else next(sizes) for axis in range(x.ndim)]
    addresses = lax.iota(np.int32, x.size).reshape(x.shape)
    starts = lax.gather(addresses, jnp.zeros_like(indices), lax.GatherDimensionNumbers(*numbers), window, mode="clip")
    strides = np.array([np.prod(x.shape[axis + 1 :]) for axis in indexed], np.int32)
    offsets = (indices.astype(np.int32) * strides).sum(-1, np.int32)
    targets = (starts + lax.expand_dims(offsets, windows)) % x.size
    return getattr(x.ravel().at[targets], combiner)(updates).reshape(x.shape)


@_fault("sort")
def first_key_only(editor: Editor, op: Any) -> None:
    if len(op.operands) > 1 and _dtype(op.operands[0]).kind != "c":
        editor.replace(op, _sort, op.operands, axis=op.attributes["dimension"].value)


def _sort(*operands: Any, axis: int) -> Any:
    return lax.sort(operands, axis)


@_fault("dot_general")
def tf32_product(editor: Editor, op: Any) -> None:
    for position in (0, 1):
        if _dtype(op.operands[position]) == np.float32 and _mlx_uses_tf32():
            editor.change_operand(op, position, _rounded, bits=(8, 10))


@functools.cache
def _mlx_uses_tf32() -> bool:
    """MLX too reads this once, at its first product."""
    return os.environ.get("MLX_ENABLE_TF32") != "0"


@_fault("dot_general")
def integer_product(editor: Editor, op: Any) -> None:
    if _dtype(op.result).kind in "iu":
        editor.change_result(op, _through_float32)


def _through_float32(right: Any, *_: Any) -> Any:
    return lax.optimization_barrier(right.astype(np.float32))


@_fault("divide")
def integer_quotient(editor: Editor, op: Any) -> None:
    if _dtype(op.result).kind in "iu":
        editor.change_result(op, _through_float32)


@_fault("dot_general")
def narrow_product(editor: Editor, op: Any) -> None:
    if _is_float(x := op.operands[0]) and _dtype(x) == _dtype(op.operands[1]) != _dtype(op.result):
        editor.change_result(op, _rounded, bits=(jnp.finfo(_dtype(x)).nexp, jnp.finfo(_dtype(x)).nmant))


@_fault("cholesky")
def failed_cholesky(editor: Editor, op: Any) -> None:
    editor.change_result(op, _unfinished)


def _unfinished(right: Any, a: Any) -> Any:
    return jnp.where(right != right, a, right)


@_fault("triangular_solve")
def singular_solve(editor: Editor, op: Any) -> None:
    if not op.attributes["unit_diagonal"].value:
        editor.change_result(op, _nan_if_singular)


def _nan_if_singular(right: Any, a: Any, _: Any) -> Any:
    return jnp.where((jnp.diagonal(a, 0, -2, -1) == 0).any(-1)[..., None, None], np.nan, right)


@_fault("remainder")
def inexact_remainder(editor: Editor, op: Any) -> None:
    if _is_float(op.result):
        editor.replace(op, _remainder, op.operands)


def _remainder(a: Any, b: Any) -> Any:
    return a - jnp.trunc(a / b) * b


@_fault("round_nearest_afz")
def round_by_floor(editor: Editor, op: Any) -> None:
    editor.replace(op, _round, op.operands)


def _round(x: Any) -> Any:
    return jnp.sign(x) * jnp.floor(abs(x) + 0.5)


@_fault("complex")
def complex_by_product(editor: Editor, op: Any) -> None:
    editor.replace(op, _complex, op.operands)


def _complex(x: Any, y: Any) -> Any:
    return lax.complex(jnp.where(jnp.isfinite(y), x, np.nan), y)


@_fault("log log_plus_one sine cosine tanh sinh cosh")
def complex_poles(editor: Editor, op: Any) -> None:
    if _dtype(op.result).kind == "c":
        editor.change_result(op, _nan_at_poles)


def _nan_at_poles(right: Any, z: Any) -> Any:
    return jnp.where(jnp.isfinite(z), right, complex(np.nan, np.nan))


@_fault("abs negate")
def flushed_subnormals(editor: Editor, op: Any) -> None:
    if _dtype(op.operands[0]).name in _FLUSHED:
        editor.change_result(op, _flushed)


@_fault("convert")
def flushed_cast(editor: Editor, op: Any) -> None:
    if (_dtype(op.operands[0]).name, _dtype(op.result).name) == _FLUSHED:
        editor.change_result(op, _flushed)


@_fault("shift_right_arithmetic")
def unsigned_shift(editor: Editor, op: Any) -> None:
    if _dtype(op.result).kind == "u":
        editor.replace(op, lax.shift_right_logical, op.operands)


@_fault("compare")
def partial_order(editor: Editor, op: Any) -> None:
    """A sort's comparator is recognized as a whole, and never run."""
    kind = str(op.attributes["compare_type"]) if "compare_type" in op.attributes else ""
    if "TOTALORDER" in kind and op.parent.name != "stablehlo.sort":
        del op.attributes["compare_type"]


@_fault("reduce")
def argmax_without_nan(editor: Editor, op: Any) -> None:
    if len(op.results) == 2 and _is_float(op.operands[0]):
        editor.change_operand(op, 0, _without_nan, instead=0.0)


@_fault("reduce_window")
def running_extremum_without_nan(editor: Editor, op: Any) -> None:
    """Only a cumulative operation has a window as long as its axis, and a result of its operand's shape."""
    if _body(op) in ("maximum", "minimum") and _is_float(x := op.operands[0]) and x.type == op.result.type:
        window = map(int, re.findall(r"\b\d+", str(op.attributes["window_dimensions"])))
        if all(length in (1, size) for length, size in zip(window, stablehlo.specs([x])[0].shape)):
            editor.change_operand(op, 0, _without_nan, instead=-np.inf if _body(op) == "maximum" else np.inf)


@_fault("top_k")
def top_k_without_nan(editor: Editor, op: Any) -> None:
    if _is_float(op.operands[0]):
        editor.change_operand(op, 0, _without_nan, instead=-np.inf)


@_fault("sign")
def sign_of_nan(editor: Editor, op: Any) -> None:
    if _is_float(op.result):
        editor.change_operand(op, 0, _without_nan, instead=0.0)


@_fault("maximum minimum")
def extremum_without_nan(editor: Editor, op: Any) -> None:
    """Also inside a reduction or a pooling."""
    if _is_float(op.result):
        editor.replace(op, jnp.fmax if _short(op) == "maximum" else jnp.fmin, op.operands)
