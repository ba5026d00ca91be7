"""The stand-ins for the maintained plugins. A process has one GPU, so each plugin runs this file as a script."""

import importlib.metadata
import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator, python
from support.stand_ins import each_plugin

from metalsafe.emulator import MacWouldCrash, backend, settings, wheels

pytestmark = [pytest.mark.plugins, needs_emulator]

M = np.array([[2, 1], [1, 3]], np.float32)
WHOLE = M.astype(np.int32)
ROWS = np.array([0, 1], np.int32)
TENTH = np.array([0.1])


def in_loop(function):
    return lambda m: lax.fori_loop(0, 2, lambda _, x: jax.jit(function)(x), m)


def with_callback(x):
    jax.debug.print("")
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


PROGRAMS = {
    "network": (lambda m: jnp.tanh(m @ m).argmax(1) + jnp.cumsum(m.at[ROWS].add(m), 0).max(), M),
    "qr": (lambda m: jnp.linalg.qr(m)[0], M),
    "reflectors": (lambda m: lax.linalg.householder_product(m, m[0]), M),
    "eigh": (jnp.linalg.eigvalsh, M),
    "svd": (lambda m: jnp.linalg.svd(m, compute_uv=False), M),
    "eig": (jnp.linalg.eigvals, M),
    "callback": (with_callback, M),
    "int4": (lambda m: m.astype(jnp.int4).astype(np.int32), WHOLE),
    "float8": (lambda m: m.astype(jnp.float8_e4m3fn).astype(np.float32), M),
    "bitwise reduction": (lambda m: lax.reduce(m, np.int32(0), lax.bitwise_or, [0]), WHOLE),
    "custom reduction": (lambda m: lax.reduce(m, np.float32(0), lambda a, b: a + b + a * b, [0]), M),
    "custom window": (lambda m: lax.reduce_window(m, np.float32(0), jnp.hypot, (1, 2), (1, 1), "VALID"), M),
    "custom scatter": (lambda m: m.at[ROWS].apply(jnp.sin), M),
    "int8 matmul": (lambda m: lax.dot(m, m, preferred_element_type=np.int32), M.astype(np.int8)),
    "complex scatter add": (lambda m: m.at[ROWS].add(m), M + 1j),
    "complex scatter multiply": (lambda m: m.at[ROWS].multiply(m), M + 1j),
    "unique complex scatter": (lambda m: m.at[ROWS].multiply(m, unique_indices=True), M + 1j),
    "rng_uniform": (lambda m: lax.rng_uniform(m[0, 1], m[1, 1], (2,)) >= 1, M),
    "complex sort": (jnp.sort, M + 1j),
    "complex convolution": (lambda m: jnp.convolve(m[0], m[1]), M + 1j),
    "qr in a loop": (in_loop(lambda m: abs(jnp.linalg.qr(m)[1])), M),
    "eigh in a loop": (in_loop(lambda m: m + jnp.linalg.eigvalsh(m)), M),
    "cholesky in a cond": (lambda m: lax.cond(m[0, 0] > 0, jnp.linalg.cholesky, jnp.negative, m), M),
    "triangular solve in a loop": (in_loop(lambda m: lax.linalg.triangular_solve(m, m + 1)), M),
    "complex cholesky": (jnp.linalg.cholesky, M + 0j),
    "empty": (lambda m: m[:0], M),
}
PROGRAMS_WITH_X64 = {
    "python scalar": (lambda m: m * 0.1, M),
    "float64 argument": (jnp.sin, TENTH),
    "float64 inside": (lambda m: jnp.sin(m.astype(np.float64)).astype(np.float32), M),
    "int64 scatter": (lambda m: m.at[ROWS].add(m), M.astype(np.int64)),
}
TRANSFERS = {
    "float64 from the host": lambda: jax.device_put(TENTH),
    "float64 from the cpu": lambda: jax.device_put(jax.device_put(TENTH, jax.devices("cpu")[0]), jax.devices()[0]),
}

FLOAT64 = ["float64 argument", "float64 inside"]
EXPECTED = {
    "jax-mps": {
        "refused": ["eig", "callback", "int4", "float8", *FLOAT64, *TRANSFERS],
        "refused as it runs": [
            "reflectors",
            "bitwise reduction",
            "custom reduction",
            "custom window",
            "custom scatter",
        ],
    },
    "metaljax": {"refused": FLOAT64, "differs": list(TRANSFERS)},
    "jax-graft": {
        "refused": ["eig", "int4", "int8 matmul", "complex scatter multiply", "rng_uniform", *FLOAT64, "int64 scatter"],
    },
    "applejax": {
        "refused": ["callback", *FLOAT64],
        "refused as it runs": [
            *["complex convolution", "qr in a loop", "eigh in a loop", "cholesky in a cond", "complex cholesky"],
            "empty",
        ],
        "crashes": ["complex sort"],
    },
}


def outcome(prepare, expected, tolerance):
    """`prepare` gives the function that computes."""
    refused = "refused"
    try:
        compute = prepare()
        refused = "refused as it runs"
        result = compute()
    except MacWouldCrash:
        return "crashes"
    except Exception as error:
        known = ("does not support", "not found for platform", "not supported on", "only implemented on the CPU")
        return refused if any(text in str(error) for text in known) else repr(error)
    assert backend.holds(result)
    return "right" if np.allclose(result, expected, rtol=tolerance, atol=0) else "differs"


def compiled(function, argument):
    return partial(jax.jit(function).lower(argument).compile(), argument)


def outcomes():
    for programs, x64 in [(PROGRAMS, False), (PROGRAMS_WITH_X64, True)]:
        for name, (function, argument) in programs.items():
            with backend.enable_x64(x64):
                with jax.default_device(jax.devices("cpu")[0]):
                    expected = jax.jit(function)(argument)
                yield name, outcome(partial(compiled, function, argument), expected, 1e-5)
    for name, transfer in TRANSFERS.items():
        with backend.enable_x64(True):
            yield name, outcome(lambda transfer=transfer: transfer().block_until_ready, TENTH, 0)


@each_plugin
def test_a_stand_in_has_its_plugins_name_and_gaps(plugin, tmp_path):
    wheels.python_side(plugin)  # now, since the child will find neither qemu nor pip
    run = python("-m", "metalsafe.emulator", "--plugin", plugin, __file__, plugin, cwd=tmp_path, PATH="")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout.splitlines()[-1])
    platform = {"metaljax": "metal", "jax-graft": "mtl"}.get(plugin, "mps")
    version = settings.choose(plugin, None, "values", None).version
    assert report == {"platform": platform, "version": version, "in child": version, "failures": EXPECTED[plugin]}


if __name__ == "__main__":
    failures = {}
    for name, result in outcomes():
        if result != "right":
            failures.setdefault(result, []).append(name)
    ask = f"import importlib.metadata as m; print(m.version({sys.argv[1]!r}))"
    facts = {
        "platform": jax.default_backend(),
        "version": importlib.metadata.version(sys.argv[1]),
        "in child": subprocess.check_output([sys.executable, "-c", ask], text=True).strip(),
    }
    print(json.dumps(facts | {"failures": failures}))
