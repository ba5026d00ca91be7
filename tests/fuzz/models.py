"""Compiles whole models at their real sizes for the emulated GPU, without running them.

For each it prints the rules of size that fire, and what is left to the CPU. The exit status is 1 after any fault.
"""

import argparse
import functools
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import metalsafe
from metalsafe.emulator import MacWouldCrash, device
from metalsafe.errors import first_line
from metalsafe.rewrites.rules.library import RULES


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def training_step(loss):
    def step(weights, *batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return value, jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients)

    return step


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def gpt2(batch=32, length=1024, width=768, heads=12, words=50_257):
    def loss(weights, tokens):
        x = weights["words"][tokens] + weights["places"]
        for mix, out, up, down in weights["layers"]:
            q, k, v = (y.reshape(batch, length, heads, -1) for y in jnp.split(normalized(x, -1) @ mix, 3, -1))
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out
            x += jax.nn.gelu(normalized(x, -1) @ up) @ down
        scores = jax.nn.log_softmax(normalized(x, -1) @ weights["words"].T)
        return -jnp.take_along_axis(scores[:, :-1], tokens[:, 1:, None], -1).mean()

    layer = shaped(width, 3 * width), shaped(width, width), shaped(width, 4 * width), shaped(4 * width, width)
    weights = {"words": shaped(words, width), "places": shaped(length, width), "layers": [layer] * 12}
    return training_step(loss), weights, shaped(batch, length, dtype=np.int32)


def convolved(x, w, stride=1):
    space = "HWD"[: x.ndim - 2]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    return lax.conv_general_dilated(x, w, [stride] * len(space), "SAME", dimension_numbers=layout)


def resnet50(batch=256):
    blocks, strides, channels = [], [], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for i in range(count):
            sizes = [(1, channels, width), (3, width, width), (1, width, 4 * width), (1, channels, 4 * width)]
            blocks.append([shaped(side, side, *features) for side, *features in sizes[: 3 if i else 4]])
            strides.append(2 if width > 64 and not i else 1)
            channels = 4 * width

    def layer(x, w, stride=1):
        return normalized(convolved(x, w, stride), (0, 1, 2))

    def loss(weights, images, labels):
        first, blocks, last = weights
        x = lax.reduce_window(
            jax.nn.relu(layer(images, first, 2)), -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
        )
        for (narrow, middle, wide, *shortcut), stride in zip(blocks, strides):
            y = layer(jax.nn.relu(layer(jax.nn.relu(layer(x, narrow)), middle, stride)), wide)
            x = jax.nn.relu(y + (layer(x, shortcut[0], stride) if shortcut else x))
        return -jnp.take_along_axis(jax.nn.log_softmax(x.mean((1, 2)) @ last), labels[:, None], 1).mean()

    weights = shaped(7, 7, 3, 64), blocks, shaped(2048, 1000)
    return training_step(loss), weights, shaped(batch, 224, 224, 3), shaped(batch, dtype=np.int32)


def unet(batch=4, side=160, widths=(32, 64, 128, 256)):
    def layers(x, kernels):
        return functools.reduce(lambda x, w: jax.nn.relu(normalized(convolved(x, w), (1, 2, 3))), kernels, x)

    def loss(weights, volumes, labels):
        (*down, bottom), up, last = weights
        x, skipped, window = volumes, [], (1, 2, 2, 2, 1)
        for kernels in down:
            skipped.append(layers(x, kernels))
            x = lax.reduce_window(skipped[-1], -np.inf, lax.max, window, window, "VALID")
        x = layers(x, bottom)
        for grow, *kernels in up:
            x = lax.conv_transpose(x, grow, (2, 2, 2), "VALID")
            x = layers(jnp.concatenate([x, skipped.pop()], -1), kernels)
        return -(jax.nn.one_hot(labels, 4) * jax.nn.log_softmax(convolved(x, last))).mean()

    def kernel(size, *features):
        return shaped(size, size, size, *features)

    down = [(kernel(3, old, new), kernel(3, new, new)) for old, new in zip((1, *widths), widths)]
    up = [(kernel(2, 2 * n, n), kernel(3, 2 * n, n), kernel(3, n, n)) for n in widths[-2::-1]]
    volume = batch, side, side, side
    weights = down, up, kernel(1, widths[0], 4)
    return training_step(loss), weights, shaped(*volume, 1), shaped(*volume, dtype=np.int32)


