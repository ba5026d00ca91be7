"""What a program is compiled for: the devices, the plugin's profile, the settings and what was learned here."""

import dataclasses
import functools
from typing import Any

import jax

import metalsafe.rewrites.rules.library  # noqa: F401 (it registers the rules)
from metalsafe import settings
from metalsafe.backend import findings, hardware
from metalsafe.backend.rates import Machine, default_machine
from metalsafe.rewrites import support
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.registry import switched_off
from metalsafe.settings import Settings
from metalsafe.system import installation
from metalsafe.system.store import Store, open_store


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    profile: Profile
    settings: Settings
    machine: Machine
    gpu: Any  # None where a program is only lowered or explained
    store: Store | None  # None where the guard is off, or there is nothing to guard
    memory: Store | None = None  # for rates and choices, whatever the guard's setting
    is_measured: bool = False  # whether `machine` tells how long a GPU call will take
    times_both: bool = False  # whether a GPU segment goes to the CPU if its paired call is faster there
    compiler_options: tuple[tuple[str, Any], ...] = ()  # the user's

    @functools.cached_property
    def cpu(self) -> Any:
        try:
            return jax.local_devices(backend="cpu")[0]
        except RuntimeError as error:
            raise RuntimeError(
                "metalsafe needs the CPU backend, which JAX_PLATFORMS leaves out. Import metalsafe before JAX "
                f"computes anything, or run: export JAX_PLATFORMS={self.profile.plugin.platform},cpu"
            ) from error

    @property
    def weighs_costs(self) -> bool:
        """Whether work that the GPU could do may go to the CPU for being faster there."""
        return self.settings.placement in ("auto", "fastest") and self.settings.fallback != "error"

    @functools.cached_property
    def measures_speed(self) -> bool:
        return hardware.measures_speed(self.settings, self.gpu)

    def compile(self, lowering: Any) -> Any:
        return lowering.compile(dict(self.compiler_options) or None)

    def favouring_gpu(self) -> "Target":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, placement="gpu"))


def target_for(platform: str, gpu: Any, assumed: findings.Findings | None = None) -> Target:
    """`assumed` takes the place of what the selftest has stored."""
    macos = installation.macos_version()
    return _target(platform, gpu, macos, installation.chip(), settings.current(), assumed)


@functools.lru_cache(maxsize=16)
def _target(
    platform: str,
    gpu: Any,
    macos: tuple[int, int] | None,
    chip: int | None,
    chosen: Settings,
    assumed: findings.Findings | None,
) -> Target:
    supported = support.support_for(platform)
    store = None if gpu is None else open_store(supported.plugin.distribution, chosen)
    found = assumed or findings.load(store)
    profile = Profile(
        supported,
        macos,
        chip=chip,
        disabled_rules=switched_off(chosen.disable),
        failed_rules=found.failed_rules,
        seen_defects=found.defects,
        narrows=chosen.float64 == "float32",
    )
    machine = default_machine(supported.plugin.distribution).with_figures(found.figures)
    return Target(profile, chosen, machine, gpu, None if chosen.guard == "off" else store, store)


def forget_targets() -> None:
    _target.cache_clear()
