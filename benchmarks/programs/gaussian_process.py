"""Gaussian-process regression: fit hyperparameters through a Cholesky, then compare with tinygp."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tinygp
from jax.scipy.linalg import cho_solve, solve_triangular

SEED = 0
TOLERANCE = {"rtol": 2e-3, "atol": 5e-4}

rng = np.random.default_rng(SEED)
x = np.sort(rng.uniform(0, 10, 80)).astype("float32")
y = (np.sin(x) + 0.3 * np.cos(3 * x) + rng.normal(0, 0.2, 80)).astype("float32")
x_new = jnp.array([1.0, 4.5, 9.0])


def matern(log_params, a, b):
    r = jnp.sqrt(3.0) * jnp.abs(a[:, None] - b[None, :]) / jnp.exp(log_params[1])
    return jnp.exp(2 * log_params[0]) * (1 + r) * jnp.exp(-r)


def factor(log_params):
    return jnp.linalg.cholesky(matern(log_params, x, x) + jnp.exp(2 * log_params[2]) * jnp.eye(len(x)))


def negative_evidence(log_params):
    lower = factor(log_params)
    return 0.5 * y @ cho_solve((lower, True), y) + jnp.log(jnp.diag(lower)).sum() + 0.5 * len(x) * jnp.log(2 * jnp.pi)


optimiser = optax.adam(0.05)


@jax.jit
def improve(log_params, opt_state):
    updates, opt_state = optimiser.update(jax.grad(negative_evidence)(log_params), opt_state)
    return log_params + updates, opt_state


log_params = jnp.array([0.0, 0.0, -1.0])
opt_state = optimiser.init(log_params)
for _ in range(80):
    log_params, opt_state = improve(log_params, opt_state)

amplitude, scale, noise = jnp.exp(log_params)
lower, cross = factor(log_params), matern(log_params, x, x_new)
whitened = solve_triangular(lower, cross, lower=True)
curvature = jnp.linalg.eigvalsh(jax.jit(jax.hessian(negative_evidence))(log_params))
dense = tinygp.GaussianProcess(amplitude**2 * tinygp.kernels.Matern32(scale), x, diag=noise**2)
fast = tinygp.GaussianProcess(tinygp.kernels.quasisep.Matern32(scale, amplitude), x, diag=noise**2)

print(
    json.dumps(
        {
            "hyperparameters": jnp.exp(log_params).tolist(),
            "evidence": [
                -float(negative_evidence(log_params)),
                float(dense.log_probability(y)),
                float(fast.log_probability(y)),
            ],
            "mean": (cross.T @ cho_solve((lower, True), y)).tolist(),
            "tinygp_mean": dense.predict(y, x_new).tolist(),
            "sd": jnp.sqrt(amplitude**2 - (whitened**2).sum(0)).tolist(),
            "curvature": curvature.tolist(),
        }
    )
)
