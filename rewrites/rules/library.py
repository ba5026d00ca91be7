"""Importing this registers the built-in rules."""

import importlib

from metalsafe.rewrites.registry import RULES, rule

__all__ = ["RULES", "rule"]

# Of two defects of one operation, the earlier is cured first. So a scan's bool results are converted once, by
# bool_updates, before control_flow makes a loop of it.
_FAMILIES = (
    "rules.empty", "rules.bool_updates", "rules.control_flow", "carriers.small_types", "carriers.complex_numbers",
    "rules.linalg", "rules.constants", "rules.shapes", "rules.slices", "rules.indexing", "rules.scatters", "rules.dots",
    "rules.convolutions", "rules.windows", "rules.window_gradients", "rules.reductions", "rules.order", "rules.random",
    "rules.bits", "rules.casts", "rules.newer_jax", "rules.elementwise", "rules.nans",
)  # fmt: skip

for _family in _FAMILIES:
    importlib.import_module(f"metalsafe.rewrites.{_family}")
