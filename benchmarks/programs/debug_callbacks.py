"""Debug a simulation: debug.print, io_callback, a SciPy pure_callback and checkify, all inside loops."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.experimental import checkify, io_callback

SEED = 0
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
history, alarms = [], []


def bessel(order, x):
    return jax.pure_callback(
        lambda v: scipy.special.jv(order, np.asarray(v)).astype(v.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype), x
    )


@jax.custom_jvp
def j0(x):
    return bessel(0, x)


j0.defjvps(lambda dx, _, x: -bessel(1, x) * dx)


@jax.jit
def simulate(x, kicks):
    def step(x, inputs):
        i, kick = inputs
        x = 0.8 * x + j0(x) + kick
        lax.cond(i % 5 == 0, lambda: jax.debug.print("step {}: x = {}", i, x, ordered=True), lambda: None)
        lax.cond(i % 3 == 0, lambda: jax.debug.callback(lambda n: alarms.append(float(n)), i), lambda: None)
        return x, x

    return lax.scan(step, x, (jnp.arange(len(kicks)), kicks))[1].sum()


@jax.jit
def first_zero(x):
    def refine(x):
        io_callback(lambda v: history.append(float(v)), None, x, ordered=True)
        return x - j0(x) / jax.grad(j0)(x)

    return lax.while_loop(lambda x: jnp.abs(j0(x)) > 1e-4, refine, x)


def drain(level):
    def step(level, _):
        checkify.check(level > 0, "tank is empty: {level}", level=level)
        return level - 1.0, jnp.log(level)

    return lax.scan(step, level, length=5)[1].sum()


kicks = 0.1 * jax.random.normal(jax.random.key(SEED), (12,))
total = simulate(jnp.float32(0.5), kicks)
jax.effects_barrier()
forward_alarms = sorted(alarms)
slope = jax.grad(simulate)(jnp.float32(0.5), kicks)
root = first_zero(jnp.float32(1.0)).block_until_ready()
checked = jax.jit(checkify.checkify(drain, errors=checkify.user_checks | checkify.float_checks))
fine, log_sum = checked(8.0)
broken, _ = checked(2.5)
print("checkify says:", broken.get())
jax.effects_barrier()

print(
    json.dumps(
        {
            "total": float(total),
            "slope": float(slope),
            "root": float(root),
            "newton_history": history,
            "alarms": forward_alarms,
            "log_sum": float(log_sum),
            "errors": [float(fine.get() is not None), float("tank is empty: -0.5" in broken.get())],
        }
    )
)
