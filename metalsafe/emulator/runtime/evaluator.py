"""Takes MPSGraph's part for the emulated processes: it loads MPS programs, and runs them on the bytes of buffers.

It runs in a native process, and host/evaluator.c is the other side. A word is 8 bytes, and bytes follow their count.

    LOAD, the text                                   ->  DONE, the program's number
    RUN, the number, n, n buffers, how many results  ->  DONE, the results

In place of DONE, either may be answered by CRASH or FAILURE, and the reason.
"""

import dataclasses
import socketserver
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import hazards, invented, mps, settings
from ..errors import MacWouldCrash
from ..mps.parse import Type, parse

LOAD, RUN = range(2)
DONE, CRASH, FAILURE = range(3)


@dataclasses.dataclass
class _Program:
    argument_types: list[Type]
    function: Callable[..., Any]
    faults: dict[str, settings.Fault]
    runs: int = 0


_programs: list[_Program] = []
_numbers: dict[str, int] = {}
_lock = threading.Lock()


def listen(path: str, chosen: settings.Settings) -> None:
    """Serves every process that connects to the socket, from threads of its own."""
    jax.config.update("jax_enable_x64", True)
    server = socketserver.ThreadingUnixStreamServer(path, lambda *details: _Connection(chosen, *details))
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()


def counts() -> tuple[int, int]:
    """How many different programs have run, and how many runs that was."""
    return sum(program.runs > 0 for program in _programs), sum(program.runs for program in _programs)


def _load(text: str, chosen: settings.Settings) -> int:
    faults = invented.met_in(text, chosen.faults)
    if reasons := hazards.find(text, chosen.macos, chosen.chip):
        raise MacWouldCrash("; ".join(reasons))
    _meet(faults, "abort", "hang")
    with _lock:
        if text not in _numbers:
            function = jax.jit(mps.to_function(invented.spoil_mps(text, faults)))
            _programs.append(_Program(parse(text).argument_types, function, faults))
            _numbers[text] = len(_programs) - 1
        return _numbers[text]


def _run(program: _Program, buffers: list[bytes], count: int) -> list[bytes]:
    _meet(program.faults, "abort_running", "hang_running")
    program.runs += 1
    types = zip(program.argument_types, buffers, strict=True)
    try:
        results = program.function(*(np.ndarray(type.shape, type.dtype, data) for type, data in types))
    except mps.InvalidProgram as error:
        raise MacWouldCrash(f"a malformed program: {error}") from error
    if len(results) != count:
        raise MacWouldCrash(f"a program that has {len(results)} results and {count} buffers for them")
    return [np.asarray(result).tobytes() for result in results]


def _meet(faults: dict[str, settings.Fault], abort: settings.Fault, hang: settings.Fault) -> None:
    for op, fault in faults.items():
        if fault == abort:
            raise MacWouldCrash(f"{op}, an invented fault")
        if fault == hang:
            time.sleep(3600)


class _Connection(socketserver.StreamRequestHandler):
    def __init__(self, chosen: settings.Settings, *details: Any) -> None:
        self._chosen = chosen
        super().__init__(*details)

    def handle(self) -> None:
        try:
            while True:
                self.wfile.write(self._answer())
        except (EOFError, ConnectionError):  # the process has ended
            return

    def _answer(self) -> bytes:
        try:
            if self._word() == LOAD:
                return _word(DONE) + _word(_load(self._bytes().decode(errors="replace"), self._chosen))
            program, buffers = _programs[self._word()], [self._bytes() for _ in range(self._word())]
            return _word(DONE) + b"".join(map(_counted, _run(program, buffers, self._word())))
        except (EOFError, ConnectionError):
            raise
        except MacWouldCrash as crash:
            return _word(CRASH) + _counted(str(crash).encode())
        except Exception as error:
            return _word(FAILURE) + _counted(f"cannot evaluate an MPS program: {error!r}".encode())

    def _word(self) -> int:
        return struct.unpack("<Q", self._read(8))[0]

    def _bytes(self) -> bytes:
        return self._read(self._word())

    def _read(self, size: int) -> bytes:
        if len(data := self.rfile.read(size)) < size:
            raise EOFError
        return data


def _word(number: int) -> bytes:
    return struct.pack("<Q", number)


def _counted(data: bytes) -> bytes:
    return _word(len(data)) + data
