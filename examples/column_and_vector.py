"""Before 0.1.1, jax-metal refused to set a column, and aborted on a matrix times a vector (jax#16326, jax#16471).

With such a plugin, metalsafe runs everything on the CPU and says how to upgrade.
"""

import jax.numpy as jnp

matrix = jnp.ones((2, 3)).at[:, 1].set(5.0)
print(jnp.dot(matrix, jnp.array([1.0, 2.0, 3.0])))
