"""The child's side of the probe."""

import functools
import os
import resource
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import jax

from metalsafe.compat.lowering import compile_text


def serve(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashing is its job
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    jax.config.update("jax_enable_x64", True)  # the module alone decides the types
    jax.devices()
    connection = Connection(descriptor)
    connection.send("ready")
    while True:
        try:
            platform, module, arguments = connection.recv()
        except EOFError:
            return
        try:
            run = _compiled(platform, module)
            connection.send(("done", [] if arguments is None else run(arguments)))
        except Exception as error:
            connection.send(("refused" if is_refusal(error) else "broken", f"{error}"))


def is_refusal(error: BaseException) -> bool:
    """Whether the plugin will not take the program, as opposed to being short of memory today."""
    return isinstance(error, jax.errors.JaxRuntimeError | NotImplementedError) and "RESOURCE_EXHAUSTED" not in str(
        error
    )


@functools.lru_cache(maxsize=8)
def _compiled(platform: str, module: str) -> Any:
    return compile_text(module, jax.local_devices(backend=platform)[0])


def _end_with_parent(parent: int) -> None:
    """A hung child would never notice the end of its input."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
