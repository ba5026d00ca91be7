"""What the selftest asks of its child process, which may die at any of them."""

import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import metalsafe
from metalsafe import settings
from metalsafe.backend import findings, hardware, memory
from metalsafe.commands.selftest import measuring
from metalsafe.commands.selftest.closeness import difference
from metalsafe.compat.names import enable_x64
from metalsafe.dispatch import hook, routing
from metalsafe.dispatch.executable import stored_array
from metalsafe.rewrites import support
from metalsafe.rewrites.registry import Example
from metalsafe.rewrites.rules.library import RULES
from metalsafe.system import installation
from metalsafe.system.plugins import APPLE_PLATFORMS
from metalsafe.system.store import open_store


def describe() -> dict[str, Any]:
    """The versions here, and each rule's defect. Nothing in it is personal."""
    device = jax.devices()[0]
    plugin = support.support_for(device.platform).plugin.distribution if device.platform in APPLE_PLATFORMS else None
    machine = {
        "plugin": plugin,
        "plugin_version": plugin and installation.installed(plugin),
        **{name: installation.installed(name) for name in ("metalsafe", "jax", "jaxlib")},
        "python": platform.python_version(),
        "macos": installation.macos_text(),
        "architecture": platform.machine(),
        "device_kind": device.device_kind,
        "emulated": hardware.is_stand_in(device),
    }
    return {"machine": machine, "defects": {name: rule.defect.name for name, rule in RULES.items() if rule.example}}


def bare(rule: str) -> str:
    return outcome(_example(rule), jax.jit)


def cured(rule: str) -> str:
    hook.forget_programs()
    metalsafe.configure(placement="gpu", guard="off", fallback="quiet", float64="cpu", disable=())
    with routing.assuming(findings.Findings(defects=frozenset({RULES[rule].defect.name}))):
        return outcome(_example(rule), metalsafe.jit)


def _example(rule: str) -> Example:
    example = RULES[rule].example
    assert example is not None
    return example


def outcome(example: Example, jit: Callable[..., Any]) -> str:
    """One of right, wrong, error and crash; or skipped, if this JAX cannot run the example even on the CPU, or
    if it could fill a third of this Mac's memory.
    """
    if platform.system() == "Darwin" and 3 * example.memory > memory.installed_bytes():
        return "skipped"
    arguments = example.arguments

    def results(jit: Callable[..., Any]) -> list[Any]:
        leaves = jax.tree.leaves(jit(lambda *given: example.function(*given))(*arguments))
        return [np.asarray(stored_array(leaf)) for leaf in leaves]

    with enable_x64(example.x64), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                expected = results(jax.jit)
        except Exception:
            return "skipped"
        try:
            return "wrong" if difference(results(jit), expected) else "right"
        except Exception:
            return "error"
        except KeyboardInterrupt:
            raise
        except BaseException:  # an emulator's stand-in for the end of the process
            return "crash"


def measure() -> dict[str, float]:
    return measuring.figures(jax.devices()[0], jax.devices("cpu")[0])


def save(tried: Sequence[str], failed: Sequence[str], seen: Sequence[str], figures: Mapping[str, float]) -> bool:
    """What an earlier run found of the rules that were not tried stays."""
    store = open_store(support.support_for(jax.devices()[0].platform).plugin.distribution, settings.current())
    before = findings.load(store)
    defects = before.defects.difference(RULES[name].defect.name for name in tried).union(seen)
    after = findings.Findings(before.failed_rules.difference(tried).union(failed), defects, figures)
    return findings.save(store, after)
