"""Lets a JAX after 0.5.0 drive jax-metal. docs/compatibility.md says how."""
