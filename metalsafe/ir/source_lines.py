"""Finds the user's own file and line for an operation."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import jax

from metalsafe.ir.nodes import Op

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (_PACKAGE, *(os.path.realpath(os.path.join(_PACKAGE, name)) for name in ("rewrites", "fallbacks")))
_FOLDERS = (*_OURS, os.path.dirname(jax.__file__), sysconfig.get_path("stdlib"))
_TRACING = ("trace_to_jaxpr", "trace_to_subjaxpr")


class Place(NamedTuple):
    filename: str  # in a notebook, the cell, as "Cell In[3]"
    lineno: int

    def __str__(self) -> str:
        inside = self.filename.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.filename) if inside else self.filename}:{self.lineno}"


def place_of(op: Op) -> Place:
    """JAX traces a library's jitted function once, so its own traceback may be that of an earlier caller.

    So a frame counts only within the trace that made the equation; failing that, the enclosing call is asked.
    """
    site, guess = op.site, None
    while site is not None:
        if site.source is not None and (traceback := site.source.traceback) is not None:
            frames = list(zip(*traceback.raw_frames()))
            first = next((i for i, (code, _) in enumerate(frames) if _is_users(code.co_filename)), None)
            if first is not None:
                code, instruction = frames[first]
                place = Place(_name_of(code.co_filename), traceback.code_addr2line(code, instruction))
                if not _traces(code for code, _ in frames[:first]):
                    return place
                # A function that JAX inlines while tracing leaves no call to ask.
                guess = place if _traces(code for code, _ in frames[first:]) else None
        site = site.caller
    return guess or current_place()


def current_place() -> Place:
    frames = list(_stack())
    frame = next((frame for frame in frames if _is_users(frame.f_code.co_filename)), frames[-1])
    return Place(_name_of(frame.f_code.co_filename), frame.f_lineno)


def _name_of(filename: str) -> str:
    """A notebook runs each cell as a temporary file. Its tracebacks name the cell instead, and so do we."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and getattr(shell.compile, "format_code_name", lambda _: None)(filename)
    if not label:
        return filename
    name, lines = " ".join(label), linecache.getlines(filename)
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # so that a warning can quote its line
    return name


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _traces(codes: Iterable[CodeType]) -> bool:
    return any(code.co_name.startswith(_TRACING) for code in codes)


@functools.lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    installed = any(f"{os.sep}{folder}{os.sep}" in filename for folder in ("site-packages", "dist-packages"))
    # PyTensor writes each graph to a temporary file, which means nothing to the user.
    generated = re.fullmatch(r"tmp\w{8}", os.path.basename(filename))
    return not (installed or generated or filename.startswith(("<frozen", *(folder + os.sep for folder in _FOLDERS))))
