"""What metalsafe concludes from the installed versions and the machine."""

import importlib.util
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from metalsafe.system import installation
from metalsafe.system.plugins import BRIDGE

WORKING = {"jax-metal": "0.1.1", "jax": "0.5.0", "jaxlib": "0.5.0"}


@pytest.fixture
def machine(monkeypatch):
    def pretend(versions, macos="15.5", processor="arm64", kernel="RELEASE_ARM64_T8112"):
        monkeypatch.setattr(installation, "installed", versions.get)
        monkeypatch.setattr(platform, "system", lambda: "Darwin")
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(platform, "version", lambda: f"Darwin Kernel Version 24.5.0: root:xnu/{kernel}")
        monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), processor))
        return installation.jax_metal_problem()

    return pretend


def test_versions_come_from_the_installed_distributions():
    assert installation.installed("pytest") == pytest.__version__
    assert installation.installed("no-such-distribution") is None


@pytest.mark.parametrize(
    ("text", "kernel", "expected"),
    [
        *[("14.4.1", "23.4.0", (14, 4)), ("26", "25.0.0", (26, 0)), ("", "", None), ("beta", "", None)],
        *[("16.0", "25.2.0", (26, 2)), ("16.0", "26.0.0", (27, 0)), ("17.0", "27.1.0", (27, 1)), ("16.0", "", (26, 0))],
        *[("10.16", "23.5.0", (14, 5)), ("10.16", "", None)],
    ],
)
def test_macos_version(machine, monkeypatch, text, kernel, expected):
    machine({}, macos=text)
    monkeypatch.setattr(platform, "release", lambda: kernel)
    assert installation.macos_version() == expected


@pytest.mark.parametrize(
    ("jax", "jaxlib"),
    [
        ("0.4.34", "0.4.34"),
        ("0.4.37", "0.4.36"),
        ("0.5.0", "0.5.0"),
        ("0.5.0.dev1", "0.5.0+local"),
        ("0.5.2", "0.5.1"),
        ("0.12.2", "0.12.2"),
        ("9.0.0", "9.0.0"),
    ],
)
@pytest.mark.parametrize("macos", ["14.4", "26.1", ""])
def test_a_working_installation_has_no_problem(machine, jax, jaxlib, macos):
    assert machine(WORKING | {"jax": jax, "jaxlib": jaxlib}, macos=macos) is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Apple M1", 1), ("Apple M4 Max", 4), ("Apple M1 (Virtual)", None), ("Apple A18 Pro", None), ("", None)],
)
def test_chip(monkeypatch, name, expected):
    monkeypatch.setattr(installation, "processor_name", lambda: name)
    assert installation.chip() == expected


def test_without_jax_metal_nothing_can_mismatch(machine):
    assert machine({"jax": "0.12.1", "jaxlib": "0.12.1"}, macos="13.0", processor="x86_64") is None


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"jax": "0.4.4", "jaxlib": "0.4.4"}, "0.4.4 is installed"),
        ({"jaxlib": "0.6.2"}, "do not match"),
        ({"jax": "0.4.35", "jaxlib": "0.4.34"}, "do not match"),
        ({"jaxlib": None}, "jaxlib is not installed"),
        ({"jax-metal": "0.1.0"}, "jax-metal 0.1.0 is too old"),
    ],
)
def test_wrong_versions_are_named_and_the_fix_mends_them(machine, changes, named):
    problem = machine(WORKING | changes)
    assert named in problem.cause
    pinned = dict(re.split("[<=]=", word) for word in shlex.split(problem.fix) if "=" in word)
    assert pinned == {"jax-metal": "0.1.1", "jax": BRIDGE.newest_jax, "jaxlib": BRIDGE.newest_jax}
    assert machine(pinned) is None


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({}, False),
        ({"jaxlib": "0.5.1"}, True),
        ({"jaxlib": "0.12.0.1"}, True),
        ({"jaxlib": "0.12.2", "jax-metal": None}, False),
    ],
)
def test_only_jax_metal_with_a_later_jaxlib_needs_the_bridge(machine, changes, needed):
    machine(WORKING | changes)
    assert installation.needs_bridge() == needed


def test_the_metal_extra_stops_at_the_newest_tested_jax():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert re.findall(r'"(jax|jaxlib)>=0.4.34,<=([\d.]+)"', project) == [
        (x, BRIDGE.newest_jax) for x in ("jax", "jaxlib")
    ]


def test_old_macos(machine):
    problem = machine(WORKING, macos="14.3.1")
    assert problem.cause == "jax-metal needs macOS 14.4 or later, and this is 14.3"
    assert problem.fix.startswith("softwareupdate")


def test_rosetta_is_told_from_an_intel_mac(machine):
    rosetta = machine(WORKING, processor="x86_64")
    assert "Rosetta" in rosetta.cause
    assert "aarch64" in rosetta.fix
    assert "Intel" in machine(WORKING, processor="x86_64", kernel="RELEASE_X86_64").cause


def test_a_python_too_new_for_that_jaxlib_is_replaced(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 14, 0))
        command = installation.unbridged_command()
    assert "cpython-3.12" in command


def test_commands_are_for_this_python_even_without_pip(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/My Projects/bin/python")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert installation.pip_command("install", "jax<1") == "'/My Projects/bin/python' -m pip install 'jax<1'"
    monkeypatch.setattr(shutil, "which", lambda name: f"/bin/{name}")
    assert installation.pip_command("install", "jax") == "uv pip install --python '/My Projects/bin/python' jax"


@pytest.mark.parametrize(
    ("system", "xdg", "expected"),
    [
        ("darwin", "/elsewhere", "~/Library/Caches/metalsafe"),
        ("linux", "/elsewhere", "/elsewhere/metalsafe"),
        ("linux", "", "~/.cache/metalsafe"),
        ("linux", "relative", "~/.cache/metalsafe"),
    ],
)
def test_cache_folder(monkeypatch, system, xdg, expected):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert installation.cache_folder() == Path(expected).expanduser()


def test_jax_is_not_imported():
    code = "import sys, metalsafe.system.installation as i; i.jax_metal_problem(); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
