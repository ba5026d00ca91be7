"""Runs the real jax-metal 0.1.1 compiler on Linux. See docs/emulator.md."""

from .compiler import Verdict, check, compile_bytes, compile_module, lower

__all__ = ["Verdict", "check", "compile_bytes", "compile_module", "lower"]
