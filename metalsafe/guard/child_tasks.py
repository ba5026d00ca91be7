"""What the child process does for a trial."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.compat.lowering import compile_text
from metalsafe.compat.names import enable_x64


def start() -> None:
    jax.config.update("jax_enable_x64", True)  # the module alone decides the types
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        # A compiler's first use is slow, which must not count against the first program.
        with jax.default_device(device), contextlib.suppress(Exception):
            jax.jit(lambda x: x).lower(np.float32(0)).compile()


def attempt(task: str, *arguments: Any) -> tuple[str | None, Any]:
    """The text of the plugin's refusal, if any, and the result of one of the functions below."""
    try:
        return None, globals()[task](*arguments)
    except Exception as error:
        if not is_refusal(error):
            raise
        return str(error), None


def is_refusal(error: BaseException) -> bool:
    """Whether the plugin will not take the program, as opposed to being short of memory today."""
    from_plugin = isinstance(error, jax.errors.JaxRuntimeError | NotImplementedError)
    return from_plugin and "RESOURCE_EXHAUSTED" not in str(error)


def be_ready() -> None:
    """Asked first, so that the child's start is no part of a time that the parent takes."""


def survive(platform: str, module: str, arguments: Sequence[Any] | None) -> None:
    """Compiles a StableHLO module, and runs it unless `arguments` is None."""
    function = _compiled(platform, module)
    if arguments is not None:
        function(arguments)


def script_agrees(platform: str, text: str, x64: bool, kinds: Sequence[str], seed: int) -> bool:
    """Whether a script for a bug report finds this platform right, on these inputs."""
    try:
        with enable_x64(x64):
            _loaded(text)["compare"](jax.local_devices(backend=platform)[0], kinds, seed)
    except AssertionError:
        return False
    return True


@functools.lru_cache(maxsize=8)
def _compiled(platform: str, module: str) -> Any:
    return compile_text(module, jax.local_devices(backend=platform)[0])


@functools.lru_cache(maxsize=1)
def _loaded(text: str) -> dict[str, Any]:
    """The text is one that the parent has just made, never one from the store."""
    names: dict[str, Any] = {"__name__": "reproducer"}
    exec(text, names)
    return names
