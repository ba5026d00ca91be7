"""Whether METALSAFE=1 really acts in a new Python. It depends on a .pth file, which Python may skip without a word."""

import importlib.metadata
import json
import os
import shlex
import site
import stat
import subprocess
import sys
from pathlib import Path

import _metalsafe_boot
from metalsafe.commands.doctor.findings import Finding, judged
from metalsafe.system.installation import Problem, pip_command

TIME_LIMIT_S = 60.0

# No Worker can run this, since its child imports metalsafe by itself.
_WAITS_FOR_JAX = "import sys; sys.exit(not any(type(each).__module__ == '_metalsafe_boot' for each in sys.meta_path))"
_EFFECT = "so METALSAFE=1 can only run a script on the CPU"


def check_switch() -> Finding:
    try:
        is_on = _metalsafe_boot.switch_is_on()
    except ValueError as error:
        return Finding("switch", "problem", str(error), "export METALSAFE=1")
    problem = None if _acts() else _cause()
    state = "off" if _metalsafe_boot.switch_is_off() else "not set; METALSAFE=1 or `import metalsafe` turns it on"
    return judged("switch", problem, "on" if is_on else state)


def _acts() -> bool:
    command, environment = [sys.executable, "-c", _WAITS_FOR_JAX], os.environ | {"METALSAFE": "1"}
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=TIME_LIMIT_S).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _cause() -> Problem:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    files = [path for folder in folders for path in sorted(Path(folder).glob("*metalsafe*.pth"))]  # an editable's too
    if hidden := [str(path) for path in files if _flags(path) & stat.UF_HIDDEN]:
        cause = (
            f"{Path(hidden[0]).name} has macOS's hidden flag and Python skips it, {_EFFECT}. The flag can come "
            "back under Documents or Desktop: then move the environment elsewhere, or use `metalsafe run`"
        )
        return Problem(cause, shlex.join(["chflags", "nohidden", *hidden]))
    is_there = any(path.name == "metalsafe.pth" for path in files)
    cause = f"metalsafe.pth {'has no effect' if is_there else 'is missing from site-packages'}, {_EFFECT}"
    source = _own_source()
    fix = pip_command("install", "--force-reinstall", "--no-deps", *(source or ["."]))
    return Problem(cause if source else f"{cause}; go to a checkout of metalsafe", fix)


def _flags(path: Path) -> int:
    return getattr(path.lstat(), "st_flags", 0)  # Linux has none


def _own_source() -> list[str]:
    """pip's arguments for where metalsafe was installed from, or none if that is unknown."""
    try:
        origin = json.loads(importlib.metadata.distribution("metalsafe").read_text("direct_url.json") or "")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        checkout = Path(__file__).parents[3]
        return ["-e", str(checkout)] if (checkout / "pyproject.toml").is_file() else []
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    return ["-e", origin["url"]] if origin.get("dir_info", {}).get("editable") else [origin["url"]]
