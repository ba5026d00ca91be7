"""Loads a language model from safetensors, trains it, saves it with Orbax, resumes in a new process and generates.

With the arguments FOLDER WIDTH STAGE it runs one stage, at any size, as benchmarks/checkpoints.py does.
"""

import functools
import json
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import safetensors.flax
import safetensors.numpy
from jax import lax

SEED = 0
TOLERANCE = {"rtol": 2e-3, "atol": 2e-3}
VOCAB, LAYERS, BATCH, LENGTH, STEPS = 32, 2, 4, 16, 6
optimizer = optax.adam(1e-3)


def publish(folder, width):
    rng = np.random.default_rng(SEED)
    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    weights = {"embed": rng.standard_normal((VOCAB, width), np.float32) / np.float32(width**0.5)}
    for layer in range(LAYERS):
        weights |= {f"{layer}.{name}": rng.standard_normal(s, np.float32) / s[0] for name, s in shapes.items()}
        weights[f"{layer}.gain"] = np.ones(width, np.float32)
    safetensors.numpy.save_file(weights, f"{folder}/model.safetensors")


def logits(weights, tokens):
    x, mask = weights["embed"][tokens], jnp.tril(jnp.ones((LENGTH, LENGTH), bool))
    for layer in range(LAYERS):
        qkv, out, up, down, gain = (weights[f"{layer}.{name}"] for name in ("qkv", "out", "up", "down", "gain"))
        q, k, v = jnp.split(jax.nn.standardize(x) * gain @ qkv, 3, -1)
        x += jax.nn.softmax(jnp.where(mask, q @ k.mT / x.shape[-1] ** 0.5, -jnp.inf)) @ v @ out
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return x @ weights["embed"].T


@functools.partial(jax.jit, donate_argnums=0)
def step(state):
    first = jax.random.randint(jax.random.fold_in(state["key"], state["step"]), (BATCH, 1), 0, VOCAB)
    text = (first + 3 * jnp.arange(LENGTH + 1)) % VOCAB

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(logits(weights, text[:, :-1]), text[:, 1:]).mean()

    value, gradient = jax.value_and_grad(loss)(state["weights"])
    updates, moments = optimizer.update(gradient, state["moments"])
    weights = optax.apply_updates(state["weights"], updates)
    return state | {"weights": weights, "moments": moments, "step": state["step"] + 1}, value


@jax.jit
def generate(weights, first):
    def extend(position, tokens):
        return tokens.at[position + 1].set(logits(weights, tokens)[position].argmax())

    return lax.fori_loop(0, LENGTH - 1, extend, jnp.zeros(LENGTH, jnp.int32).at[0].set(first))


def fresh_state(folder):
    weights = safetensors.flax.load_file(f"{folder}/model.safetensors")
    key = jax.random.PRNGKey(SEED)
    return {"weights": weights, "moments": optimizer.init(weights), "step": jnp.zeros((), jnp.int32), "key": key}


def trained(state):
    losses = []
    for _ in range(STEPS):
        state, loss = step(state)
        losses.append(float(loss))
    return state, losses


def train(folder):
    state, losses = trained(fresh_state(folder))
    with ocp.CheckpointManager(f"{folder}/checkpoints") as manager:
        manager.save(STEPS, args=ocp.args.StandardSave(state))
    return state, {"losses": losses}


def resume(folder):
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), fresh_state(folder))
    with ocp.CheckpointManager(f"{folder}/checkpoints") as manager:
        state, losses = trained(manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target)))
    tokens = generate(state["weights"], 5)
    return state, {"resumed_losses": losses, "steps": int(state["step"]), "tokens": tokens.tolist()}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        folder, width, stage = sys.argv[1:]
        if stage == "train":
            publish(folder, int(width))
        state, results = {"train": train, "resume": resume}[stage](folder)
    else:
        with tempfile.TemporaryDirectory() as folder:
            publish(folder, 320)
            state, results = train(folder)
            results |= json.loads(subprocess.check_output([sys.executable, __file__, folder, "320", "resume"]))
    print(json.dumps(results))
