"""Track a moving target: Kalman filter by scan, RTS smoother by reverse scan and by associative_scan."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

SEED = 0
TOLERANCE = {"rtol": 5e-4, "atol": 2e-4}

A = jnp.eye(4).at[0, 2].set(0.1).at[1, 3].set(0.1)
H, Q, R = jnp.eye(2, 4), 0.02 * jnp.eye(4), jnp.array([[0.3, 0.1], [0.1, 0.4]])

rng = np.random.default_rng(SEED)
path = np.cumsum(0.1 * (1 + np.cumsum(rng.normal(0, 0.14, (101, 2)), 0)), 0)
readings = jnp.asarray(path + rng.multivariate_normal([0, 0], np.asarray(R), 101, method="cholesky"))
seen = jnp.asarray(rng.random(101) > 0.1)


@jax.jit
def run_filter(noise_scale):
    def step(belief, inputs):
        reading, present = inputs
        mean, cov = A @ belief[0], A @ belief[1] @ A.T + noise_scale * Q

        def correct():
            innovation_cov = H @ cov @ H.T + R
            gain = jnp.linalg.solve(innovation_cov, H @ cov).T
            fit = multivariate_normal.logpdf(reading, H @ mean, innovation_cov)
            return mean + gain @ (reading - H @ mean), cov - gain @ innovation_cov @ gain.T, fit

        mean, cov, fit = jax.lax.cond(present, correct, lambda: (mean, cov, 0.0))
        return (mean, cov), (mean, cov, fit)

    _, (means, covs, fits) = jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), (readings, seen))
    return fits.sum(), (means, covs)


@jax.jit
def smooth(means, covs):
    gains = covs @ A.T @ jnp.linalg.inv(A @ covs @ A.T + Q)
    gains = gains.at[-1].set(0.0)
    shifts = means - jnp.einsum("tij,jk,tk->ti", gains, A, means)

    def back(later, inputs):
        now = inputs[0] @ later + inputs[1]
        return now, now

    def compose(later, earlier):
        return earlier[0] @ later[0], jnp.einsum("tij,tj->ti", earlier[0], later[1]) + earlier[1]

    _, serial = jax.lax.scan(back, jnp.zeros(4), (gains, shifts), reverse=True)
    return serial, jax.lax.associative_scan(compose, (gains, shifts), reverse=True)[1]


(log_likelihood, (means, covs)), slope = jax.value_and_grad(run_filter, has_aux=True)(1.0)
serial, parallel = smooth(means, covs)

print(
    json.dumps(
        {
            "log_likelihood": float(log_likelihood),
            "slope": float(slope),
            "last_state": means[-1].tolist(),
            "smoothed_serial": serial[10].tolist(),
            "smoothed_parallel": parallel[10].tolist(),
        }
    )
)
