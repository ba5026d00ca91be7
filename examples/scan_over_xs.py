"""On macOS 14, jax-metal segfaults on any scan or map over `xs` (jax#20750). metalsafe reads the rows by index."""

import jax.numpy as jnp
from jax import lax

total, running = lax.scan(lambda total, row: (total + row, total + row), jnp.zeros(2), jnp.arange(6.0).reshape(3, 2))
print(running.tolist())
