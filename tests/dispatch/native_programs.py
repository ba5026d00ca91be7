"""Run by test_plugins.py on each stand-in: prints the custom calls that the plugin gets for programs without a gap.

It fails unless they are the same with and without metalsafe, and the values are the CPU's both ways.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.compare import assert_equal, on_plain_cpu

import metalsafe
from metalsafe.emulator import device
from metalsafe.rewrites.samples import floats

PLUGIN = sys.argv[1]
X = floats(4, 64)
if PLUGIN == "jax-mps":
    from jax_plugins.mps import ops

    gelu, attention = ops.gelu, ops.sdpa
else:
    gelu, attention = jax.nn.gelu, jax.nn.dot_product_attention


def factorizations(x):
    square = x @ x.T + jnp.eye(4)
    tall = jnp.linalg.qr(x.T), jnp.linalg.svd(x.T, full_matrices=False)[1], jnp.linalg.svd(x, compute_uv=False)
    return (
        jax.tree.leaves(tall),
        jnp.linalg.eigvalsh(square),
        jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(square), True), x),
    )


def network(x):
    def loss(x):
        heads = gelu(x).reshape(1, 4, 4, 16)
        both = [attention(heads, heads, heads, is_causal=causal) for causal in (False, True)]
        return jax.nn.sigmoid(sum(both)).sum()

    return jax.value_and_grad(loss)(x)


PROGRAMS = {
    "factorizations": factorizations,
    "orthogonal": lambda x: jax.nn.initializers.orthogonal()(jax.random.key(0), (4, 4)) @ x,
    "network": network,
    "functions": lambda x: (jnp.sinh(x), jnp.arctan(x), lax.erf(x), jnp.fft.irfft(jnp.fft.rfft(x))),
    "in_scan": lambda x: lax.scan(lambda c, row: (gelu(c + row), lax.erf(c)), x[0], x),
}
if PLUGIN in ("metaljax", "jax-graft"):
    PROGRAMS["solves"] = lambda x: (
        jnp.linalg.solve(x[:, :4] + 4 * jnp.eye(4), x),
        lax.linalg.tridiagonal_solve(x[0, :4].at[0].set(0), x[1, :4] + 9, x[2, :4].at[3].set(0), x),
    )
if PLUGIN in ("metaljax", "applejax"):
    PROGRAMS["general"] = lambda x: (jnp.linalg.eigvals(x[:, :4]), lax.linalg.schur(x[:, :4]))
if PLUGIN == "metaljax":
    PROGRAMS["reductions"] = lambda x: (lax.linalg.hessenberg(x[:, :4]), lax.linalg.tridiagonal(x[:, :4]))
if PLUGIN == "jax-mps":

    def fused(x):
        normed = ops.layer_norm(ops.rms_norm(x, x[0]), x[1], x[2])
        return (ops.rope(normed, dims=32, offset=3) * ops.rope(x, dims=32, offset=3, traditional=True)).sum()

    def quantized(x):
        weights = ops.quantize(x)
        return ops.quantized_matmul(x, *weights), ops.dequantize(*weights)

    PROGRAMS |= {"fused": jax.value_and_grad(fused), "quantized": quantized}


def run(jit, program):
    start = len(device.compilations)
    result = jit(lambda x: program(x))(X)
    return result, {call for compiled in device.compilations[start:] for call in compiled.custom_calls}


targets = set()
for name, program in PROGRAMS.items():
    (bare, expected), (ours, calls) = run(jax.jit, program), run(metalsafe.jit, program)
    assert calls == expected, (name, calls - expected, expected - calls)
    # This comes last, since the CPU can run a traditional rope only once metalsafe has met one.
    on_cpu = on_plain_cpu(program, X)
    assert_equal(bare, on_cpu, slack=10)
    assert_equal(ours, on_cpu, slack=10)
    targets |= {call.split()[0] for call in calls}
assert metalsafe.stats()["cpu_segments"] == 0

if PLUGIN == "jax-mps":
    for name in ("fused", "quantized", "network", "orthogonal"):
        assert_equal(metalsafe.jit(metalsafe.on_cpu(PROGRAMS[name]))(X), jax.jit(PROGRAMS[name])(X), slack=10)
    assert metalsafe.stats()["cpu_segments"] == 4
    with jax.enable_x64(True):
        assert_equal(metalsafe.jit(factorizations)(np.float64(X)), on_plain_cpu(factorizations, np.float64(X)))
    with jax.enable_x64(True), metalsafe.configure(float64="float32"):
        _, calls = run(metalsafe.jit, lambda x: jnp.linalg.qr(gelu(x.astype(np.float64)))[1].astype(x.dtype))
    assert {call.split()[0] for call in calls} == {"mps.qr", "mps.gelu"}
print(json.dumps(sorted(targets)))
