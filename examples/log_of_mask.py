"""jax-metal aborts on the logarithm of a comparison (jax#25935). metalsafe makes it a `where`."""

import jax
import jax.numpy as jnp

print(jax.jit(lambda x: jnp.log(x == 1))(jnp.array([1, 2, 1])))
