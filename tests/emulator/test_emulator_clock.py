"""The invented machines, and the count of work that they and the summary share."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import metalsafe_command, needs_emulator, write_script

from metalsafe.emulator import clock, device

pytestmark = [pytest.mark.engine, needs_emulator]
MATRIX = np.eye(30, dtype=np.float32)
SQUARE = jax.jit(lambda x: x @ x)


def on_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.block_until_ready(jax.jit(function)(*arguments))


@pytest.mark.parametrize("virtual", [False, True])
def test_each_side_takes_its_own_time_and_only_inside_the_block(monkeypatch, virtual):
    monkeypatch.setattr(clock, "machine", None)
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(sleep=(sleeps := []).append))
    machine = clock.Machine(gpu=clock.Speeds(compile=0.01, call=0.05), cpu=clock.Speeds(call=0.002))
    negate = jax.jit(lambda x: -x)
    with clock.running(machine, virtual=virtual) as charged:
        negate(MATRIX).block_until_ready()
        np.testing.assert_array_equal(negate(MATRIX), -MATRIX)
        on_cpu(negate, MATRIX)
    negate(MATRIX).block_until_ready()
    assert charged == pytest.approx({"gpu": 0.11, "cpu": 0.002})
    assert sum(sleeps) == pytest.approx(0 if virtual else 0.112, abs=1e-3)


def test_a_machine_with_stated_rates_is_not_measured_and_a_child_inherits_it(tmp_path):
    source = "import jax, metalsafe; jax.jit(jax.lax.sin)(1.0); print(metalsafe.stats()['choices'][0]['basis'])"
    script = write_script(tmp_path, f"import subprocess, sys; subprocess.run([sys.executable, '-c', {source!r}])")
    options = ["run", "--emulate", "--depth=nothing"]
    run = metalsafe_command(*options, "--machine", "Quick-GPU", script, cwd=tmp_path, METALSAFE_EMULATOR_MACHINE="")
    assert run.stdout == "measured\n", run.stderr
    assert not list(tmp_path.glob("store/**/rates.json"))
    refused = metalsafe_command(*options, "--machine", "M2", script, cwd=tmp_path)
    assert refused.returncode == 2 and "'M2' is not valid as machine: use one of slow_to_start" in refused.stderr


@pytest.mark.parametrize(
    ("speeds", "function", "seconds"),
    [
        ({"trip": 1e-5}, lambda x: lax.while_loop(lambda y: y[0, 0] < 1000, lambda y: 2 * y, x), 10e-5),
        ({"flops": 1e9}, lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x), 2 * 30**3 / 1e9),
        ({"flops": 1e9}, lambda x: jnp.stack([x] * 4) @ jnp.stack([x[:, :5]] * 4), 2 * 4 * 30 * 30 * 5 / 1e9),
        ({"flops": 1e9}, lambda x: jnp.convolve(x[0], x[1, :3], "valid"), 2 * 28 * 3 / 1e9),
        ({"flops": 1e9}, lambda x: SQUARE(SQUARE(x)), 2 * 2 * 30**3 / 1e9),
        ({"elements": 1e6}, lambda x: jnp.sin(jnp.cos(x)), 2 * 900 / 1e6),
        ({"lapack": 1e6}, lambda x: jnp.linalg.cholesky(x), 30**3 / 3 / 1e6),
        ({"call": 1e-3}, lambda x: jax.pure_callback(np.negative, x, x), 1e-3),
    ],
)
def test_what_a_program_is_charged(speeds, function, seconds, monkeypatch):
    expected = on_cpu(function, MATRIX)
    monkeypatch.setattr(clock, "machine", clock.Machine(clock.Speeds(), clock.Speeds(**speeds)))
    before = clock.charged["cpu"]
    np.testing.assert_array_equal(on_cpu(lambda x: function(x), MATRIX), expected)
    assert clock.charged["cpu"] - before == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("function", "cubes"),
    [
        (jnp.linalg.cholesky, 1 / 3),
        (lambda x: jnp.linalg.cholesky(x) + jnp.linalg.cholesky(2 * x), 2 / 3),
        (lambda x: jnp.linalg.cholesky(jnp.stack([x] * 3) + 0j), 4),
        (lambda x: jnp.linalg.solve(x, x), 2 / 3 + 2),
        (jnp.linalg.qr, 8 / 3),
        (jnp.linalg.eigh, 9),
        (jnp.linalg.eig, 25),
        (jnp.linalg.svd, 26),
    ],
)
def test_the_summary_counts_lapacks_work(function, cubes):
    with jax.default_device(jax.devices("cpu")[0]):
        jax.jit(lambda x: function(x)).lower(jax.ShapeDtypeStruct((2000, 2000), np.float32)).compile()
    assert device.compilations[-1].flops == pytest.approx(cubes * 2000**3, rel=0.02)
