"""metalsafe and the bridge on Apple's own runtime, in emulated arm64 Pythons. docs/runtime.md describes those."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.children import metalsafe_command, needs_emulator, python, write_script

from metalsafe.emulator import __main__ as command
from metalsafe.emulator.runtime import provision
from metalsafe.system import installation

pytestmark = needs_emulator

OWN_JAX = installation.installed("jax")
IS_BRIDGED = installation.release(OWN_JAX) > installation.release(installation.LAST_UNBRIDGED_JAX)
bridged = pytest.mark.skipif(not IS_BRIDGED, reason="this JAX drives the plugin unaided")
CHECKS = ["-m", "pytest", Path(__file__).with_name("on_runtime.py"), "-q", "--noconftest", "-p", "no:cacheprovider"]
FAULTS = ["--fault=mps.sin=wrong", "--fault=mps.atan2=abort"]
# The releases that docs/compatibility.md claims, but for the newest.
RELEASES = ("0.5.3", "0.6.2", "0.7.2", "0.8.3", "0.9.2", "0.10.2", "0.11.2")


@pytest.fixture
def emulate(tmp_path):
    has_python = (provision.HOME / f"python-{provision.PYTHON}").exists()
    can_fetch = shutil.which("micromamba") or os.environ.get("MAMBA_EXE")
    if not (has_python or can_fetch or os.environ.get("METALSAFE_EMULATOR_REQUIRED")):  # CI must not skip these
        pytest.skip("there is no arm64 Python, nor micromamba to fetch one")

    def emulate(*arguments, jax=OWN_JAX, **variables):
        options = ["-m", "metalsafe.emulator", "--depth=runtime", f"--with=jax=={jax}"]
        return python(*options, *arguments, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **variables)

    return emulate


def assert_passed(child):
    assert child.returncode == 0, child.stdout[-6000:] + child.stderr[-2000:]


@pytest.mark.runtime
def test_the_doctor_and_all_checks_on_this_jax(emulate, tmp_path):
    doctor = emulate("--macos=14", "-m", "metalsafe", "doctor", "--json")
    assert_passed(doctor)
    findings = {each["check"]: each["detail"] for each in json.loads(doctor.stdout)["findings"]}
    assert findings["gpu"] == "a small program ran on METAL"
    verdicts = {path: path.stat().st_mtime_ns for path in tmp_path.glob("store/*/*/bridge/*.json")}
    assert len(verdicts) == ("bridge" in findings) == IS_BRIDGED
    assert_passed(emulate("--macos=14", *FAULTS, *CHECKS, METALSAFE="1"))
    assert verdicts == {path: path.stat().st_mtime_ns for path in verdicts}, "the bridge was tried again"


@pytest.mark.runtime
@bridged
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="that jaxlib was not built for this Python")
def test_all_checks_on_the_last_jax_that_needs_no_bridge(emulate):
    assert_passed(emulate(*FAULTS, *CHECKS, "-k", "not random", jax=installation.LAST_UNBRIDGED_JAX, METALSAFE="1"))


@pytest.mark.runtime
@bridged
def test_a_plain_run_meets_the_error_of_a_mac(emulate, tmp_path):
    script = write_script(tmp_path, "import jax.numpy as jnp; jnp.ones(2)")
    child = metalsafe_command("run", "--emulate", "--plain", "--depth", "runtime", script, cwd=tmp_path)
    assert child.returncode == 1
    assert "Metal device set to" in child.stdout and "maxCacheSize" in child.stdout
    assert "default_memory_space is not supported" in child.stderr or "unknown attribute code: 22" in child.stderr


@pytest.mark.runtime
@bridged
def test_a_wrong_result_in_the_trial_leaves_the_cpu(emulate, tmp_path):
    script = write_script(
        tmp_path, "import jax, metalsafe; x = metalsafe.jit(jax.lax.tanh)(20.); print(x, x.device.platform)"
    )
    child = emulate("--fault=mps.tanh=wrong", script)
    assert (child.returncode, child.stdout) == (0, "1.0 cpu\n"), child.stderr
    assert child.stderr.count("its trial got a wrong result") == 1


@pytest.mark.releases
@pytest.mark.parametrize("jax", RELEASES)
def test_the_core_checks_on_each_release(emulate, jax):
    assert_passed(emulate(*CHECKS, "-k", "test_core", jax=jax, METALSAFE="1"))


@pytest.mark.releases
def test_the_selftest_sees_a_real_abort_and_its_cure(emulate, tmp_path):
    assert_passed(emulate("-m", "metalsafe", "selftest", "-k", "^log_of_mask_as_where$"))
    found = json.loads((tmp_path / "metalsafe-selftest.json").read_text())
    assert found["machine"]["emulated"]
    assert [(row["bare"], row["cured"]) for row in found["rules"]] == [("crash", "right")]


@pytest.mark.releases
@bridged
def test_jax_may_compute_before_metalsafe_is_imported_and_the_plugins_greeting_is_no_output(emulate, tmp_path):
    source = "import jax; x = jax.numpy.arange(3).cumsum(); import metalsafe; print(x, x.device.platform)"
    child = emulate(write_script(tmp_path, source))
    assert (child.returncode, child.stdout) == (0, "[0 1 3] METAL\n"), child.stderr
    assert "Metal device set to" in child.stderr and "maxCacheSize" in child.stderr


def test_what_is_missing_is_named(tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    for ready in command.build.host_command()[-2:]:
        (cache / Path(ready).name).symlink_to(ready)
    for program in command.build.QEMU[:1]:
        (tmp_path / program).symlink_to(shutil.which(program))
    variables = {"METALSAFE_EMULATOR_CACHE": str(cache), "PATH": str(tmp_path), "MAMBA_EXE": ""}
    child = python("-m", "metalsafe.emulator", "--depth=runtime", __file__, cwd=tmp_path, **variables)
    assert child.returncode == command.CANNOT_EMULATE
    assert "Put micromamba on the PATH" in child.stderr


def test_packages_are_named_as_for_pip():
    chosen = provision.versions([" JAX == 0.7.2", "PyTest", "ml_dtypes==0.5.1"])
    assert [chosen[name] for name in ("jax", "jaxlib", "ml-dtypes")] == ["0.7.2", "0.7.2", "0.5.1"]
    assert (chosen["pytest"], chosen["numpy"]) == (pytest.__version__, installation.installed("numpy"))


def test_scipy_is_fetched_if_the_caller_has_it_or_asks_for_another_jax(monkeypatch):
    here = {"jax": "0.12.2", "jaxlib": "0.12.2", "numpy": "2.5.5", "ml-dtypes": "0.7.0"}
    monkeypatch.setattr(provision, "installed", here.get)
    assert provision.versions([]) == here
    assert provision.versions(["jax==0.5.0"])["scipy"] == "newest"
    here["scipy"] = "1.18.1"
    assert provision.versions([]) == here
    assert provision.versions(["scipy==1.15.0"])["scipy"] == "1.15.0"


@pytest.mark.parametrize("text", ["jax>=0.7", "jax==0.7.*", "jax @ file:///jax.whl", "../jax", "no-such-distribution"])
def test_a_package_needs_one_version(text):
    with pytest.raises(ValueError, match="==VERSION"):
        provision.versions([text])
