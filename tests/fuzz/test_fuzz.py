"""A quick round of random programs, and checks of the tool that runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.children import ON_A_MAC

import metalsafe
from fuzz.generator import generate
from fuzz.judge import judge
from fuzz.noise import Noisy
from fuzz.program import Function, Program, Step, Variable
from fuzz.shrinker import shrink

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="a fault would kill the process on a real GPU")


@pytest.mark.parametrize(
    ("count", "options"),
    [(20, "--seed=14 --macos=14"), (20, "--seed=15 --split"), (8, "--sizes=large --macos=14")],
)
def test_a_round_of_random_programs(count, options):
    command = [sys.executable, "-m", "fuzz", f"--count={count}", *options.split()]
    environment = {name: value for name, value in os.environ.items() if name != "METALSAFE_EMULATOR"}
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) right", run.stdout)[1]) >= count - 3, run.stdout


def test_a_seed_gives_one_program():
    assert generate(1, 2).source() == generate(1, 2).source() != generate(1, 3).source()


def vectors(count):
    return [Variable(f"v{number}", (3,), "float32") for number in range(count)]


@pytest.fixture
def without_nan_rules():
    with metalsafe.configure(disable="nan", guard="off"):  # as the search runs, since the guard would mend the fault
        yield


def test_a_planted_fault_is_found_and_shrunk(without_nan_rules):
    v = vectors(8)
    body = Function("f0", (v[3],), (Step((v[4],), "jnp.maximum(v3, v1)"), Step((v[5],), "v4 * 2")), (v[5],))
    steps = (
        Step((v[2],), "jnp.sqrt(v0)"),
        Step((v[6],), "lax.fori_loop(0, 2, lambda i, x: f0(x), v2)", (body,)),
        Step((v[7],), "jnp.cos(v6) + v1"),
    )
    data = {v[0]: "np.array([4, -1, 9], jnp.float32)", v[1]: "np.array([0.5, 7, 2], jnp.float32)"}
    program = Program(data, steps, (v[2], v[7]))
    assert judge(program).kind == "wrong"

    small = shrink(program, lambda candidate: judge(candidate).kind == "wrong")
    texts = [step.text for step in small.main.walk()]
    assert "jnp.maximum(v3, v1)" in texts
    assert len(texts) <= 3, small.source()
    assert "nan" in small.source().partition("arguments")[2]


def test_a_fallback_is_counted_every_time():
    x, y = vectors(2)
    program = Program({x: "np.ones(3, jnp.float32)"}, (Step((y,), "jnp.linalg.eigvalsh(jnp.diag(v0))"),), (y,))
    for _ in range(2):
        outcome = judge(program)
        assert outcome.kind == "right"
        assert [reason.partition(":")[0] for reason in outcome.fallbacks] == ["eigh"]


def test_noise_moves_only_what_rounding_decides():
    def function(x):
        return jax.numpy.floor(jax.numpy.sqrt(x)), jax.numpy.floor(x)

    x = np.array([9, 10], np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        runs = np.array([Noisy(seed).run(jax.make_jaxpr(function)(x), [x]) for seed in range(16)])
    assert (runs != runs[0]).any(0).tolist() == [[True, False], [False, False]]
