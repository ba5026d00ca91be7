"""Importing this registers the built-in rules."""

import importlib

from metalsafe.rewrites.registry import RULES, rule

__all__ = ["RULES", "rule"]

# Of two defects of one operation, the earlier is cured first. So a scan's bool results are converted once, by
# bool_updates, before control_flow makes a loop of it.
_FILES = (
    "empty", "many_axes", "huge_arrays", "macos_27", "bool_updates", "control_flow", "linalg", "constants", "shapes",
    "slices", "indexing", "scatters", "integer_scatters", "dots", "large_products", "convolutions",
    "large_convolutions", "windows", "window_gradients", "reductions", "order", "random", "bits", "casts", "newer_jax",
    "elementwise", "nans", "maintained",
)  # fmt: skip

importlib.import_module("metalsafe.rewrites.carriers.order")
for _file in _FILES:
    importlib.import_module(f"metalsafe.rewrites.rules.{_file}")
