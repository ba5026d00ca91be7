"""One call as JAX hands it to the lowering hook, and where its arguments and results live."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metalsafe.backend.target import Target
from metalsafe.compat import marks
from metalsafe.compat.arrays import (
    SMALL_BYTES,
    devices_of,
    is_on_one_cpu,
    is_unnamed,
    placement_of,
    sharding_of,
    unnamed_sharding,
)
from metalsafe.compat.meshes import inherited_sharding
from metalsafe.compat.names import UNSPECIFIED
from metalsafe.compat.outlines import uncommitted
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

    def free_of_cpu(self) -> "Call":
        """The same call for the GPU, which JAX would refuse while an argument or a sharding names the CPU."""

        def is_open(sharding: Any, aval: Any) -> bool:
            shape, dtype = stored_type(aval)
            return is_unnamed(sharding) and math.prod(shape) * dtype.itemsize > SMALL_BYTES

        given, wanted = self.options["in_shardings"], zip(self.options["out_shardings"], self.jaxpr.out_avals)
        options = self.options | {
            "in_shardings": tuple(UNSPECIFIED if is_on_one_cpu(x) else x for x in given),
            "out_shardings": tuple(UNSPECIFIED if is_open(x, aval) else x for x, aval in wanted),
        }
        arguments = [uncommitted(x) if is_on_one_cpu(placement_of(x)[0]) else x for x in self.arguments]
        return dataclasses.replace(self, arguments=arguments, options=options)


def signature_on(call: Call, target: Target) -> Signature:
    """Types that the GPU lacks live on the CPU. Others live on the GPU, or under `fastest` where they were made."""
    profile = target.profile
    stays_on_cpu = call.everywhere and target.settings.placement == "cpu"

    def home(aval: Any) -> Any:
        return target.gpu if profile.holds(stored_type(aval)[1]) and not stays_on_cpu else target.cpu

    def result(aval: Any, wish: Any) -> Result:
        dtype = stored_type(aval)[1]
        if is_on_one_cpu(wish) and profile.holds(dtype):
            return Result(aval, target.cpu, wish, not is_unnamed(wish))
        if target.gpu and call.committed and profile.holds(dtype) and not devices_of(wish):
            wish = inherited_sharding(aval, target.gpu, call.arguments, call.options)
        on_gpu = any(device.platform == call.platform for device in devices_of(wish))
        if on_gpu and (profile.holds(dtype) or dtype.name in profile.support.stored_dtypes):
            return Result(aval, target.gpu, wish, True)
        device = target.gpu if call.committed and profile.holds(dtype) else home(aval)
        # Outside metalsafe, only being committed keeps JAX from handing such an array to the GPU.
        committed = call.committed if device is target.gpu else not call.everywhere
        anywhere = target.measures_speed and device is target.gpu and not committed
        return Result(aval, device, _sharding(device, committed), committed, anywhere)

    return signature_of(call, lambda aval: _sharding(home(aval), False), result)


def _sharding(device: Any, committed: bool) -> Any:
    return device and (unnamed_sharding if device.platform == "cpu" and not committed else sharding_of)(device)


def signature_of(call: Call, sharding: Callable[[Any], Any], result: Callable[[Any, Any], Result]) -> Signature:
    shardings = list(map(sharding, call.jaxpr.in_avals))
    results = list(map(result, call.jaxpr.out_avals, call.options["out_shardings"]))
    return Signature(call.name, call.jaxpr.in_avals, shardings, results, call.options["donated_invars"], call.x64)
