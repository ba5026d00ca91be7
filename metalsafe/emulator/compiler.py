"""Asks the real jax-metal compiler what it makes of a program."""

import dataclasses
import functools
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

from . import build

# What jaxlib 0.4.34 to 0.6.2 writes for a plugin of PJRT API 0.47. Later ones write a version it cannot read.
STABLEHLO_VERSION = "0.19.0"

_STATUS = {"0": "accepted", "1": "rejected", "2": "crashed"}
_MINIMAL = (
    "func.func @main(%x: tensor<f32>) -> tensor<f32> { %y = stablehlo.abs %x : tensor<f32> return %y : tensor<f32> }"
)
_TYPICAL = Path(__file__).parent / "host" / "typical.mlir"
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Verdict:
    status: Literal["accepted", "rejected", "crashed"]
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
    text = (
        module
        if isinstance(module, str)
        else module.operation.get_asm(enable_debug_info=False, print_generic_op_form=True)
    )
    key = hashlib.sha256(f"{build.HOST_VERSION} {jaxlib.__version__} {text}".encode()).hexdigest()
    kept = build.CACHE / "verdicts" / key[:2] / key
    if kept.exists():
        return Verdict(**json.loads(kept.read_text()))
    try:
        artifact = serialize(text)
    except RuntimeError as error:
        return Verdict("rejected", f"not expressible in StableHLO {STABLEHLO_VERSION}: {error}", "")
    verdict = compile_bytes(artifact)
    kept.parent.mkdir(parents=True, exist_ok=True)
    draft = kept.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    draft.write_text(json.dumps(dataclasses.asdict(verdict)))
    draft.replace(kept)
    return verdict


def check(function: Callable[..., Any], *args: Any) -> Verdict:
    """The plugin's verdict on `jax.jit(function)(*args)`."""
    return compile_module(lower(function, *args))


def compile_bytes(artifact: bytes) -> Verdict:
    """The plugin's verdict on exactly these bytes."""
    with _lock, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "module"
        path.write_bytes(artifact)
        server = _server(os.getpid())
        assert server.stdin and server.stdout
        print(path, file=server.stdin, flush=True)
        answer = server.stdout.readline().strip()
        log = path.with_suffix(".log").read_text(errors="replace") if answer else "it has ended"
    if answer not in _STATUS:
        raise RuntimeError(f"the host failed, so the plugin's verdict is unknown: {log[-2000:]}")
    module, _, message = log.rpartition("\n@error\n") if answer != "0" else (log, "", "")
    if answer == "2":
        message = f"{module[-500:]}\n{message}"
    return Verdict(_STATUS[answer], message.strip(), module)  # type: ignore[arg-type]


@functools.cache
def _server(process_id: int) -> "subprocess.Popen[str]":
    """One host per process. It ends when its standard input closes."""
    command = build.host_command()
    for name, text in [("typical", _TYPICAL.read_text()), ("minimal", _MINIMAL)]:
        path = build.CACHE / f"{name}-{build.HOST_VERSION}"
        if not path.exists():
            draft = path.with_suffix(f".{process_id}")
            draft.write_bytes(serialize(text))
            draft.replace(path)
        command.append(str(path))
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
