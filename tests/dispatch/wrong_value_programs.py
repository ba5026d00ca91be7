"""Run by test_plugins.py on a stand-in: prints which programs the bare plugin gets wrong, and what cures each.

It fails unless metalsafe gives the CPU's values for all.
"""

import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.compare import assert_equal, on_plain_cpu

import metalsafe
from metalsafe.rewrites.algorithms.formulas import bits_of
from metalsafe.rewrites.samples import array, floats, ints

X, BEYOND = floats(3, 4), array([1, 4, -9], np.int32)
NAN = array([1, np.nan, 3, 2])
SUBNORMAL = array([1e-39, -3e-40, 1.5, np.inf])
WINDOWS = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))


def top_two(x):
    return jnp.sort(x, descending=True)[:, :2].mean()


def with_x64(x):
    return jnp.where(x > 0, x * np.pi, 0.1)


PROGRAMS = {
    "dropped set": (lambda x, i: x.at[:, i].set(9.0, mode="drop"), X, BEYOND),
    "dropped in vmap": (jax.vmap(lambda row, i: row.at[i].set(9.0)), X, BEYOND),
    "dropped maximum": (lambda x, i: x.at[:, i].max(9.0), X, BEYOND),
    "dropped window": (lambda x, i: lax.scatter_mul(x, i, floats(2, 2, 2), WINDOWS), X, np.int8([[0, 3], [1, 1]])),
    "padded segments": (lambda x, i: jax.ops.segment_sum(x, i, 3), X, BEYOND),
    "descending sort": (jax.grad(top_two), X),
    "reversed updates": (lambda x: x.at[np.array([2, 0, 1])].add(x[:, ::-1]), X),
    "reversed": (lambda x: x[::-1] * 2, X),
    "further keys": (lambda n, x: jnp.lexsort((x, n)), ints(9, below=2), floats(9)),
    "integer product": (jnp.matmul, ints(6, 6, below=2**14), ints(6, 6, below=2**13)),
    "quotient": (lambda n: n // 3, array([2**31 - 1, -50000003], np.int32)),
    "wider product": (lambda x: jnp.matmul(x, x.T, preferred_element_type=np.float32), X.astype(jnp.bfloat16)),
    "failed cholesky": (jnp.linalg.cholesky, array([[1, 2], [2, 1]])),
    "singular solve": (jax.scipy.linalg.solve_triangular, array([[0, 1], [0, 2]]), array([3, 4])),
    "no pivots": (lax.linalg.tridiagonal_solve, *array([[0, 1, 2], [0, 3, 1], [2, 1, 0]]), floats(3, 2)),
    "remainder": (lax.rem, array([1e9, 5]), array([0.3, np.inf])),
    "round": (lax.round, array([0.49999997, 0.5])),
    "infinite part": (lambda x, y: jnp.conj(lax.complex(x, y)).real, floats(4), SUBNORMAL),
    "complex pole": (lambda z: jnp.log(z).real, np.complex64([np.inf, 2])),
    "spacing": (lambda x: bits_of(jnp.spacing(x)), array([0, -1e-38, 1])),
    "subnormal signs": (lambda x: (bits_of(-x), bits_of(abs(x))), SUBNORMAL),
    "subnormal cast": (lambda n: bits_of(n.view(np.float32).astype(jnp.bfloat16)), SUBNORMAL.view(np.uint32)),
    "subnormal argument": (
        lambda x, n: bits_of(jnp.concatenate([x, x])[n].astype(jnp.bfloat16)),
        SUBNORMAL,
        np.arange(2),
    ),
    "round trip": (lambda x: x - x.astype(np.float16).astype(np.float32), 1000 * X),
    "unsigned shift": (lambda n: lax.shift_right_arithmetic(n, np.uint32(3)), array([2**31], np.uint32)),
    "total order": (lambda x: jnp.searchsorted(jnp.sort(x), x), NAN),
    "argmax": (jnp.argmax, NAN),
    "cummax": (lax.cummax, NAN),
    "top_k": (lambda x: lax.top_k(x, 2), NAN),
    "sign": (jnp.sign, NAN),
    "maximum": (lambda x: (x.max(), jax.nn.relu(x)), NAN),
    "float64 constant": (with_x64, X),
}
if sys.argv[1] in ("jax-graft", "applejax"):
    del PROGRAMS["singular solve"]  # the stand-in's is XLA's own, where the plugin calls a library


def is_wrong(result, expected):
    try:
        assert_equal(result, expected, slack=10)
    except AssertionError:
        return True
    return False


warnings.simplefilter("ignore", metalsafe.FallbackWarning)
metalsafe.disable()
expected, wrong, cures = {}, [], {}
for name, (program, *arguments) in PROGRAMS.items():
    with jax.enable_x64(program is with_x64):
        expected[name] = on_plain_cpu(program, *arguments)
        try:
            wrong += [name] * is_wrong(jax.jit(program)(*arguments), expected[name])
        except jax.errors.JaxRuntimeError as error:
            assert "does not support" in str(error), error
metalsafe.enable()
for name, (program, *arguments) in PROGRAMS.items():
    with jax.enable_x64(program is with_x64):
        assert not is_wrong(jax.jit(program)(*arguments), expected[name]), name
        report = metalsafe.explain(program)(*arguments).to_dict()
    cures[name] = sorted(row["rule"] for row in report["rules"]) + ["CPU"] * bool(report["fallbacks"])
print(json.dumps({"wrong": wrong, "cures": {name: " ".join(cure) for name, cure in cures.items() if cure}}))