def covariance(scales, x):
    return jnp.exp(-jnp.square((x[:, None] - x) / scales).sum(-1)) + 0.1 * jnp.eye(len(x))


def gaussian_process_by_cholesky(points=40_000):
    def loss(scales, x, y):
        factor = jnp.linalg.cholesky(covariance(scales, x))
        return y @ jax.scipy.linalg.cho_solve((factor, True), y) / 2 + jnp.log(jnp.diag(factor)).sum()

    return training_step(loss), shaped(3), shaped(points, 3), shaped(points)


def gaussian_process_by_iteration(points=40_000):
    def loss(scales, x, y):
        matrix = covariance(scales, x)
        return (y * jax.scipy.sparse.linalg.cg(lambda v: matrix @ v, y, maxiter=100)[0]).sum()

    return training_step(loss), shaped(3), shaped(points, 3), shaped(points, 16)


def circuit(qubits=24):
    flip = np.eye(4, dtype=np.complex64)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)

    def applied(state, gate, *wires):
        count = len(wires)
        return jnp.moveaxis(jnp.tensordot(gate, state, ([*range(count, 2 * count)], wires)), range(count), wires)

    def layer(state, angles):
        for wire, angle in enumerate(angles):
            cosine, sine = jnp.cos(angle), -1j * jnp.sin(angle)
            state = applied(state, jnp.array([[cosine, sine], [sine, cosine]]), wire)
        return functools.reduce(
            lambda state, wire: applied(state, flip, wire, wire + 1), range(qubits - 1), state
        ), None

    def probabilities(angles):
        start = jnp.zeros((2,) * qubits, np.complex64).at[(0,) * qubits].set(1)
        return jnp.square(abs(lax.scan(layer, start, angles)[0].T)).sum(range(4, qubits))

    return probabilities, shaped(4, qubits)


MODELS = {
    model.__name__: model
    for model in (gpt2, resnet50, unet, gaussian_process_by_cholesky, gaussian_process_by_iteration, circuit)
}


def compiles(name: str) -> bool:
    (function, *shapes), start, fault = MODELS[name](), time.monotonic(), ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            metalsafe.jit(function).lower(*shapes).compile()
        except (Exception, MacWouldCrash) as error:
            fault = f"{type(error).__name__}: {first_line(error)}"
    report = metalsafe.explain(function)(*shapes).to_dict()
    rules = sorted({row["rule"] for row in report["rules"] if "pytorch" in RULES[row["rule"]].defect.source})
    reasons = {item.message.reason for item in caught if isinstance(item.message, metalsafe.FallbackWarning)}
    print(f"{name}: {fault or 'compiles'} ({time.monotonic() - start:.0f} s), {report['gpu_share']:.1%} on the GPU")
    print(*(f"  {line}" for line in [f"rules: {', '.join(rules)}", *sorted(reasons)]), sep="\n", flush=True)
    return not fault and not any("bug in metalsafe" in reason for reason in reasons)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fuzz.models", description=__doc__)
    parser.add_argument("--only", action="append", choices=MODELS)
    parser.add_argument("--macos", type=int, default=15)
    options = parser.parse_args()
    device.install(macos=options.macos, depth="compile")
    jax.config.update("jax_disable_most_optimizations", True)
    metalsafe.configure(placement="gpu", guard="off", fallback="warn")
    sys.exit(not all([compiles(name) for name in options.only or MODELS]))  # noqa: C419 (it tries them all)
