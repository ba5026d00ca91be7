"""Every change that metalsafe makes to another library, in one table. Each waits for the import of its module.

These libraries ask for the platform's name, and fail or give another result on one that they do not know. A target is
a method or a name that its own module looks up, so that it can be replaced after others have imported from there.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import jax

import _metalsafe_boot
from metalsafe.compat.arrays import unnamed_sharding
from metalsafe.compat.patches import Patch, replace
from metalsafe.system.plugins import APPLE_PLATFORMS

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Adapter:
    target: str  # "module:attribute". A release of the library that lacks it is left alone.
    instead: Function  # gets the library's function and its arguments, while an Apple GPU is the default device
    purpose: str
    # A later module to wait for. One that is the first to import JAX is only half run when metalsafe starts.
    after: str | None = None


class _JaxOnCpu:
    """The module `jax`, as it answers on a machine with no GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jax, name)

    def default_backend(self) -> str:
        return "cpu"

    def devices(self) -> list[Any]:
        return jax.devices("cpu")

    def local_devices(self) -> list[Any]:
        return jax.local_devices(backend="cpu")


def _as_on_cpu(function: Any, /, *arguments: Any, **named: Any) -> Any:
    """Only this one call gets the CPU's answers. What it computes is placed as usual."""
    scope = function.__globals__ | {"jax": _JaxOnCpu()}
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*arguments, **named)


def _names_the_gpu(kind: str) -> bool:
    return kind.lower() in ("gpu", jax.default_backend().lower())


def _keras_device(find: Function, name: Any) -> Any:
    kind, colon, index = str(name).partition(":")
    return find(jax.default_backend() + colon + index if isinstance(name, str) and _names_the_gpu(kind) else name)


def _chex_count(count: Function, devtype: str, backend: str | None = None) -> int:
    if _names_the_gpu(devtype):
        return sum(device.platform in APPLE_PLATFORMS for device in jax.devices(backend))
    return count(devtype, backend or "cpu")


def _stored_sharding(find: Function, stored: Any) -> Any:
    is_cpu = stored.device_str in ("cpu:0", "TFRT_CPU_0")
    return unnamed_sharding(jax.local_devices(backend="cpu")[0]) if is_cpu else find(stored)


def _export_for_cpu(start: Function, /, *arguments: Any, **named: Any) -> None:
    key = "native_serialization_platforms"
    start(*arguments, **named | {key: named.get(key) or ("cpu",)})


ADAPTERS = (
    Adapter(
        "numpyro.infer.mcmc:local_device_count",
        lambda count: count("cpu"),
        "Lets NumPyro count the CPU's devices. It would see one GPU, and draw its chains one after another.",
    ),
    Adapter(
        "numpyro.primitives:_subsample_fn",
        _as_on_cpu,
        "Has a plate draw the CPU's minibatch. On any other platform the same key gives other rows.",
    ),
    Adapter(
        "mujoco.mjx._src.io:_resolve_impl",
        lambda resolve, device: resolve(jax.devices("cpu")[0] if device.platform in APPLE_PLATFORMS else device),
        "Gives MJX its JAX implementation, where it would refuse the device.",
    ),
    *(
        Adapter(
            f"keras.src.backend.jax.{module}:_uses_cpu",
            lambda *_: True,
            "Has Keras's argmax and argmin order -0.0 before 0.0, as they do only on the CPU.",
        )
        for module in ("ops.numpy", "numpy")  # the second is its place up to Keras 3.15
    ),
    Adapter(
        "keras.src.backend.jax.distribution_lib:_to_backend_device",
        _keras_device,
        "Lets `keras.device` find the GPU as `gpu:0`, and by the name that Keras lists but then puts in lower case.",
    ),
    Adapter(
        "jax.experimental.jax2tf.jax2tf:NativeSerializationImpl __init__",
        _export_for_cpu,
        "Has jax2tf, and so Keras's `export`, write for the CPU. TensorFlow cannot run what is for an Apple GPU.",
    ),
    Adapter(
        "chex._src.asserts_internal:num_devices_available",
        _chex_count,
        "Lets Chex's assertions count the CPU's devices, and the GPU as `gpu` or by its own name, which they refuse.",
        after="chex._src.variants",
    ),
    Adapter(
        "orbax.checkpoint._src.multihost.multislice:get_device_memory",
        _as_on_cpu,
        "Tells Orbax the machine's memory, which the GPU shares, where it would refuse the device.",
    ),
    Adapter(
        "orbax.checkpoint._src.metadata.sharding:SingleDeviceShardingMetadata to_jax_sharding",
        _stored_sharding,
        "Lets Orbax restore, with no target, an array that was saved from the CPU. It looks only at `jax.devices()`.",
    ),
    Adapter(
        "scico.linop.xray.astra:XRayTransform2D __init__",
        _as_on_cpu,
        "Has SCICO make ASTRA's projector for the CPU. It would make none.",
    ),
)


def apply_all(is_on: Callable[[], bool]) -> None:
    for adapter in ADAPTERS:
        package, _, target = adapter.target.partition(".")
        patch = Patch(target, _while_on_gpu, adapter.purpose, optional=True, package=package)
        apply = functools.partial(replace, patch, (adapter.instead, is_on))
        _metalsafe_boot.after_importing(adapter.after or adapter.target.partition(":")[0], apply)


def _while_on_gpu(original: Function, instead: Function, is_on: Callable[[], bool]) -> Function:
    def adapted(*arguments: Any, **named: Any) -> Any:
        if is_on() and jax.default_backend() in APPLE_PLATFORMS:
            return instead(original, *arguments, **named)
        return original(*arguments, **named)

    return adapted
