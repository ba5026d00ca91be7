"""Varying-intercept regression in PyMC, sampled by BlackJAX (PyMC switches JAX to float64)."""

import json

import numpy as np
import pymc as pm
import pytensor

SEED = 0
TOLERANCE = {"rtol": 0.05, "atol": 0.04}

pytensor.config.cxx = ""  # JAX does the sampling, so skip PyTensor's slow C compilation

rng = np.random.default_rng(5)
group = rng.integers(0, 6, size=150)
dose = rng.normal(size=150)
response = rng.normal(2.0, 0.8, size=6)[group] - 0.7 * dose + rng.normal(0, 0.5, size=150)

with pm.Model():
    centre = pm.Normal("centre", 0.0, 5.0)
    spread = pm.HalfNormal("spread", 1.0)
    intercept = pm.Normal("intercept", centre, spread, shape=6)
    slope = pm.Normal("slope", 0.0, 2.0)
    noise = pm.HalfNormal("noise", 1.0)
    pm.Normal("response", intercept[group] + slope * dose, noise, observed=response)
    trace = pm.sample(
        draws=1000, tune=300, chains=1, nuts_sampler="blackjax", random_seed=SEED, compute_convergence_checks=False
    )

posterior = trace.posterior
print("\ndraws are", posterior["slope"].dtype)
print(
    json.dumps(
        {
            "centre": float(posterior["centre"].mean()),
            "slope": float(posterior["slope"].mean()),
            "slope_sd_times_ten": 10 * float(posterior["slope"].std()),
            "noise": float(posterior["noise"].mean()),
            "intercept": posterior["intercept"].mean(("chain", "draw")).values.tolist(),
        }
    )
)
