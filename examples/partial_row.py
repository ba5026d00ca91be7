"""jax-metal segfaults on `table[i, :k]` inside a scan (jax#23931). metalsafe reads it with a gather."""

import jax.numpy as jnp
from jax import lax

table = jnp.arange(12.0).reshape(4, 3)
print(lax.scan(lambda total, i: (total + table[i, :2], None), jnp.zeros(2), jnp.array([3, 1]))[0])
