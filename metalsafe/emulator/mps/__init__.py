"""Evaluates the MPS programs that jax-metal's compiler emits. See docs/emulator.md."""

from .program import run, to_function
from .rules import InvalidProgram

__all__ = ["InvalidProgram", "run", "to_function"]
