"""Train a two-block causal Flax transformer with AdamW, remat and a donated train state."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SEED = 0
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
VOCAB, LENGTH, WIDTH = 37, 16, 32


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x = x + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCAB, WIDTH)
        x = embed(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(tokens.shape[1]))
        mask = nn.make_causal_mask(tokens)
        for _ in range(2):
            x = nn.remat(Block)()(x, mask)
        return embed.attend(nn.LayerNorm()(x))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def loss_of(params):
        logits = state.apply_fn({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss, optax.global_norm(grads)


model = LanguageModel()
schedule = optax.warmup_cosine_decay_schedule(1e-4, 5e-3, 5, 40)
state = TrainState.create(
    apply_fn=model.apply,
    params=jax.jit(model.init)(jax.random.key(SEED), jnp.zeros((1, LENGTH), jnp.int32))["params"],
    tx=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.05)),
)

rng = np.random.default_rng(SEED)
losses, norms = [], []
for _ in range(40):
    start, stride = rng.integers(0, VOCAB, (16, 1)), rng.integers(1, 4, (16, 1))
    state, loss, norm = train_step(state, (start + stride * np.arange(LENGTH + 1)) % VOCAB)
    losses.append(float(loss))
    norms.append(float(norm))

print(json.dumps({"losses": losses[::13], "grad_norms": norms[::13]}))
