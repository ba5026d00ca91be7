"""A regression in PyMC with its default, parallel chains, through NumPyro and then through BlackJAX."""

import json

import numpy as np
import pymc as pm
import pytensor

SEED = 0
TOLERANCE = {"rtol": 0.05, "atol": 0.02}

pytensor.config.cxx = ""  # JAX does the sampling, so skip PyTensor's slow C compilation

rng = np.random.default_rng(2)
dose = rng.normal(size=100)
response = 1.5 - 0.7 * dose + rng.normal(0, 0.5, size=100)

results = {}
with pm.Model():
    intercept = pm.Normal("intercept", 0.0, 5.0)
    slope = pm.Normal("slope", 0.0, 2.0)
    noise = pm.HalfNormal("noise", 1.0)
    pm.Normal("response", intercept + slope * dose, noise, observed=response)
    for sampler in ("numpyro", "blackjax"):
        posterior = pm.sample(nuts_sampler=sampler, random_seed=SEED, compute_convergence_checks=False).posterior
        results[sampler] = [float(posterior[name].mean()) for name in ("intercept", "slope", "noise")]
        results[f"{sampler}_chains_differ"] = float(posterior["slope"][0, -1] != posterior["slope"][1, -1])

print()
print(json.dumps(results))
