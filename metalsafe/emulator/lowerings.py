"""Gives JAX a maintained plugin's lowerings: the wheel's own, or on a JAX that it refuses the CPU's in their place."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib
import logging
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir

from . import wheels
from .plugins import CALLBACKS, STAND_INS

_LIBRARY = Path("stand-in.dylib")


def add(plugin: str, platform: str) -> None:
    """The platform must be registered, and the wheel's Python side on the path."""
    stand_in = STAND_INS[plugin]
    if wheels.accepts_this_jax(plugin):
        _start(importlib.import_module(stand_in.wheel.module))
        _lend(set(stand_in.lowers) & set(CALLBACKS), platform)  # the plugin's are made by its library
    else:
        message = "emulator: %s needs jax%s, so on JAX %s its stand-in has its gaps but not its own lowerings"
        logging.getLogger(__name__).warning(message, plugin, stand_in.wheel.jax, jax.__version__)
        _lend(stand_in.lowers, platform)


def _start(module: Any) -> None:
    """Runs the plugin's `initialize` as on a Mac, except that its library is never loaded."""
    answers = {
        "sys": types.SimpleNamespace(platform="darwin"),
        **dict.fromkeys(["_find_library", "_library_path", "_get_library_path"], lambda: _LIBRARY),
        "_core_abi_version": lambda _: module._CORE_ABI_VERSION,
    }
    load = ctypes.CDLL

    def load_all_but_the_plugin(name: Any, *args: Any, **kwargs: Any) -> Any:
        return mock.Mock() if str(name) == str(_LIBRARY) else load(name, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in answers.keys() & vars(module):
            stack.enter_context(mock.patch.object(module, name, answers[name]))
        stack.enter_context(mock.patch.object(ctypes, "CDLL", load_all_but_the_plugin))
        stack.enter_context(mock.patch.object(xla_bridge, "register_plugin", autospec=True))
        module.real_initialize()


def _lend(names: Collection[str], platform: str) -> None:
    """Lends the CPU's lowering to each of these primitives."""
    for primitive, entry in (mlir._lowerings | mlir._platform_specific_lowerings["cpu"]).items():
        if primitive.name in names:
            rule = functools.partial(_lower_as_cpu, getattr(entry, "rule", entry))
            mlir.register_lowering(primitive, rule, platform=platform)


def _lower_as_cpu(rule: Any, context: Any, *args: Any, **params: Any) -> Any:
    # JAX's rules read the target from the module's context, which they also add their callbacks to.
    shared = context.module_context
    as_cpu = {"platforms": ("cpu",), "backend": None}
    fields = {field.name for field in dataclasses.fields(shared)}
    before = {name: getattr(shared, name) for name in as_cpu.keys() & fields}
    try:
        for name in before:
            setattr(shared, name, as_cpu[name])
        return rule(context, *args, **params)
    finally:
        for name, value in before.items():
            setattr(shared, name, value)
