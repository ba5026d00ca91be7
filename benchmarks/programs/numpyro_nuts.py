"""Eight schools (non-centred) with NumPyro's NUTS, two chains, default progress bar."""

import json

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

SEED = 0
TOLERANCE = {"rtol": 0.08, "atol": 0.05}

effect = jnp.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
stderr = jnp.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def schools(stderr, effect=None):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("school", len(stderr)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("effect", dist.Normal(theta, stderr), obs=effect)


fit_key, predict_key = jax.random.split(jax.random.PRNGKey(SEED))
mcmc = MCMC(
    NUTS(schools, target_accept_prob=0.9), num_warmup=500, num_samples=4000, num_chains=2, chain_method="sequential"
)
mcmc.run(fit_key, stderr, effect, extra_fields=("accept_prob",))
mcmc.print_summary()
draws = mcmc.get_samples()
replicated = Predictive(schools, draws)(predict_key, stderr)["effect"]

print(
    json.dumps(
        {
            "mu_mean": float(draws["mu"].mean()),
            "mu_sd": float(draws["mu"].std()),
            "tau_mean": float(draws["tau"].mean()),
            "theta_first_mean": float(draws["theta"][:, 0].mean()),
            "replicated_sd": float(replicated.std()),
            "accept_prob": float(mcmc.get_extra_fields()["accept_prob"].mean()),
        }
    )
)
