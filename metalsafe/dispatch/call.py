"""One call as JAX hands it to the lowering hook, and where its arguments and results live."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.backend.target import Target
from metalsafe.compat import marks
from metalsafe.compat.arrays import devices_of, sharding_of
from metalsafe.compat.meshes import inherited_sharding
from metalsafe.dispatch.executable import Result, Signature
from metalsafe.ir.expansions import stored_type


@dataclasses.dataclass(frozen=True)
class Call:
    arguments: Sequence[Any]
    jaxpr: Any
    options: dict[str, Any]
    device: Any  # where the user wants it to run; None if it is only lowered, for a platform that is not here
    platform: str
    committed: bool
    everywhere: bool  # whether all of JAX goes through metalsafe
    x64: bool = dataclasses.field(default_factory=lambda: jax.config.jax_enable_x64)

    @property
    def name(self) -> str:
        return marks.unmarked(self.options["name"])

    @property
    def compiler_options(self) -> tuple[tuple[str, Any], ...]:
        return tuple(self.options.get("compiler_options_kvs") or ())

    @property
    def is_export(self) -> bool:
        return getattr(self.options["lowering_parameters"], "for_export", False)


def signature_on(call: Call, target: Target) -> Signature:
    """Types that the GPU lacks live on the CPU. Others live on the GPU, or under `fastest` where they were made."""
    profile = target.profile
    stays_on_cpu = call.everywhere and target.settings.placement == "cpu"

    def home(aval: Any) -> Any:
        return target.gpu if profile.holds(stored_type(aval)[1]) and not stays_on_cpu else target.cpu

    def result(aval: Any, wish: Any) -> Result:
        dtype = stored_type(aval)[1]
        if target.gpu and call.committed and profile.holds(dtype) and not devices_of(wish):
            wish = inherited_sharding(aval, target.gpu, call.arguments, call.options)
        on_gpu = any(device.platform == call.platform for device in devices_of(wish))
        if on_gpu and (profile.holds(dtype) or dtype.name in profile.support.stored_dtypes):
            return Result(aval, target.gpu, wish, True)
        device = target.gpu if call.committed and profile.holds(dtype) else home(aval)
        # Outside metalsafe, only being committed keeps JAX from handing such an array to the GPU.
        committed = call.committed if device is target.gpu else not call.everywhere
        anywhere = target.measures_speed and device is target.gpu and not committed
        return Result(aval, device, device and sharding_of(device), committed, anywhere)

    return signature_of(call, home, result)


def signature_of(call: Call, home: Callable[[Any], Any], result: Callable[[Any, Any], Result]) -> Signature:
    shardings = [home(aval) and sharding_of(home(aval)) for aval in call.jaxpr.in_avals]
    results = list(map(result, call.jaxpr.out_avals, call.options["out_shardings"]))
    return Signature(call.name, call.jaxpr.in_avals, shardings, results, call.options["donated_invars"], call.x64)
