"""The programs of which b56c96e has stored something. Run it with their names; it prints where each ran, and why."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import metalsafe

x = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)
PROGRAMS = {
    "refused": (lambda x: jnp.sin(x @ x) * 3, x, 1),
    "refused_loop": (lambda x: jax.lax.while_loop(lambda y: y.sum() < 30, lambda y: y + 2 + jnp.sin(y), x), x, 1),
    "suspect": (lambda x: jnp.exp(x) + 2, x, 1),
    "sound": (lambda x: x @ x + 1, x, 1),
    "timed": (lambda x: jnp.tanh(x @ x), np.full((160, 160), 0.01, np.float32), 400),
}


def main(names):
    found = {}
    for name in names:
        function, argument, calls = PROGRAMS[name]
        before, jitted = len(metalsafe.stats()["fallbacks"]), jax.jit(function)
        result = [jitted(argument).block_until_ready() for _ in range(calls)][-1]
        found[name] = [result.device.platform, [row["operation"] for row in metalsafe.stats()["fallbacks"][before:]]]
        with jax.default_device(jax.devices("cpu")[0]):
            np.testing.assert_allclose(result, jitted(argument), rtol=1e-4)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
