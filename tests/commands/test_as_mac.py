"""A newcomer's first commands with the emulator passing as a Mac, so that they take the branches that a Mac takes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.children import environment, needs_emulator, write_script

pytestmark = needs_emulator
ROOT = Path(__file__).parents[2]


@pytest.fixture
def as_mac(tmp_path):
    def run(*command):
        variables = environment(tmp_path, METALSAFE_EMULATOR_MACHINE="")  # so that it measures, in real time
        command = [ROOT / ".ci" / "as-mac" / "run", *command]
        child = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert child.returncode == 0, child.stdout + child.stderr
        return child

    return run


def test_the_demo_shows_the_defect_and_then_its_cure_on_the_gpu(as_mac, tmp_path):
    for folder in ("scripts", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "scripts" / "setup").write_text("#!/bin/sh\n")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (site := tmp_path / "examples" / "log_of_mask.py").write_text(site.read_text() + _SAY_WHERE)
    demo = as_mac(tmp_path / "scripts" / "demo")
    notice, *rest = demo.stdout.splitlines()
    assert "quit unexpectedly" in notice and "jax#25935" in demo.stderr and "Metal device set to" in demo.stderr
    assert (rest[1], rest[-2:], len(rest)) == (
        "It failed, with exit status 1.",
        ["[  0. -inf   0.]", "0 on the CPU"],
        6,
    )


_SAY_WHERE = "import metalsafe; print(metalsafe.stats()['cpu_segments'], 'on the CPU')\n"


def test_the_doctor_finds_no_problem(as_mac):
    findings = json.loads(as_mac(sys.executable, "-m", "metalsafe", "doctor", "--json").stdout)["findings"]
    assert {finding["status"] for finding in findings} == {"ok"}
    details = {finding["check"]: finding["detail"] for finding in findings}
    assert (details["system"], details["gpu"]) == ("macOS 15.5", "a small program ran on METAL")


def test_the_selftest_warns_of_the_crash_dialog_and_measures(as_mac, tmp_path):
    selftest = as_mac(sys.executable, "-m", "metalsafe", "selftest", "-k", "^log_of_mask_as_where$")
    assert "Python quit unexpectedly" in selftest.stderr.splitlines()[0]
    found = json.loads((tmp_path / "metalsafe-selftest.json").read_text())
    assert (found["machine"]["emulated"], found["machine"]["paravirtual"]) == (False, False)
    assert [(row["bare"], row["cured"]) for row in found["rules"]] == [("crash", "right")]
    assert found["figures"]["gpu_flops"] > 0


def test_a_script_is_placed_by_real_time_and_keeps_its_output(as_mac, tmp_path):
    source = """
        import jax, jax.numpy as jnp
        x = jnp.eye(600)
        print(jax.jit(lambda x: jnp.cos(x @ x))(x).sum().round(), jnp.log(x == 1).max(), jax.default_backend())
    """
    run = as_mac(sys.executable, "-m", "metalsafe", "run", "--compare", write_script(tmp_path, source))
    assert run.stdout.splitlines()[:2] == ["359724.0 0.0 cpu", "359724.0 0.0 METAL"]
    assert "of the CPU's time" in run.stdout and "stand-in" not in run.stdout and "Warning" not in run.stderr
    assert list(tmp_path.glob("store/**/rates.json"))
