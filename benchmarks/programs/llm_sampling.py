"""Top-k and nucleus sampling from a tiny decoder: bfloat16 weights, scan over layers, KV cache, while_loop."""

import functools
import json

import jax
import jax.numpy as jnp
from jax import lax

SEED = 0
TOLERANCE = {"rtol": 2e-4, "atol": 2e-4}
VOCAB, WIDTH, HEADS, HEAD, LAYERS, LIMIT, STOP = 64, 32, 4, 8, 3, 20, 0

shapes = {
    "embed": (VOCAB, WIDTH),
    "qkv": (LAYERS, WIDTH, 3, HEADS, HEAD),
    "out": (LAYERS, HEADS, HEAD, WIDTH),
    "up": (LAYERS, WIDTH, 64),
    "down": (LAYERS, 64, WIDTH),
    "gains": (LAYERS, 2 * WIDTH),
}
*weight_keys, sample_key = jax.random.split(jax.random.key(SEED), len(shapes) + 1)
weights = {
    name: (jax.random.randint(key, shape, -64, 65) / 256).astype(jnp.bfloat16)
    for key, (name, shape) in zip(weight_keys, shapes.items())
}


def rms_norm(x, gain):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * (1 + gain.astype(x.dtype))


def rotate(x, position):
    angle = position * 100.0 ** (-jnp.arange(HEAD // 2) / (HEAD // 2))
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.concatenate(
        [even * jnp.cos(angle) - odd * jnp.sin(angle), even * jnp.sin(angle) + odd * jnp.cos(angle)], -1
    )


def decode(weights, cache, token, position):
    def layer(carry, i):
        x, cache = carry
        q, k, v = jnp.einsum("bd,dshe->sbhe", rms_norm(x, weights["gains"][i, :WIDTH]), weights["qkv"][i])
        entry = jnp.stack([rotate(k, position), v])[None, :, :, None]
        cache = lax.dynamic_update_slice(cache, entry, (i, 0, 0, position, 0, 0))
        scores = jnp.einsum("bhe,bthe->bht", rotate(q, position), cache[i, 0]) / HEAD**0.5
        attention = jax.nn.softmax(jnp.where(jnp.arange(LIMIT) <= position, scores, -jnp.inf))
        x += jnp.einsum("bhe,hed->bd", jnp.einsum("bht,bthe->bhe", attention, cache[i, 1]), weights["out"][i])
        x += jax.nn.silu(rms_norm(x, weights["gains"][i, WIDTH:]) @ weights["up"][i]) @ weights["down"][i]
        return (x, cache), None

    (x, cache), _ = lax.scan(layer, (weights["embed"][token].astype(jnp.float32), cache), jnp.arange(LAYERS))
    return x @ weights["embed"].T, cache


@functools.partial(jax.jit, static_argnames="top_k", donate_argnames="cache")
def generate(weights, cache, prompt, key, top_k):
    def unfinished(state):
        return (state[0] < LIMIT - 1) & ~state[3].all()

    def extend(state):
        position, tokens, cache, done, score = state
        logits, cache = decode(weights, cache, tokens[:, position], position)
        best, candidates = lax.top_k(logits / 0.9, top_k)
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities, -1) - probabilities < 0.9, best, -jnp.inf)
        pick = jax.random.categorical(jax.random.fold_in(key, position), best)
        sampled = jnp.where(done, STOP, candidates[jnp.arange(len(pick)), pick])
        token = jnp.where(position + 1 < prompt.shape[1], tokens[:, position + 1], sampled)
        score += ~done * jax.vmap(lambda row, t: row[t])(jax.nn.log_softmax(logits), token)
        return position + 1, tokens.at[:, position + 1].set(token), cache, done | (token == STOP), score

    tokens = jnp.pad(prompt, ((0, 0), (0, LIMIT - prompt.shape[1])))
    start = (0, tokens, cache, jnp.zeros(len(prompt), bool), jnp.zeros(len(prompt)))
    _, tokens, cache, _, score = lax.while_loop(unfinished, extend, start)
    return tokens, cache, score


empty = jnp.zeros((LAYERS, 2, 2, LIMIT, HEADS, HEAD))
tokens, cache, score = generate(weights, empty, jnp.array([[5, 9, 21], [40, 3, 17]]), sample_key, top_k=8)
print(
    json.dumps(
        {
            "tokens": tokens[0, 3:13].astype(float).tolist(),
            "log_probs": score.tolist(),
            "cache_norm": float(jnp.linalg.norm(cache)),
        }
    )
)
