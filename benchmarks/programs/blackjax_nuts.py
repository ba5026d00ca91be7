"""Bayesian logistic regression with BlackJAX: window adaptation (dense mass matrix), then NUTS."""

import inspect
import json

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

SEED = 0
TOLERANCE = {"rtol": 0.06, "atol": 0.01}

rng = np.random.default_rng(11)
design = np.c_[np.ones(200), rng.normal(size=(200, 3))].astype("float32")
outcome = rng.random(200) < 1 / (1 + np.exp(-design @ [0.6, 1.5, -1.0, 0.8]))


def log_posterior(position):
    logits = design @ position["weights"]
    likelihood = jnp.where(outcome, jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits))
    return likelihood.sum() + stats.norm.logpdf(position["weights"], 0.0, 2.5).sum()


warmup_key, sample_key = jax.random.split(jax.random.key(SEED))
bar = {"progress_bar": True} if "progress_bar" in inspect.signature(blackjax.window_adaptation).parameters else {}
warmup = blackjax.window_adaptation(blackjax.nuts, log_posterior, is_mass_matrix_diagonal=False, **bar)
(state, tuned), _ = warmup.run(warmup_key, {"weights": jnp.zeros(4)}, num_steps=600)
kernel = blackjax.nuts(log_posterior, **tuned).step


def advance(state, key):
    state, info = kernel(key, state)
    return state, (state.position["weights"], info.is_divergent)


_, (draws, divergent) = jax.lax.scan(advance, state, jax.random.split(sample_key, 5000))
print("\neffective sample size", blackjax.diagnostics.effective_sample_size(draws[None]))

print(
    json.dumps(
        {
            "mean": draws.mean(0).tolist(),
            "sd": draws.std(0).tolist(),
            "divergent_fraction": float(divergent.mean()),
        }
    )
)
