"""Train a Flax CNN with strided and depthwise convolutions, pooling, batch norm and dropout."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
TOLERANCE = {"rtol": 3e-3, "atol": 3e-4}


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3), use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.8)(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        x = nn.Conv(8, (3, 3), feature_group_count=8)(x)
        x = nn.relu(nn.Conv(16, (3, 3), strides=2)(x))
        x = nn.avg_pool(x, (2, 2), strides=(2, 2))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(4)(x)


rng = np.random.default_rng(SEED)
labels = rng.integers(0, 4, 160)
images = (rng.normal(size=(4, 16, 16, 3))[labels] + rng.normal(size=(160, 16, 16, 3))).astype("float32")

model, optimiser = Classifier(), optax.sgd(0.03, momentum=0.9)
init_key, dropout_key = jax.random.split(jax.random.key(SEED))
variables = model.init(init_key, images[:1], train=False)
params, stats = variables["params"], variables["batch_stats"]
opt_state = optimiser.init(params)


@jax.jit
def train_step(params, stats, opt_state, x, y, key):
    def loss_of(params):
        logits, changed = model.apply(
            {"params": params, "batch_stats": stats}, x, train=True, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, 4)).mean(), changed["batch_stats"]

    (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, opt_state = optimiser.update(grads, opt_state)
    return optax.apply_updates(params, updates), stats, opt_state, loss, grads["Conv_0"]["kernel"]


losses, stem_norms = [], []
for step in range(12):
    rows = slice(32 * (step % 4), 32 * (step % 4 + 1))
    params, stats, opt_state, loss, stem = train_step(
        params, stats, opt_state, images[rows], labels[rows], jax.random.fold_in(dropout_key, step)
    )
    losses.append(float(loss))
    stem_norms.append(float(jnp.linalg.norm(stem)))

logits = model.apply({"params": params, "batch_stats": stats}, images[128:], train=False)
print("held-out accuracy", (logits.argmax(-1) == labels[128:]).mean())
print(
    json.dumps(
        {
            "losses": losses[::4],
            "first_stem_grad_norm": stem_norms[0],
            "held_out_loss": float(optax.softmax_cross_entropy_with_integer_labels(logits, labels[128:]).mean()),
            "running_var": stats["BatchNorm_0"]["var"][:3].tolist(),
        }
    )
)
