"""`metalsafe doctor`: checks the installation, and gives the command that mends each problem.

It must work where JAX cannot start, so only a child process imports JAX.
"""

import dataclasses
import importlib.metadata
import json
import operator
import os
import platform
import re
import shlex
import signal
import site
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import _metalsafe_boot
from metalsafe import settings
from metalsafe.system import installation
from metalsafe.system.installation import Problem, installed, pip_command, release
from metalsafe.system.plugins import JAX_METAL, PLUGINS

REPORT_VERSION = 1  # of the JSON
TIME_LIMIT_S = 120.0  # a first import of JAX can take a minute while macOS scans its libraries

_ANSWER_MARK = "metalsafe-doctor:"  # plugins write to standard output too
_TRIAL = f"""
import json, jax, numpy
x = numpy.arange(4, dtype="float32").reshape(2, 2)
y = jax.jit(lambda x: x @ x + 1)(x)
right = numpy.asarray(y).tolist() == (x @ x + 1).tolist()
print("\\n{_ANSWER_MARK}" + json.dumps({{"platform": jax.default_backend(), "right": right}}))
"""
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None  # a shell command


def main(as_json: bool) -> int:
    """Prints the findings. Gives 1 if any is a problem, and otherwise 0."""
    findings = examine()
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": REPORT_VERSION, "ok": healthy, "findings": listed}, indent=2))
    else:
        print(_as_text(findings))
    return 0 if healthy else 1


def examine() -> list[Finding]:
    plugins = [name for name in PLUGINS if installed(name)]
    return [
        *_machine(),
        *_jax(plugins),
        *_plugins(plugins),
        _platforms(plugins),
        _settings(),
        _switch(),
        _gpu(plugins),
    ]


