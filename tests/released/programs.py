"""The programs of which the release has stored something. Run it with their names; it prints what was moved."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import metalsafe

x = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)
counts, where = np.arange(6, dtype=np.int32), np.array([1, 4, 4], np.int32)
PROGRAMS = {
    "refused": (lambda x: jnp.sin(x @ x) @ x, x),
    "wrong": (lambda x: jnp.cos(x) + x, x),
    "crashed": (lambda x: jnp.exp(x) @ x, x),
    "crashed_repaired": (lambda x: jax.lax.scan(lambda c, row: (jnp.exp(-c) + row.max(), c), x[0], x)[1], x),
    "crashed_scatter": (lambda counts, where, x: jnp.exp(x) * counts.at[where].add(where).sum(), counts, where, x),
    "marked": (lambda counts, where, x: jnp.exp(x) - counts.at[where].add(where)[4], counts, where, x),
    "sound": (lambda x: x @ x + 1, x),
    "split": (lambda x: metalsafe.on_cpu(jnp.tanh)(x @ x) @ jnp.linalg.eigh(x + x.T)[0], x),
}


def main(names):
    moved = {}
    for name in names:
        function, *arguments = PROGRAMS[name]
        before = len(metalsafe.stats()["fallbacks"])
        result = jax.jit(function)(*arguments)
        moved[name] = [[row["operation"], row["reason"]] for row in metalsafe.stats()["fallbacks"][before:]]
        with jax.default_device(jax.devices("cpu")[0]):
            np.testing.assert_allclose(result, jax.jit(function)(*arguments), rtol=1e-4)
    print(json.dumps(moved))


if __name__ == "__main__":
    main(sys.argv[1:])
