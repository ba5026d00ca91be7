"""Whether the bridge and the GPU really work, tried in child processes."""

import re
from collections.abc import Iterator

from metalsafe import settings
from metalsafe.bridge import trial
from metalsafe.commands.doctor.findings import Finding, judged
from metalsafe.commands.doctor.variables import check_platforms, check_settings, platforms_in_use
from metalsafe.commands.doctor.versions import plugin_problem, reinstall_command
from metalsafe.errors import first_line
from metalsafe.system import installation
from metalsafe.system.installation import Problem, release
from metalsafe.system.plugins import BRIDGE
from metalsafe.system.worker import Died, TimedOut, Worker, WorkerError

TIME_LIMIT_S = 120.0  # a first import of JAX can take a minute while macOS scans its libraries


def check_gpu(plugins: list[str]) -> Iterator[Finding]:
    if plugins and check_settings().status == "problem":  # they would stop the child's import of JAX
        yield Finding("gpu", "note", "not tried until the settings are mended")
        return
    is_wanted = BRIDGE.plugin.platform in platforms_in_use(plugins)
    if is_wanted and installation.needs_bridge() and not installation.jax_metal_problem():
        yield (bridge := _bridge(plugins))
        if bridge.status == "problem":
            yield Finding("gpu", "note", "without the bridge, metalsafe runs every program on the CPU")
            return
    yield _small_program(plugins)


def _bridge(plugins: list[str]) -> Finding:
    """Always a new trial, so that the doctor also clears a stored failure whose cause has gone."""
    verdict = trial.run(settings.from_environment())
    is_untested = release(installation.installed("jaxlib") or "") > release(BRIDGE.newest_jax)
    if verdict.failure is None:
        detail = f"version {BRIDGE.version}; its trial agreed with the CPU"
        if is_untested:
            return Finding("bridge", "note", f"{detail}, but it was tested only up to jaxlib {BRIDGE.newest_jax}")
        return Finding("bridge", "ok", detail)
    fix = installation.jax_metal_command() if is_untested else installation.unbridged_command()
    known = _recognize(verdict.output, plugins)
    # Another JAX cures all else, but not a macOS or a Python that is at fault.
    is_deeper = known is not None and known.fix != reinstall_command(plugins)
    return judged("bridge", known if is_deeper else Problem(verdict.failure, fix), "")


def _small_program(plugins: list[str]) -> Finding:
    reinstall = reinstall_command(plugins)
    try:
        with Worker(f"{__package__}.gpu_child") as child:
            platform, is_right = child.ask("try_jax", seconds=TIME_LIMIT_S)
    except WorkerError as error:
        return judged("gpu", _recognize(f"{error}\n{error.output}", plugins) or Problem(_ending(error), reinstall), "")
    if not is_right:
        return Finding("gpu", "problem", f"a small program gave a wrong result on {platform}", reinstall)
    if platform != "cpu":
        return Finding("gpu", "ok", f"a small program ran on {platform}")
    if not plugins or check_platforms(plugins).status != "ok" or any(map(plugin_problem, plugins)):
        return Finding("gpu", "note", "JAX works, on the CPU")  # the reason is listed already
    return Finding("gpu", "problem", "JAX finds no GPU", reinstall)


def _ending(error: WorkerError) -> str:
    if isinstance(error, TimedOut):
        return f"JAX gave no answer in {TIME_LIMIT_S:g} s"
    if isinstance(error, Died):
        last_line = error.output.strip().rpartition("\n")[2]
        return f"JAX crashed ({error})" + (f": {first_line(last_line)}" if last_line else "")
    return f"JAX failed: {first_line(error)}"


def _recognize(output: str, plugins: list[str]) -> Problem | None:
    """The cause of a known error text."""
    reinstall = reinstall_command(plugins)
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
            check_platforms(plugins).fix or "unset JAX_PLATFORMS",
        ),
    ]
    for pattern, cause, fix in symptoms:
        if match := re.search(pattern, output):
            return Problem(f'{cause} ("{match[0]}")', fix)
    return None
