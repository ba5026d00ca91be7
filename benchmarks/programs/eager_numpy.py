"""Explore simulated insurance claims with jax.numpy as a drop-in NumPy, without any jit."""

import json

import jax
import jax.numpy as jnp

SEED = 0
TOLERANCE = {"rtol": 3e-4, "atol": 1e-4}

keys = jax.random.split(jax.random.PRNGKey(SEED), 4)
size = jax.random.gamma(keys[0], 2.5, (200,))
claims = jax.random.poisson(keys[1], 3.0, (200,))
order = jax.random.permutation(keys[2], 200)
table = jax.random.normal(keys[3], (200, 4))

cost = (size * claims)[order]
levels, frequency = jnp.unique(claims, return_counts=True)
ranked = jnp.sort(cost)
lorenz = jnp.cumsum(ranked) / ranked.sum()
table = table.at[:, 0].set(1.0).at[jnp.argsort(-cost)[:10], 1].add(2.0)
large = cost[cost > 15.0]
nothing = cost[cost < 0.0]
gappy = jnp.where(claims == 0, jnp.nan, size)
histogram, _ = jnp.histogram(size, bins=4)

coefficients = jnp.linalg.lstsq(table, cost)[0]
covariance = jnp.cov(table[:, 1:], rowvar=False)
roots = jnp.roots(jnp.array([1.0, -2.0, 3.0, -4.0]))
print("levels", levels, "roots", roots)

print(
    json.dumps(
        {
            "frequency": frequency[:4].astype(float).tolist(),
            "histogram": histogram.astype(float).tolist(),
            "quantiles": jnp.percentile(cost, jnp.array([25.0, 50.0, 90.0])).tolist(),
            "lorenz": [float(lorenz[99]), float(jnp.interp(10.0, ranked, lorenz))],
            "tails": [float(large.mean()), float(nothing.sum()), float(jax.lax.cummax(cost)[20])],
            "nan_aware": [float(jnp.nanmean(gappy)), float(jnp.isnan(gappy).sum())],
            "smoothed": jnp.convolve(cost, jnp.ones(5) / 5, mode="valid")[::-80].tolist(),
            "cube_root": float(jnp.cbrt(table[:, 2]).sum()),
            "common_divisor": float(jnp.gcd(order, 60).sum()),
            "bits_set": float(jnp.bitwise_count(order).sum()),
            "coefficients": coefficients.tolist(),
            "eigenvalues": jnp.linalg.eigh(covariance)[0].tolist(),
            "singular_values": jnp.linalg.svd(table, compute_uv=False).tolist(),
            "qr_diagonal": jnp.abs(jnp.diag(jnp.linalg.qr(table)[1])).tolist(),
            "determinant": float(jnp.linalg.det(table.T @ table / 200)),
            "root_moduli": jnp.sort(jnp.abs(roots)).tolist(),
        }
    )
)
