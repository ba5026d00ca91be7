"""Run by test_plugins.py on each stand-in: checks each program against the CPU, and prints what was done to it."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.compare import assert_equal, on_plain_cpu

import metalsafe
from metalsafe.rewrites.samples import floats, ints

X, N = floats(4, 4), ints(4, 4, below=100)


def definite(x):
    return x @ x.T + jnp.eye(4, dtype=x.dtype)


def sound(x, n):
    """Each part of this needs a rule on jax-metal."""
    looped = lax.scan(lambda c, row: (c + x[row[0], :2], c > 0), x[0, :2], n)
    masked = jnp.log(n == 1), x * (jnp.arange(4) < 2), lax.cond(x[0, 0] > 0, lambda: 1, lambda: 2)
    return looped, masked, lax.population_count(n), jnp.cumsum(x), jnp.fft.fft(x), jnp.linalg.inv(x), x.argmax(), n @ n


PROGRAMS = {
    "sound": sound,
    "callback": lambda x, n: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x + 1),
    "float64": lambda x, n: (x @ x).astype(np.float64) / 3,
    "float8": lambda x, n: x.astype(jnp.float8_e4m3fn),
    "int4": lambda x, n: n.astype(jnp.int4).astype(np.int32),
    "eig": lambda x, n: jnp.abs(jnp.linalg.eigvals(x)).max(),
    "hessenberg": lambda x, n: lax.linalg.hessenberg(x)[0],
    "apply": lambda x, n: x.at[n[0] % 4].apply(jnp.sin),
    "bitwise": lambda x, n: lax.reduce(n, np.int32(0), lax.bitwise_or, (0,)),
    "custom_reduction": lambda x, n: lax.reduce(x, np.float32(-np.inf), jnp.logaddexp, (0,)),
    "custom_window": lambda x, n: lax.reduce_window(x, np.float32(0), jnp.hypot, (2, 2), (1, 1), "VALID"),
    "cumlogsumexp": lambda x, n: lax.cumlogsumexp(x),
    "int8_dot": lambda x, n: lax.dot(n.astype(np.int8), n.astype(np.int8), preferred_element_type=np.int32),
    "wide_scatter": lambda x, n: n.astype(np.int64).at[n[0] % 4].add(1),
    "complex_sort": lambda x, n: jnp.sort(lax.complex(x, x.T)),
    "qr_in_loop": lambda x, n: lax.fori_loop(0, 2, lambda _, y: jnp.abs(jnp.linalg.qr(y)[1]) + 1, x),
    "cholesky_in_cond": lambda x, n: lax.cond(n[0, 0] > 0, jnp.linalg.cholesky, jnp.sin, definite(x)),
    "schur_in_scan": lambda x, n: lax.map(
        lambda y: jnp.sort(jnp.diag(lax.linalg.schur(y)[0])), jnp.stack([definite(x)] * 2)
    ),
    "solve_in_loop": lambda x, n: lax.fori_loop(0, 2, lambda _, y: lax.linalg.triangular_solve(definite(x), y), x),
    "complex_solve": lambda x, n: jnp.linalg.solve(definite(x) + 1j * x, x + 0j),
    "upper_eigh": lambda x, n: lax.linalg.eigh(x, lower=False, symmetrize_input=False)[1],
    "svd_subset": lambda x, n: lax.linalg.svd(x, compute_uv=False, subset_by_index=(0, 4)),
    "complete_qr": lambda x, n: tuple(jnp.linalg.qr(x[:, :2], "complete")),
    "pivoted_qr": lambda x, n: tuple(lax.linalg.qr(x, pivoting=True)),
    "reflectors": lambda x, n: lax.linalg.householder_product(x, x[0]),
    "approximate_top": lambda x, n: lax.approx_max_k(
        jnp.sin(jnp.arange(20_000, dtype=np.float32)).at[::128].set(x[0, 0] + 2 + jnp.arange(157, dtype=np.float32)),
        9,
        recall_target=0.5,
    ),
    "empty": lambda x, n: (jnp.concatenate([x[:0], x]) + x[:, :0] @ x[:0], x[:0]),
}

warnings.simplefilter("ignore", metalsafe.FallbackWarning)
jax.config.update("jax_enable_x64", True)
found = {}
for name, program in PROGRAMS.items():
    assert_equal(jax.jit(program)(X, N), on_plain_cpu(program, X, N), slack=10)
    report = metalsafe.explain(program)(X, N).to_dict()
    found[name] = report | {"rules": [row["rule"] for row in report["rules"]]}
print(json.dumps(found))
