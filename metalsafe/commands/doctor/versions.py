"""Whether the machine, JAX and the plugins suit each other, by their versions alone."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from metalsafe.commands.doctor.findings import Finding, judged
from metalsafe.system import installation
from metalsafe.system.installation import Problem, installed, pip_command, release
from metalsafe.system.plugins import JAX_METAL, PLUGINS


def _is_mac() -> bool:
    return platform.system() == "Darwin"


def check_machine() -> Iterator[Finding]:
    macos = installation.macos_version()
    if not _is_mac():
        detail = f"{platform.system()} has no Apple GPU; `metalsafe run --emulate` shows how a script fares on one"
        yield Finding("system", "note", detail)
    elif macos is None:
        yield Finding("system", "note", "the version of macOS is unknown, so metalsafe assumes the oldest")
    elif macos[0] == 14 and installed(JAX_METAL.distribution):
        yield Finding("system", "note", f"macOS 14.{macos[1]}, where any scan over xs crashes without metalsafe")
    else:
        yield Finding(
            "system", "ok", ", ".join(filter(None, ["macOS {}.{}".format(*macos), installation.processor_name()]))
        )
    yield judged("python", installation.architecture_problem(), f"{platform.python_version()}, {platform.machine()}")


def check_jax(plugins: list[str]) -> Iterator[Finding]:
    for name in ("jax", "jaxlib"):
        version = installed(name)
        if version is None:
            yield Finding(name, "problem", "not installed", reinstall_command(plugins))
        elif release(version) < release(installation.OLDEST_JAX):
            detail = f"{version} is too old: metalsafe needs {installation.OLDEST_JAX}"
            yield Finding(name, "problem", detail, reinstall_command(plugins))
        else:
            yield Finding(name, "ok", version)


def check_plugins(plugins: list[str]) -> Iterator[Finding]:
    if not plugins and _is_mac():
        yield Finding("plugin", "problem", "no GPU plugin is installed", installation.jax_metal_command())
    elif not plugins:
        yield Finding("plugin", "note", "no GPU plugin is installed")
    working = [name for name in plugins if not plugin_problem(name)]
    for name in plugins:
        problem = plugin_problem(name)
        if problem and working:  # another JAX would only break the one that works
            problem = Problem(problem.cause, pip_command("uninstall", name))
        yield judged("plugin", problem, f"{name} {installed(name)}, platform {PLUGINS[name].platform}")
    for claimed in dict.fromkeys(PLUGINS[name].platform for name in plugins):
        rivals = [name for name in plugins if PLUGINS[name].platform == claimed]
        if len(rivals) > 1:
            # They may have overwritten each other's files, so the one to keep is installed afresh.
            kept = next((name for name in rivals if name in working), rivals[0])
            fix = f"{pip_command('uninstall', *rivals)} && {pip_command('install', kept)}"
            yield Finding("plugin", "problem", f"{' and '.join(rivals)} claim the same platform, {claimed}", fix)


def plugin_problem(name: str) -> Problem | None:
    if PLUGINS[name] is JAX_METAL:
        return installation.jax_metal_problem()
    if problem := installation.macos_problem(name):
        return problem
    for package, bounds in _jax_requirements(name).items():
        version = installed(package)
        if version and not bounds.contains(version, prereleases=True):
            cause = f"{name} {installed(name)} needs {package}{bounds}, and {version} is installed"
            return Problem(cause, reinstall_command([name]))
    if installation.gets_no_work(name, installed(name)):
        other = "jax-mps" if PLUGINS[name].platform == "mps" else name
        fix = f"{pip_command('uninstall', name)} && {pip_command('install', '--upgrade', other)}"
        return Problem(f"metalsafe gives {name} {installed(name)} no work, since its faults are not known", fix)
    return None


def _jax_requirements(plugin: str) -> dict[str, SpecifierSet]:
    """The plugin's own bounds on jax and jaxlib. Unlike jax-metal, the maintained ones declare theirs."""
    bounds = {"jax": SpecifierSet(), "jaxlib": SpecifierSet()}
    for line in importlib.metadata.requires(plugin) or []:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line)
            name, marker = canonicalize_name(requirement.name), requirement.marker
            if name in bounds and (marker is None or marker.evaluate({"extra": ""})):
                bounds[name] &= requirement.specifier
    return bounds


def reinstall_command(plugins: list[str]) -> str:
    """The command that installs a JAX which suits the plugin."""
    maintained = [name for name in plugins if PLUGINS[name].is_maintained]
    if plugins and not maintained:
        return installation.jax_metal_command()
    bounds = _jax_requirements(maintained[0]) if maintained else dict.fromkeys(("jax", "jaxlib"), SpecifierSet())
    return pip_command("install", "--upgrade", *(f"{package}{bound}" for package, bound in bounds.items()))
