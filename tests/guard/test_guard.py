"""The guard, against defects that the emulator invents."""

import json
import os
import signal
import sys

import pytest
from forks import Forked
from support.children import metalsafe_command, needs_emulator, run_on_gpu, write_script

pytestmark = [pytest.mark.engine, needs_emulator]
SCRIPT = """
    import json
    import jax, jax.numpy as jnp, numpy as np, metalsafe
    from metalsafe.emulator import device

    x = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32) / 3
    secret = np.full((8, 8), 0.123456, np.float32)
    calls = []

    def straight(x):
        return (jnp.sin(x @ x + secret) @ x) @ x

    def small(x):  # each step of a search that crashes costs the start of a child
        return jnp.sin(x @ x)

    def other(x):
        return jnp.sin(x) @ x

    def looped(x):
        jax.debug.callback(lambda: calls.append(1))
        return jax.lax.scan(lambda c, row: (jnp.sin(c @ x) + row, None), x, x)[0] @ x

    right = []
    for name in NAMES:
        jitted = jax.jit(globals()[name])
        results = [np.asarray(jitted(x)) for _ in range(2)]
        gpu = "".join(program.mps for program in device.compilations)
        count = len(calls)
        with jax.default_device(jax.devices("cpu")[0]):
            right.append(all(np.allclose(result, jitted(x), atol=1e-5) for result in results))
    moved = [fallback["operation"] for fallback in metalsafe.stats()["fallbacks"]]
    print(json.dumps({"right": all(right), "products": gpu.count('"mps.matmul"'), "moved": moved, "calls": count}))
"""


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def run(folder, fault, *names, **variables):
    faults = dict([fault.split("=")]) if fault else {}
    return Forked(folder, SCRIPT.replace("NAMES", repr(names or ["straight"])), faults=faults, **variables).wait()


@pytest.mark.parametrize(("fault", "text"), [("reject", "failed to legalize"), ("reject_running", "execution failed")])
def test_a_refusal_is_narrowed_and_never_reaches_the_user(tmp_path, fault, text):
    for _ in range(2):
        done = run(tmp_path, f"mps.sin={fault}", "straight", "looped")
        assert done.result["right"] and done.result["moved"] == ["sin", "sin"], done.stderr
        assert done.result["products"] >= 3
        assert done.result["calls"] == 2 and text in done.stderr


@pytest.mark.parametrize("variables", [{"METALSAFE_GUARD": "off"}, {"METALSAFE_FALLBACK": "error"}])
@pytest.mark.slow
def test_a_refusal_is_an_error_for_those_who_ask(tmp_path, variables):
    done = run(tmp_path, "mps.sin=reject", **variables)
    assert done.returncode == 1
    assert "failed to legalize" in done.stderr


@pytest.mark.parametrize("fault", [slow("abort"), "abort_running"])
def test_remember_crashes_once_and_then_spares_other_programs_too(tmp_path, fault):
    assert run(tmp_path, f"mps.sin={fault}", "small").returncode == -signal.SIGABRT
    second = run(tmp_path, f"mps.sin={fault}", "small", "other")
    assert (second.result["right"], second.result["moved"]) == (True, ["sin", "sin"]), second.stderr
    assert second.result["products"] >= 2
    assert "crashed (SIGABRT)" in second.stderr and second.stderr.count("`metalsafe forget` ends it now") == 1
    assert metalsafe_command("forget", cwd=tmp_path).returncode == 0
    assert run(tmp_path, None, "small").result["moved"] == []


@pytest.mark.slow
def test_a_killed_hang_is_found_by_the_next_run(tmp_path):
    script = SCRIPT.replace("NAMES", "['small']")
    hanging = Forked(tmp_path, script, faults={"mps.sin": "hang_running"})
    hanging.wait_for_mark("run")
    assert hanging.stop(signal.SIGKILL).returncode == -signal.SIGKILL
    done = run(tmp_path, "mps.sin=hang_running", "small", METALSAFE_PROBE_TIMEOUT="2")
    assert (done.result["right"], done.result["moved"]) == (True, ["sin"]), done.stderr


@pytest.mark.parametrize("fault", ["wrong", *map(slow, ["reject", "reject_running", "abort", "hang"])])
def test_only_the_fault_moves_with_a_script_and_probe_never_crashes(tmp_path, fault):
    limit = {"METALSAFE_PROBE_TIMEOUT": "3"} if fault == "hang" else {}
    done = run(tmp_path, f"mps.sin={fault}", METALSAFE_GUARD="remember" if fault == "wrong" else "probe", **limit)
    assert (done.result["right"], done.result["moved"]) == (True, ["sin"]), done.stderr
    assert done.result["products"] >= 3
    (reproducer,) = tmp_path.glob("store/**/reproducers/*.py")
    text = reproducer.read_text()
    assert str(reproducer) in done.stderr
    assert "sin_p" in text and not any(
        private in text for private in ("0.1234", "secret", str(tmp_path), "dot_general")
    )
    if fault == "wrong":
        assert "did not show" in Forked(tmp_path, text, plain=True).wait().stdout
        assert "Mismatched" in run_on_gpu(reproducer, "--plain", "--fault=mps.sin=wrong", cwd=tmp_path).stderr


@pytest.mark.slow
def test_probe_looks_inside_loops_and_fires_no_callback_twice(tmp_path):
    done = run(tmp_path, "mps.sin=wrong", "looped", METALSAFE_GUARD="probe")
    assert (done.result["right"], done.result["moved"], done.result["calls"]) == (True, ["sin"], 2), done.stderr


@pytest.mark.slow
def test_an_unusable_store_gives_one_warning(tmp_path):
    (tmp_path / "store").write_text("a file, where a folder should be")
    done = run(tmp_path, "mps.sin=reject", "straight", "looped")
    assert done.result["right"]
    assert done.stderr.count("goes on without") == 1, done.stderr


@pytest.mark.slow
def test_a_failed_cure_is_replaced_by_the_cpu(tmp_path):
    options = ["-k", "count_bits", "--fault=mps.bitwise_and=reject"]
    selftest = metalsafe_command("selftest", *options, cwd=tmp_path)
    assert selftest.returncode == 1, selftest.stderr
    text = (tmp_path / "metalsafe-selftest.json").read_text()
    report = json.loads(text)
    assert [(row["bare"], row["cured"]) for row in report["rules"]] == [("error", "error")]
    assert report["machine"]["paravirtual"] is False
    assert report["version"] == 1 and report["machine"]["emulated"] and report["figures"]["crossing"] > 0
    assert not any(private in text for private in (str(tmp_path), os.uname().nodename, sys.prefix))
    script = write_script(tmp_path, "import jax; print(jax.lax.population_count(7))")
    done = run_on_gpu(script, options[-1], cwd=tmp_path, METALSAFE_GUARD="off")
    assert done.stdout == "3\n"
    assert "failed in `metalsafe selftest`" in done.stderr
