"""Calls the user's callbacks from the host as the CPU backend would, and tells how often an operation calls any."""

import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.compat.keys import is_key, key_data, wrap_keys
from metalsafe.compat.meshes import without_mesh
from metalsafe.compat.names import untraced
from metalsafe.ir.nodes import Op


def call(op: Op, arguments: Sequence[Any], cpu: Any) -> list[Any]:
    """Runs a callback on arrays that are on the CPU, and gives NumPy arrays."""
    if op.signature:
        typed = zip(arguments, op.signature[0])
        arguments = [wrap_keys(x, aval.dtype) if is_key(aval.dtype) else x for x, aval in typed]
    try:
        with jax.default_device(cpu), without_mesh(), untraced():
            if "callback" in op.params:
                results = op.params["callback"](*arguments)
            else:
                results = op.primitive.impl(*arguments, **op.params)
        return _checked(op, jax.tree.leaves(results)) if "result_avals" in op.params else []
    except Exception as error:
        # Callers catch this type, and Equinox finds its own errors by the last line of this text.
        text = "".join(traceback.format_exception(error)).rstrip()
        raise jax.errors.JaxRuntimeError(f"INTERNAL: CpuCallback error: {text}") from error


def _checked(op: Op, results: Sequence[Any]) -> list[Any]:
    if len(results) != len(op.outputs):
        raise RuntimeError(f"the callback gave {len(results)} results, and {len(op.outputs)} were declared")
    arrays = []
    for number, (result, expected) in enumerate(zip(results, op.outputs)):
        has_keys = is_key(getattr(result, "dtype", np.dtype(bool)))
        array = np.asarray(key_data(result) if has_keys else result)
        dtype = array.dtype if array.dtype == expected.dtype else jax.dtypes.canonicalize_dtype(array.dtype)
        for what, want, got in [("shape", expected.shape, array.shape), ("dtype", expected.dtype, dtype)]:
            if got != want:
                raise RuntimeError(
                    f"Incorrect output {what} for return value #{number}: Expected: {want}, Actual: {got}"
                )
        arrays.append(array.astype(dtype))  # a copy, since the callback may reuse its buffer
    return arrays
