"""Logistic regression with NumPyro's NUTS: four parallel chains on as many host devices, with their progress bars."""

import json

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

SEED = 0
TOLERANCE = {"rtol": 0.05, "atol": 0.03}

numpyro.set_host_device_count(4)

rng = np.random.default_rng(3)
features = rng.normal(size=(200, 3)).astype(np.float32)
labels = rng.random(200) < 1 / (1 + np.exp(-features @ [1.0, -2.0, 0.5]))


def model(features, labels):
    weights = numpyro.sample("weights", dist.Normal(0.0, 3.0).expand([3]))
    numpyro.sample("labels", dist.Bernoulli(logits=features @ weights), obs=labels)


mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=700, num_chains=4)
mcmc.run(jax.random.PRNGKey(SEED), features, labels)
mcmc.print_summary()
draws = mcmc.get_samples(group_by_chain=True)["weights"]

print(
    json.dumps(
        {
            "parallel": float(mcmc.chain_method == "parallel"),
            "chains": len(draws),
            "mean": draws.mean((0, 1)).tolist(),
            "sd": draws.std((0, 1)).tolist(),
        }
    )
)
