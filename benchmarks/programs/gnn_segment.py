"""Graph attention with segment_sum/segment_max, a custom_vjp, and a BCOO sparse diffusion step."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import sparse

SEED = 0
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
NODES, EDGES, CLASSES = 600, 4000, 3

rng = np.random.default_rng(SEED)
labels = np.arange(NODES) % CLASSES
senders = rng.integers(0, NODES, EDGES)
receivers = (senders + CLASSES * rng.integers(1, 40, EDGES) + (rng.random(EDGES) < 0.15)) % NODES
# Pad to a fixed edge count; the segment operations drop the out-of-range receiver.
senders = jnp.asarray(np.r_[senders, np.zeros(96, int)])
receivers = jnp.asarray(np.r_[receivers, np.full(96, NODES)])
features = jnp.asarray(np.eye(CLASSES, 8)[labels] + rng.normal(size=(NODES, 8)))


@jax.custom_vjp
def damp_gradient(x):
    return x


damp_gradient.defvjp(lambda x: (x, None), lambda _, g: (0.5 * g,))


def forward(params):
    with jax.ensure_compile_time_eval():
        incidence = jnp.arange(NODES)[:, None] == receivers[None, :]
    degree = incidence @ jnp.ones(len(receivers))
    hidden = features @ params["lift"]
    scores = jax.nn.leaky_relu(hidden[senders] @ params["source"] + hidden[receivers] @ params["target"])
    peak = jax.lax.stop_gradient(jax.ops.segment_max(scores, receivers, NODES))
    weights = jnp.exp(jnp.where(receivers < NODES, scores - peak[receivers], -jnp.inf))
    pooled = jax.ops.segment_sum(weights[:, None] * hidden[senders], receivers, NODES)
    pooled /= jax.ops.segment_sum(weights, receivers, NODES)[:, None] + 1e-6
    hidden = jax.nn.elu(damp_gradient(hidden) + pooled)
    adjacency = sparse.BCOO((jnp.ones(len(senders)), jnp.stack([receivers, senders], 1)), shape=(NODES, NODES))
    return (hidden + adjacency @ hidden / (degree[:, None] + 1)) @ params["read"]


shapes = {"lift": (8, 16), "source": (16,), "target": (16,), "read": (16, CLASSES)}
params = {name: jnp.asarray(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}
optimiser = optax.sgd(0.1, momentum=0.8)
opt_state = optimiser.init(params)


@jax.jit
def train_step(params, opt_state):
    loss, grads = jax.value_and_grad(
        lambda p: optax.softmax_cross_entropy_with_integer_labels(forward(p), labels).mean()
    )(params)
    updates, opt_state = optimiser.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


losses = []
for _ in range(31):
    params, opt_state, loss = train_step(params, opt_state)
    losses.append(float(loss))

print(json.dumps({"losses": losses[::10], "first_node_logits": jax.jit(forward)(params)[0].tolist()}))
