"""Asks the real jax-metal compiler what it makes of a program."""

import atexit
import contextlib
import dataclasses
import hashlib
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jaxlib
from jax._src.lib import xla_client

from . import build, cache, stablehlo
from .errors import EmulatorError

# What jaxlib 0.4.34 to 0.6.2 writes for a plugin of PJRT API 0.47. Later ones write a version it cannot read.
STABLEHLO_VERSION = "0.19.0"

Status = Literal["accepted", "rejected", "crashed"]

_ERROR_MARK = "\n@error\n"
_KILLED = "killed from outside"
_STATUS: dict[str, Status] = {"0": "accepted", "1": "rejected", "2": "crashed"}
_MINIMAL = (
    "func.func @main(%x: tensor<f32>) -> tensor<f32> { %y = stablehlo.abs %x : tensor<f32> return %y : tensor<f32> }"
)
_TYPICAL = Path(__file__).parent / "host" / "typical.mlir"
_lock = threading.Lock()
_servers: dict[int, "subprocess.Popen[str]"] = {}  # by process, since a fork must not share its parent's


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Status
    message: str  # the plugin's error, or where it crashed
    module: str  # the MPS program that macOS would run, if the plugin got that far

    @property
    def accepted(self) -> bool:
        return self.status == "accepted"


def lower(function: Callable[..., Any], *args: Any) -> Any:
    """The StableHLO module that `jax.jit(function)(*args)` produces on a Mac, with every argument kept."""
    traced = jax.jit(function, keep_unused=True).trace(*args)
    return traced.lower(lowering_platforms=("METAL",)).compiler_ir()


def serialize(text: str) -> bytes:
    """The bytes that jaxlib hands the plugin for this module."""
    return xla_client._xla.mlir.serialize_portable_artifact(text, STABLEHLO_VERSION)


def compile_module(module: Any) -> Verdict:
    """The plugin's verdict on a StableHLO module. Verdicts are kept on disk, by content."""
    text = module if isinstance(module, str) else stablehlo.text(module)
    key = hashlib.sha256(f"{build.HOST_VERSION} {jaxlib.__version__} {text}".encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError, TypeError):  # missing or damaged
        return Verdict(**json.loads(cache.read(key)))
    try:
        artifact = serialize(text)
    except RuntimeError as error:
        return Verdict("rejected", f"not expressible in StableHLO {STABLEHLO_VERSION}: {error}", "")
    verdict = compile_bytes(artifact)
    if verdict.message != _KILLED:
        with contextlib.suppress(EmulatorError):  # a full disk costs only time
            cache.keep(key, json.dumps(dataclasses.asdict(verdict)).encode())
    return verdict


def check(function: Callable[..., Any], *args: Any) -> Verdict:
    """The plugin's verdict on `jax.jit(function)(*args)`."""
    return compile_module(lower(function, *args))


def compile_bytes(artifact: bytes) -> Verdict:
    """The plugin's verdict on exactly these bytes."""
    with _lock, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "module"
        path.write_bytes(artifact)
        answer = _ask(path)
        log = path.with_suffix(".log").read_text(errors="replace") if answer else "it has ended"
    if answer not in _STATUS:
        raise EmulatorError(f"the host failed, so the plugin's verdict is unknown: {log[-2000:]}")
    status = _STATUS[answer]
    if status == "accepted":
        return Verdict(status, "", log)
    module, marked, message = log.rpartition(_ERROR_MARK)
    if status == "crashed":
        message = f"{module[-500:]}\n{message}" if marked else _KILLED
    return Verdict(status, message.strip(), module)


def _ask(path: Path) -> str:
    """The host's one-line answer, or "" if it has ended."""
    server = _server()
    assert server.stdin and server.stdout
    answer = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(path, file=server.stdin, flush=True)
            answer = server.stdout.readline().strip()
    finally:
        if not answer:  # after Ctrl-C, too: its late answer would be taken for the next program's
            _stop_server()
    return answer


def _server() -> "subprocess.Popen[str]":
    """One host per process. Should the process die, the host ends as its standard input closes."""
    if (server := _servers.get(os.getpid())) and server.poll() is None:
        return server
    _stop_server()
    command = build.host_command()
    for name, text in [("typical", _TYPICAL.read_text()), ("minimal", _MINIMAL)]:
        path = build.CACHE / f"{name}-{build.HOST_VERSION}"
        if not path.exists():
            build.write(path, serialize(text))
        command.append(str(path))
    pipe = subprocess.PIPE
    _servers[os.getpid()] = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
    return _servers[os.getpid()]


@atexit.register
def _stop_server() -> None:
    if server := _servers.pop(os.getpid(), None):
        with contextlib.suppress(BrokenPipeError), server:  # closes the pipes and waits
            server.kill()
