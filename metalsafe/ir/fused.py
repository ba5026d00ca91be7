"""Lets the CPU run the forms of a plugin's fused primitives that the plugin's own fallback leaves out."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from metalsafe.compat.primitives import generic_lowering, lower_as


def _rope(fallback: Callable[..., Any], x: Any, offset: Any, *cotangent: Any, traditional: bool, **params: Any) -> Any:
    """jax-mps's fallback rotates the first half of the features with the second. `traditional` pairs neighbours."""
    if not traditional:
        return fallback(x, offset, *cotangent, traditional=False, **params)
    rotated = params["dims"]
    order = np.r_[0:rotated:2, 1:rotated:2, rotated : x.shape[-1]]
    result = fallback(x[..., order], offset, *(g[..., order] for g in cotangent), traditional=False, **params)
    return result[..., np.argsort(order)]


_COMPLETIONS = {"mps.rope": _rope, "mps.rope_bwd": _rope}


@functools.cache
def complete_for_cpu(primitive: Any) -> None:
    """Any part of a program may move to the CPU, so nothing that is kept whole may be for the GPU alone."""
    if (completion := _COMPLETIONS.get(primitive.name)) and (fallback := generic_lowering(primitive)):
        lower_as(primitive, functools.partial(completion, fallback), "cpu")
