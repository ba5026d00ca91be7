"""What a user gets when the bridge cannot work. The plugin is a small package that fails in the wanted way."""

import json

import pytest
from support.children import ON_A_MAC, python, write_script

from metalsafe.bridge import trial
from metalsafe.settings import Settings
from metalsafe.system import installation, worker

needs_later_jax = pytest.mark.skipif(
    ON_A_MAC or installation.release(installation.installed("jaxlib")) <= (0, 5, 0),
    reason="it pretends jax-metal, on a JAX that needs the bridge",
)
PLUGIN = """
import os, sys
from jax._src import xla_bridge

def initialize():
    if "metalsafe.bridge.trial_child" in sys.modules:
        print("tried", file=open("trials", "a"), flush=True)
        if os.environ.get("CRASH"):
            os.abort()
    xla_bridge.register_plugin("METAL", priority=500, library_path=__file__)  # which is no library
"""
WORK = "x = jax.jit(lambda x: x * 2)(jax.numpy.arange(3)); print(x, x.device.platform)"


@pytest.fixture
def run(tmp_path):
    """Gives metalsafe's warnings, and how many trials there have been so far."""
    (tmp_path / "jax_plugins").mkdir()
    write_script(tmp_path / "jax_plugins", PLUGIN, "metal_plugin.py")
    (tmp_path / "jax_metal-0.1.1.dist-info").mkdir()
    (tmp_path / "jax_metal-0.1.1.dist-info" / "METADATA").write_text("Name: jax-metal\nVersion: 0.1.1\n")
    (tmp_path / "trials").touch()

    def run(source, **variables):
        child = python("-W", "always", "-c", source, cwd=tmp_path, PYTHONPATH=str(tmp_path), **variables)
        assert (child.returncode, child.stdout) == (0, "[0 2 4] cpu\n"), child.stderr
        warnings = [line for line in child.stderr.splitlines() if "RuntimeWarning: metalsafe" in line]
        return warnings, len((tmp_path / "trials").read_text().split())

    return run


@needs_later_jax
def test_a_crash_costs_one_trial_and_gives_one_warning_each_run(run):
    for variables in ({"METALSAFE": "1"}, {"METALSAFE": "1", "JAX_PLATFORMS": "METAL", "JAX_PLATFORM_NAME": "METAL"}):
        (warning,), trials = run(f"import jax; {WORK}", CRASH="1", **variables)
        assert "its trial ended with SIGABRT" in warning
        assert "metalsafe doctor" in warning
        assert trials == 1


@needs_later_jax
def test_a_plugin_that_cannot_be_loaded_in_this_process_though_the_trial_passed(run):
    passed = "from metalsafe.bridge import trial; trial._try = lambda seconds: trial.Verdict(None)"
    (warning,), _ = run(f"{passed}; import jax; {WORK}", JAX_PLATFORMS="METAL,cpu")
    assert "metal_plugin.py" in warning


@needs_later_jax
def test_the_trial_reports_why_the_plugin_cannot_be_loaded(run):
    (warning,), trials = run(f"import metalsafe.compat.lowering, jax; {WORK}")
    assert ("metal_plugin.py" in warning, trials) == (True, 1)


@needs_later_jax
def test_nothing_is_tried_for_a_program_that_chooses_the_cpu(run):
    assert run(f"import jax; jax.config.update('jax_platforms', 'cpu'); {WORK}", METALSAFE="1") == ([], 0)


@needs_later_jax
def test_an_import_after_jax_has_started_with_metalsafe_off(run):
    (warning,), trials = run(f"import jax; jax.devices(); import metalsafe; {WORK}", METALSAFE="0")
    assert ("Import metalsafe before the first use of JAX" in warning, trials) == (True, 0)


@pytest.mark.parametrize(
    ("outcome", "trials"),
    [
        (None, 1),
        ("its trial got a wrong result for a sum", 1),
        (worker.Died(-11), 1),
        (worker.TimedOut("no answer within 120 s"), 1),
        (worker.Raised("RuntimeError: no device"), 1),
        (worker.Died(-9), 2),
        (worker.NotStarted("too many open files"), 2),
    ],
)
def test_only_a_verdict_on_the_bridge_itself_is_stored(monkeypatch, tmp_path, outcome, trials):
    asked = []

    def ask(*arguments, **options):
        asked.append(arguments)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(worker.Worker, "ask", ask)
    first, second = (trial.verdict(Settings(cache_dir=tmp_path)).failure for _ in range(2))
    assert (first, len(asked)) == (second, trials)
    assert first is None if outcome is None else str(outcome) in first


def test_other_versions_and_a_damaged_verdict_get_a_new_trial(monkeypatch, tmp_path):
    asked, settings = [], Settings(cache_dir=tmp_path)
    monkeypatch.setattr(worker.Worker, "ask", lambda *arguments, **options: asked.append(arguments))
    for jaxlib, macos in [("0.12.2", "15.5"), ("9.0.0", "15.5"), ("9.0.0", "26.1"), ("9.0.0", "26.1")]:
        monkeypatch.setattr(installation, "installed", {"jax-metal": "0.1.1", "jaxlib": jaxlib}.get)
        monkeypatch.setattr("platform.mac_ver", lambda macos=macos: (macos, (), ""))
        trial.verdict(settings)
    assert len(asked) == 3
    for path in tmp_path.rglob("*.json"):
        assert json.loads(path.read_text()) == {"version": 1, "failure": None}
        path.write_text('{"version": 1, "failure": 0}')
    with pytest.warns(RuntimeWarning, match="cannot read"):
        assert trial.verdict(settings).failure is None
    assert len(asked) == 4
