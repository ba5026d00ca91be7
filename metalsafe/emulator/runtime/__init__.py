"""The emulator's deepest level: an arm64 Python that drives jax-metal's whole PJRT runtime. See docs/runtime.md."""
