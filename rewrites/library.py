"""Importing this registers the built-in rules. Of two defects of one operation, the earlier is cured first."""

import importlib
import importlib.util

from metalsafe.rewrites.registry import RULES, rule

__all__ = ["RULES", "rule"]

FAMILIES = (
    "empty", "bool_updates", "control_flow", "small_types", "complex_numbers", "fft", "linalg", "constants", "shapes",
    "slices", "indexing",
    "scatters", "dots", "convolutions", "windows", "window_gradients",
    "reductions", "order", "random", "bits", "casts", "newer_jax",
    "elementwise", "nans",
)  # fmt: skip

for _family in FAMILIES:
    if importlib.util.find_spec(f"metalsafe.rewrites.{_family}"):
        importlib.import_module(f"metalsafe.rewrites.{_family}")