def _as_text(findings: list[Finding]) -> str:
    width = max(len(finding.check) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<7}  {finding.check:<{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':<7}  {'':<{width}}  run: {finding.fix}")
    count = sum(finding.status == "problem" for finding in findings)
    return "\n".join([*lines, "", f"{count or 'No'} problem{'s' * (count != 1)} found."])


def _finding(check: str, problem: Problem | None, otherwise: str) -> Finding:
    return Finding(check, "problem", problem.cause, problem.fix) if problem else Finding(check, "ok", otherwise)


def _is_mac() -> bool:
    return platform.system() == "Darwin"


def _machine() -> Iterator[Finding]:
    macos = installation.macos_version()
    if not _is_mac():
        detail = f"{platform.system()} has no Apple GPU; `metalsafe run --emulate` shows how a script fares on one"
        yield Finding("system", "note", detail)
    elif macos is None:
        yield Finding("system", "note", "the version of macOS is unknown, so metalsafe assumes the oldest")
    elif macos[0] == 14 and installed(JAX_METAL.distribution):
        yield Finding("system", "note", f"macOS 14.{macos[1]}, where any scan over xs crashes without metalsafe")
    else:
        yield Finding("system", "ok", "macOS {}.{}".format(*macos))
    yield _finding("python", installation.architecture_problem(), f"{platform.python_version()}, {platform.machine()}")


def _jax(plugins: list[str]) -> Iterator[Finding]:
    for name in ("jax", "jaxlib"):
        version = installed(name)
        if version is None:
            yield Finding(name, "problem", "not installed", _reinstall_command(plugins))
        elif release(version) < release(installation.OLDEST_JAX):
            detail = f"{version} is too old: metalsafe needs {installation.OLDEST_JAX}"
            yield Finding(name, "problem", detail, _reinstall_command(plugins))
        else:
            yield Finding(name, "ok", version)


def _plugins(plugins: list[str]) -> Iterator[Finding]:
    if not plugins and _is_mac():
        yield Finding("plugin", "problem", "no GPU plugin is installed", _first_plugin_command())
    elif not plugins:
        yield Finding("plugin", "note", "no GPU plugin is installed")
    working = [name for name in plugins if not _plugin_problem(name)]
    for name in plugins:
        problem = _plugin_problem(name)
        if problem and working:  # another JAX would only break the one that works
            problem = Problem(problem.cause, pip_command("uninstall", name))
        yield _finding("plugin", problem, f"{name} {installed(name)}, platform {PLUGINS[name].platform}")
    for claimed in dict.fromkeys(PLUGINS[name].platform for name in plugins):
        rivals = [name for name in plugins if PLUGINS[name].platform == claimed]
        if len(rivals) > 1:
            # They may have overwritten each other's files, so the one to keep is installed afresh.
            kept = next((name for name in rivals if name in working), rivals[0])
            fix = f"{pip_command('uninstall', *rivals)} && {pip_command('install', kept)}"
            yield Finding("plugin", "problem", f"{' and '.join(rivals)} claim the same platform, {claimed}", fix)


def _plugin_problem(name: str) -> Problem | None:
    if PLUGINS[name] is JAX_METAL:
        return installation.jax_metal_problem()
    if problem := installation.macos_problem(name):
        return problem
    for package, bounds in _jax_requirements(name).items():
        version = installed(package)
        for comparison, bound in re.findall(r"(<=?|>=?|==)([\d.]+)(?=,|$)", bounds):
            if version and not _COMPARISONS[comparison](release(version), release(bound)):
                cause = f"{name} {installed(name)} needs {package}{bounds}, and {version} is installed"
                return Problem(cause, _reinstall_command([name]))
    return None


def _jax_requirements(plugin: str) -> dict[str, str]:
    """The plugin's own bounds on jax and jaxlib. Unlike jax-metal, the maintained ones declare theirs."""
    lines = (re.sub(r"[ ()]", "", line) for line in importlib.metadata.requires(plugin) or [])
    return {match[1]: match[2] for line in lines if (match := re.fullmatch(r"(jax|jaxlib)([<>=][^;]*)", line))}


def _reinstall_command(plugins: list[str]) -> str:
    """The command that installs a JAX which suits the plugin."""
    maintained = [name for name in plugins if PLUGINS[name].is_maintained]
    if plugins and not maintained:
        return installation.jax_metal_command()
    bounds = {"jax": "", "jaxlib": ""} | (_jax_requirements(maintained[0]) if maintained else {})
    return pip_command("install", "--upgrade", *(package + bound for package, bound in bounds.items()))


def _first_plugin_command() -> str:
    """For a JAX that is too new for jax-metal, a maintained plugin is less of a change than a downgrade."""
    is_recent = release(installed("jax") or "") >= (0, 9) and sys.version_info >= (3, 12)
    return pip_command("install", "jax-mps") if is_recent else installation.jax_metal_command()


def _platforms(plugins: list[str]) -> Finding:
    value = os.environ.get("JAX_PLATFORMS", "")
    listed = value.split(",") if value else []
    gpus = list(dict.fromkeys(PLUGINS[name].platform for name in plugins))
    apple = {plugin.platform.lower() for plugin in PLUGINS.values()}
    missing = [name for name in listed if name not in gpus and (name.lower() in apple or (gpus and name != "cpu"))]
    usable = [name for name in listed if name not in (*missing, "cpu")] or gpus[:1]
    fix = f"export JAX_PLATFORMS={shlex.quote(','.join([*usable, 'cpu']))}"
    if missing:
        detail = f"names {missing[0]!r}, but the installed plugins give {' and '.join(map(repr, gpus)) or 'no GPU'}"
    elif listed and "cpu" not in listed:
        detail = f"{value} leaves out the CPU, to which metalsafe falls back"
    elif gpus and listed == ["cpu"]:
        detail = "cpu leaves out the GPU"
    elif plugins and not listed and not any(PLUGINS[name].is_default for name in plugins):
        detail = f"not set, and JAX uses {plugins[0]} only when asked to"
    elif gpus and listed[:1] == ["cpu"]:
        return Finding("JAX_PLATFORMS", "note", f"{value} makes the CPU the default", fix)
    else:
        return Finding("JAX_PLATFORMS", "ok", value or "not set")
    return Finding("JAX_PLATFORMS", "problem", detail, fix)


def _settings() -> Finding:
    variables = sorted(name for name in os.environ if name.startswith("METALSAFE_"))
    try:
        settings.from_environment()
    except ValueError as error:
        named = [name for name in variables if re.search(rf"\b{re.escape(name)}\b", str(error))]
        return Finding("settings", "problem", str(error), shlex.join(["unset", *(named or variables)]))
    return Finding("settings", "ok", f"set: {', '.join(variables)}" if variables else "the defaults")


def _switch() -> Finding:
    try:
        is_on = _metalsafe_boot.switch_is_on()
    except ValueError as error:
        return Finding("switch", "problem", str(error), "export METALSAFE=1")
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    if not any((Path(folder) / "metalsafe.pth").is_file() for folder in folders):
        detail = "metalsafe.pth is missing from site-packages, so METALSAFE=1 does nothing"
        if source := _own_source():
            return Finding(
                "switch", "problem", detail, pip_command("install", "--force-reinstall", "--no-deps", *source)
            )
        fix = pip_command("install", "--force-reinstall", "--no-deps", ".")
        return Finding("switch", "problem", f"{detail}; go to a checkout of metalsafe", fix)
    return Finding("switch", "ok", "on" if is_on else "off; METALSAFE=1 turns it on for all of JAX")


def _own_source() -> list[str]:
    """pip's arguments for where metalsafe was installed from, or none if that is unknown."""
    try:
        origin = json.loads(importlib.metadata.distribution("metalsafe").read_text("direct_url.json") or "")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        checkout = Path(__file__).parents[2]
        return ["-e", str(checkout)] if (checkout / "pyproject.toml").is_file() else []
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    return ["-e", origin["url"]] if origin.get("dir_info", {}).get("editable") else [origin["url"]]


def _gpu(plugins: list[str]) -> Finding:
    answer, output, ending = _try_jax()
    if answer is None:
        return _finding("gpu", _recognize(output, plugins) or Problem(ending, _reinstall_command(plugins)), "")
    if not answer["right"]:
        detail = f"a small program gave a wrong result on {answer['platform']}"
        return Finding("gpu", "problem", detail, _reinstall_command(plugins))
    if answer["platform"] != "cpu":
        return Finding("gpu", "ok", f"a small program ran on {answer['platform']}")
    if not plugins or _platforms(plugins).status != "ok":  # the reason is listed already
        return Finding("gpu", "note", "JAX works, on the CPU")
    return _finding("gpu", _recognize(output, plugins) or Problem("JAX finds no GPU", _reinstall_command(plugins)), "")


def _try_jax() -> tuple[dict[str, Any] | None, str, str]:
    """The trial's answer if it gave one, all that it printed, and how it ended if it did not."""
    bare = os.environ | {"METALSAFE": "0"}  # with the switch on, a broken GPU would be hidden by the fallback
    try:
        child = subprocess.run(
            [sys.executable, "-c", _TRIAL],
            env=bare,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIME_LIMIT_S,
        )
    except subprocess.TimeoutExpired as late:
        return None, (late.stderr or b"").decode(errors="replace"), f"JAX gave no answer in {TIME_LIMIT_S:g} s"
    out, err = child.stdout.decode(errors="replace"), child.stderr.decode(errors="replace")
    if child.returncode == 0 and (answer := re.search(f"^{_ANSWER_MARK}(.*)", out, re.MULTILINE)):
        return json.loads(answer[1]), out + err, ""
    ending = f"JAX crashed ({signal.strsignal(-child.returncode)})" if child.returncode < 0 else "JAX failed"
    # JAX follows a traceback with advice on tracebacks, so the last line may not be the error.
    errors = re.findall(r"^[\w.]*(?:Error|Exception|Crash)\b.*", err, re.MULTILINE) or err.strip().splitlines()
    return None, out + err, f"{ending}: {errors[-1][:300]}" if errors else ending


def _recognize(output: str, plugins: list[str]) -> Problem | None:
    """The cause of a known error text."""
    reinstall = _reinstall_command(plugins)
    mismatch = installation.jax_metal_problem()
    symptoms = [
        ("built using AVX instructions", "this is an x86 Python under Rosetta", installation.new_python_command()),
        ("default_memory_space is not supported", "jax is too new for the plugin", reinstall),
        (r"unknown attribute code: \d+", "jaxlib writes a StableHLO that is too new for the plugin", reinstall),
        (r"bytecode version \d+ is newer than the current version", "the plugin is too old for jaxlib", reinstall),
        (r"failed to legalize operation '\w+\.(top_?k|tan|erf|custom_call)'", "the plugin is too old", reinstall),
        ("can't parse version|initWithMLIRBytecode", "macOS is too old for the plugin", installation.UPDATE_MACOS),
        (
            "Mismatched PJRT plugin PJRT API version",
            "jaxlib expects another version of the plugin interface",
            mismatch.fix if mismatch else "export ENABLE_PJRT_COMPATIBILITY=1",  # that cures nothing else
        ),
        (
            r"Backend '[^']*' is not in the list of known backends",
            "JAX_PLATFORMS names a platform that no plugin gives",
            _platforms(plugins).fix or "unset JAX_PLATFORMS",
        ),
    ]
    for pattern, cause, fix in symptoms:
        if match := re.search(pattern, output):
            return Problem(f'{cause} ("{match[0]}")', fix)
    return None
