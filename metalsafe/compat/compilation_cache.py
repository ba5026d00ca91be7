"""Has JAX's persistent compilation cache decide for each backend, and not once for the whole process.

JAX keys an entry by the module that is compiled, which is the repaired one. So a changed rule gives another key.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from metalsafe.system.plugins import APPLE_PLATFORMS, PLUGINS

# jax-metal would store a Metal program as a CPU's, jax-metallib compiles again as it loads, and the rest refuse.
_STORING = PLUGINS["jax-graft"].platform


def for_each_backend(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Before JAX 0.12, the answer for the first backend that compiles holds for all, and for an Apple GPU it is no."""
    reset_cache()  # forgets that answer, if the GPU has compiled already

    def is_cache_used(backend: Any) -> bool:
        if backend.platform not in APPLE_PLATFORMS:
            return original(backend)
        return backend.platform == _STORING and original(jax.local_devices(backend="cpu")[0].client)

    return is_cache_used
