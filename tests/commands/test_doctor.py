"""`metalsafe doctor`, on pretended Macs whose JAX is a small file that fails in the wanted way."""

import importlib.metadata
import json
import os
import platform
import site
import stat
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from metalsafe.bridge import trial
from metalsafe.commands import doctor
from metalsafe.commands.doctor import gpu, switch, variables
from metalsafe.commands.doctor import versions as version_checks
from metalsafe.commands.doctor.findings import Finding
from metalsafe.rewrites.support import SUPPORT
from metalsafe.system import installation
from metalsafe.system.plugins import BRIDGE

WORKING = {"jax-metal": "0.1.1", "jax": "0.5.0", "jaxlib": "0.5.0"}
NEW = {"jax": "0.11.0", "jaxlib": "0.11.0"}
REQUIRES = {
    "jax-mps": ["jax<0.12,>=0.11.0", "jaxlib<0.12,>=0.11.0", "jax>=99; extra == 'never'"],
    "applejax": ["jax (<0.10,>=0.9.0)"],
    "jax-metallib": [
        "JAXlib ~= 0.9, != 0.11.*; python_version >= '3'",
        "jax<0.1; python_version < '3'",
        "no such form",
    ],
}
PINS = f"'jax<={BRIDGE.newest_jax}' 'jaxlib<={BRIDGE.newest_jax}' jax-metal==0.1.1"
CONFIG = "import types; config = types.SimpleNamespace(values={}, jax_platforms=None)\n"
CONFIG += "import _metalsafe_boot as b; b._WATCHERS['jax'].actions.clear()\n"  # beside a plugin, metalsafe would start


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Gives the problems found on a Mac with these distributions and this text for `jax.py`."""
    for name in [name for name in os.environ if name.startswith(("METALSAFE", "JAX_PLATFORMS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(switch, "_acts", lambda: True)
    monkeypatch.setattr(trial, "run", lambda settings: trial.Verdict(None))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(importlib.metadata, "requires", REQUIRES.get)
    monkeypatch.syspath_prepend(tmp_path)

    def problems(versions=WORKING, macos="15.5", jax=None):
        with monkeypatch.context() as patch:
            if jax is None:
                patch.setattr(gpu, "_small_program", lambda plugins: Finding("gpu", "ok", ""))
            else:
                (tmp_path / "jax.py").write_text(CONFIG + jax)
            for module in (installation, doctor, version_checks):
                patch.setattr(module, "installed", versions.get)
            patch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
            return [finding for finding in doctor.examine() if finding.status == "problem"]

    return problems


@pytest.mark.parametrize(
    "versions", [WORKING, WORKING | NEW, NEW | {"jax-mps": "0.11.1"}, NEW | {"jax-graft": "0.0.5"}]
)
def test_a_healthy_mac(mac, versions):
    assert mac(versions, macos="26.1") == []


@pytest.mark.parametrize(
    ("versions", "cause", "fix"),
    [
        (WORKING | {"jaxlib": "0.11.0"}, "do not match", PINS),
        (NEW | {"jax-metallib": "0.9.4"}, "needs jaxlib!=0.11.*,~=0.9", "'jaxlib!=0.11.*,~=0.9'"),
        ({"jax": "0.5.0", "jaxlib": "0.5.0"}, "no GPU plugin", PINS),
        (WORKING | {"jax": None}, "not installed", PINS),
        (NEW | {"jax": "0.12.1", "jax-mps": "0.11.1"}, "needs jax<0.12,>=0.11.0", "'jaxlib<0.12,>=0.11.0'"),
        (NEW | {"applejax": "0.9.7"}, "needs jax<0.10,>=0.9.0", "'jax<0.10,>=0.9.0'"),
        (NEW | {"jax-graft": "0.0.5"}, "needs macOS 26.0", "softwareupdate"),
        (NEW | {"metaljax": "0.11.9"}, "only when asked", "export JAX_PLATFORMS=metal,cpu"),
        (NEW | {"jax-mps": "0.11.1", "jax-metal": "0.1.0"}, "jax-metal 0.1.0 is too old", "uninstall"),
    ],
)
def test_problems_with_what_is_installed(mac, versions, cause, fix):
    problem = mac(versions)[0]
    assert cause in problem.detail
    assert fix in problem.fix


def test_a_plugin_that_gets_no_work_is_a_problem_and_comes_last(mac, monkeypatch):
    (problem,) = mac(NEW | {"jax-mps": "0.9.9"})
    assert "no work" in problem.detail and problem.fix.endswith("--upgrade jax-mps")
    monkeypatch.setattr(installation, "installed", {"jax-metallib": "0.10.1"}.get)
    assert installation.by_preference({"mps", "METAL"}) == ["METAL", "mps"]
    for entry in SUPPORT:
        version = ".".join(map(str, entry.version))
        assert installation.gets_no_work(entry.plugin.distribution, version) == bool(entry.unusable), entry.plugin


def test_two_plugins_for_one_platform(mac):
    problem = mac(NEW | {"jax-mps": "0.11.1", "jax-metallib": "0.9.4"})[-1]
    assert "the same platform, mps" in problem.detail
    assert "jax-mps jax-metallib &&" in problem.fix


@pytest.mark.parametrize(
    ("jaxlib", "output", "fix"),
    [
        ("0.11.0", "", "jax==0.5.0 jaxlib==0.5.0"),
        ("9.0.0", "", PINS),
        ("0.11.0", "mps dialect version is 1.0.0, can't parse version 1.1.0", "softwareupdate"),
    ],
)
def test_a_bridge_that_fails_its_trial(mac, monkeypatch, jaxlib, output, fix):
    monkeypatch.setattr(trial, "run", lambda settings: trial.Verdict("its trial ended with SIGBUS", output=output))
    (problem,) = mac(WORKING | {"jax": jaxlib, "jaxlib": jaxlib})
    assert problem.check == "bridge"
    assert fix in problem.fix


@pytest.mark.parametrize("has_file", [True, False])
def test_the_switch_is_tried_in_a_new_python(monkeypatch, tmp_path, has_file):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "checkout.pth").write_text(str(Path(__file__).parents[2]))
    real = next(path for folder in site.getsitepackages() for path in Path(folder).glob("metalsafe.pth"))
    (packages / "metalsafe.pth").write_text(real.read_text() if has_file else "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    finding = switch.check_switch()
    assert (finding.status, "has no effect" in finding.detail) == (("ok", False) if has_file else ("problem", True))


def test_a_hidden_pth_file(mac, monkeypatch, tmp_path):
    for name in ("metalsafe.pth", "__editable__.metalsafe-0.1.0.pth", "other.pth"):
        (tmp_path / name).touch()
    monkeypatch.setattr(switch, "_acts", lambda: False)
    monkeypatch.setattr(switch, "_flags", lambda path: stat.UF_HIDDEN)
    (problem,) = mac()
    assert "hidden flag" in problem.detail
    assert problem.fix == f"chflags nohidden {tmp_path}/__editable__.metalsafe-0.1.0.pth {tmp_path}/metalsafe.pth"


def test_rosetta(mac, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "version", lambda: "RELEASE_ARM64_T8112")
    problem = mac()[0]
    assert (problem.check, problem.fix) == ("python", installation.new_python_command())


@pytest.mark.parametrize("value", ["cpu", "gpu", "mps"])
def test_bad_platforms_are_mended(mac, monkeypatch, value):
    monkeypatch.setenv("JAX_PLATFORMS", value)
    assert [problem.fix for problem in mac()] == ["export JAX_PLATFORMS=METAL,cpu"]
    for mended in ("METAL,cpu", "METAL", "metal, CPU"):
        monkeypatch.setenv("JAX_PLATFORMS", mended)
        assert mac() == []


def test_it_says_which_of_two_plugins_is_used_and_tries_no_bridge_for_the_other(mac, monkeypatch):
    monkeypatch.setattr(trial, "run", lambda settings: trial.Verdict("its trial ended with SIGBUS"))
    assert mac(WORKING | NEW | {"jax-mps": "0.11.1"}) == []
    (note,) = variables.check_choice(["jax-metal", "jax-mps"])
    assert "uses mps" in note.detail and "JAX_PLATFORMS=METAL chooses" in note.detail
    monkeypatch.setenv("JAX_PLATFORMS", "METAL")
    assert [problem.check for problem in mac(WORKING | NEW | {"jax-mps": "0.11.1"})] == ["bridge"]


@pytest.mark.parametrize(
    ("name", "fix"), [("METALSAFE_PLACEMENT", "unset METALSAFE_PLACEMENT"), ("METALSAFE", "export METALSAFE=1")]
)
def test_a_bad_setting(mac, monkeypatch, name, fix):
    monkeypatch.setenv("METALSAFE_FALLBACK", "quiet")
    monkeypatch.setenv(name, "sideways")
    (problem,) = mac()
    assert "sideways" in problem.detail
    assert problem.fix == fix


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/project", "dir_info": {"editable": True}}, "-e file:///src/project"),
        ({"url": "file:///src/project.whl", "archive_info": {}}, "file:///src/project.whl"),
        ({"url": "file:///src/project", "vcs_info": {"vcs": "git", "commit_id": "abc"}}, "git+file:///src/project@abc"),
    ],
)
def test_a_missing_pth_file_is_reinstalled_from_where_it_came(mac, monkeypatch, tmp_path, origin, source):
    monkeypatch.setattr(switch, "_acts", lambda: False)
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: importlib.metadata.PathDistribution(tmp_path))
    (problem,) = mac()
    assert "metalsafe.pth is missing" in problem.detail
    assert problem.fix.endswith(f"--force-reinstall --no-deps {source}")


@pytest.mark.parametrize(
    ("error", "cause", "fix"),
    [
        ("UNIMPLEMENTED: default_memory_space is not supported.", "jax is too new", PINS),
        ("error: unknown attribute code: 22", "StableHLO that is too new", PINS),
        ("Mismatched PJRT plugin PJRT API version (0.47)", "interface", "export ENABLE_PJRT_COMPATIBILITY=1"),
        ("bytecode version 5 is newer than the current version 1", "plugin is too old", PINS),
        ("failed to legalize operation 'mhlo.erf'", "plugin is too old", PINS),
        ("mps dialect version is 1.0.0, can't parse version 1.1.0", "macOS is too old", "softwareupdate"),
        ("initWithMLIRBytecode:executableDescriptor: unrecognized selector", "macOS is too old", "softwareupdate"),
        ("This version of jaxlib was built using AVX instructions", "Rosetta", "aarch64"),
        ("something new", "JAX failed: RuntimeError: something new", PINS),
    ],
)
def test_error_texts_are_recognized(mac, error, cause, fix):
    (problem,) = mac(jax=f"raise RuntimeError({error!r})")
    assert cause in problem.detail
    assert fix in problem.fix


@pytest.mark.parametrize(
    ("jax", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "JAX crashed (SIGKILL"),
        ("jit = lambda f: f; default_backend = lambda: 'cpu'", "JAX finds no GPU"),
        ("jit = lambda f: abs; default_backend = lambda: 'METAL'", "a wrong result on METAL"),
    ],
)
def test_a_gpu_that_fails_without_an_error(mac, jax, cause):
    (problem,) = mac(jax=jax)
    assert cause in problem.detail


def test_a_hang_ends_at_the_time_limit(mac, monkeypatch):
    monkeypatch.setattr(gpu, "TIME_LIMIT_S", 0.2)
    (problem,) = mac(jax="import signal; signal.pause()")
    assert problem.detail == "JAX gave no answer in 0.2 s"


def test_the_report_where_jax_cannot_start(tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError('broken')")
    code = "import sys, metalsafe.commands.doctor; sys.exit(metalsafe.commands.doctor.main(as_json=True))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    report = json.loads(child.stdout)
    assert (child.returncode, report["version"], report["ok"]) == (1, 1, False)
    assert all(list(finding) == ["check", "status", "detail", "fix"] for finding in report["findings"])
    assert report["findings"][-1]["detail"] == "JAX failed: ImportError: broken"


def test_the_report_with_the_real_jax(capsys):
    status = doctor.main(as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line.split()[1:2] == ["gpu"]] in (["ok"], ["note"])
    assert status == (lines[-1] != "No problems found.")
