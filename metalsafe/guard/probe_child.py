"""The child's side of the probe."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from metalsafe.compat.lowering import compile_text


def start() -> None:
    jax.config.update("jax_enable_x64", True)  # the module alone decides the types
    jax.devices()


def run(platform: str, module: str, arguments: Sequence[Any] | None) -> tuple[str | None, list[Any]]:
    """The text of the plugin's refusal, if any, and the results."""
    try:
        function = _compiled(platform, module)
        return None, [] if arguments is None else function(arguments)
    except Exception as error:
        if not is_refusal(error):
            raise
        return str(error), []


def is_refusal(error: BaseException) -> bool:
    """Whether the plugin will not take the program, as opposed to being short of memory today."""
    return isinstance(error, jax.errors.JaxRuntimeError | NotImplementedError) and "RESOURCE_EXHAUSTED" not in str(
        error
    )


@functools.lru_cache(maxsize=8)
def _compiled(platform: str, module: str) -> Any:
    return compile_text(module, jax.local_devices(backend=platform)[0])
