"""Adaptive Diffrax solve of Lotka-Volterra, vmapped over starts, with a parameter gradient."""

import json

import diffrax
import jax
import jax.numpy as jnp

SEED = 0
TOLERANCE = {"rtol": 2e-3, "atol": 2e-4}


def predator_prey(t, y, rates):
    prey, predator = y
    return jnp.stack([rates[0] * prey - rates[1] * prey * predator, rates[2] * prey * predator - rates[3] * predator])


def trajectory(rates, y0):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(predator_prey),
        diffrax.Tsit5(),
        0.0,
        6.0,
        None,
        y0,
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0.0, 6.0, 13)),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        max_steps=512,
    ).ys


@jax.jit
@jax.value_and_grad
def misfit(rates, starts):
    return jnp.mean((jax.vmap(trajectory, (None, 0))(rates, starts) - 2.0) ** 2)


starts = jax.random.uniform(jax.random.key(SEED), (3, 2), minval=1.0, maxval=3.0)
value, gradient = misfit(jnp.array([1.1, 0.5, 0.4, 0.9]), starts)

print(json.dumps({"misfit": float(value), "gradient": gradient.tolist()}))
