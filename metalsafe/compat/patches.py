"""Every change that metalsafe makes to JAX, in one table. Each replaces one function by a wrapper of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from metalsafe.compat import names, shortcut, wrappers


@dataclasses.dataclass(frozen=True)
class Patch:
    target: str  # "module:attribute" below jax._src
    wrap: Callable[..., Any]  # from JAX's function and the hooks that `apply` got, to its replacement
    purpose: str
    optional: bool = False  # whether some releases of JAX have no such function, and need no patch


PATCHES = {
    "lowering": Patch(
        "pjit:_resolve_and_lower",
        wrappers.lowering,
        "Shows metalsafe every jit, eager operation and ahead-of-time call.",
    ),
    "ahead_of_time": Patch(
        "stages:Traced lower",
        wrappers.ahead_of_time,
        "Shows it `.lower()` on a JAX where that no longer takes the same road as a call.",
    ),
    "pmap": Patch(
        "interpreters.pxla:lower_parallel_callable",
        wrappers.pmap,
        "Shows it pmap, which is a jit only on later JAX.",
        optional=True,
    ),
    "device_put": Patch(
        "dispatch:_device_put_impl",
        wrappers.device_put,
        "Keeps an array of a type that the GPU lacks on the CPU.",
    ),
    "shorten_calls": Patch(
        "pjit:_python_pjit_helper",
        shortcut.shortened,
        "Sends a repeated call of a plan straight to it, since JAX's Python dispatch costs as much as a small plan.",
        optional=True,
    ),
    "restart": Patch(
        "xla_bridge:_init_backend",
        wrappers.kept_clients,
        "Keeps a client through `clear_backends`, after which jax-metal would crash.",
    ),
    "memory_analysis": Patch(
        "stages:Compiled memory_analysis",
        wrappers.memory_analysis,
        "Answers None where asking would crash jax-metal.",
    ),
}


def apply(name: str, *hooks: Any) -> None:
    patch = PATCHES[name]
    original = names.find(patch.target, optional=True)
    if original is None and patch.optional:
        return
    module, _, path = patch.target.partition(":")
    *owners, attribute = path.split()
    replacement = patch.wrap(original, *hooks)
    if replacement is not original:
        owner = names.find(f"{module}:{' '.join(owners)}", optional=True)
        setattr(owner, attribute, functools.wraps(original)(replacement))


for _patch in PATCHES.values():
    names.find(_patch.target, optional=_patch.optional)  # so that one that has moved is known before any is applied
