"""jax-metal cannot call Python, which stops every progress bar. metalsafe leaves the GPU only for the steps that do."""

import jax
import jax.numpy as jnp
from jax import lax


def step(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
    lax.cond(i % 500 == 0, lambda: jax.debug.print("step {}", i), lambda: None)
    return x + 1, None


print(lax.scan(step, jnp.zeros(2), jnp.arange(1000))[0])
