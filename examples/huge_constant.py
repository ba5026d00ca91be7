"""JAX embeds a closed-over array in the program, and a huge one crashes the compiler, the CPU's too.

metalsafe passes it as an argument. Give the rows and columns to try another size: the reported one is 11544 346320.
"""

import sys

import jax
import jax.numpy as jnp

import metalsafe

rows, columns = map(int, sys.argv[1:] or (1000, 30_000))


@metalsafe.jit
def totals(values: jax.Array) -> jax.Array:
    with jax.ensure_compile_time_eval():
        belongs = jnp.arange(rows)[:, None] == jnp.arange(columns) // (columns // rows)
    return belongs @ values


print(totals(jnp.ones(columns))[:3])
