"""Compares the results of a rule's example, whose numbers are tame enough for a fixed tolerance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from metalsafe.guard.reproducer import TOLERANCE
from metalsafe.ir.nodes import is_float


def differing(got: Any, want: Any) -> Any:
    """Where two arrays of one type differ. Integers must be equal, and NaNs and infinities must coincide."""
    if not (is_float(want.dtype) or want.dtype.kind == "c"):
        return np.asarray(got != want)
    tolerance = TOLERANCE.get(want.dtype.name, 1e-3)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        got, want = got.astype(wide), want.astype(wide)
        # Sums lose digits in proportion to their terms, for which a typical result stands in.
        finite = np.abs(want[np.isfinite(want)])
        scale = np.median(finite) if finite.size else 0.0
        return ~np.isclose(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> str:
    """How two lists of NumPy arrays differ, or "" if they do not."""
    if len(actual) != len(expected):
        return f"{len(actual)} results instead of {len(expected)}"
    for number, (got, want) in enumerate(zip(actual, expected)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"result {number} is {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
        if want.dtype.itemsize and (wrong := differing(got, want)).any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            count = f"{wrong.sum()} of {wrong.size} differ"
            return f"result {number} at {first} is {got[first]} instead of {want[first]} ({count})"
    return ""
