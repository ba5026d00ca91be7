"""Keeps jax-mps from changing what JAX's and Flax's functions mean, and from rounding float32 products.

As it starts, it replaces `jax.nn.gelu`, `jax.nn.dot_product_attention` and `nnx.LayerNorm.__call__` for every device,
so comparing with the CPU cannot show the difference. This module imports little, since every process loads it.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import _metalsafe_boot

_MODULE = "jax_plugins.mps.ops"
_TF32 = "MLX_ENABLE_TF32"  # on by default, and read once, at the first product
# Each replaced function of `jax.nn`, and the name under which the plugin keeps JAX's own.
_REPLACED = {"gelu": "_gelu_original", "dot_product_attention": "_sdpa_original"}

_started_with_tf32 = False


def watch() -> None:
    """Acts now if the plugin has started, and otherwise just before it would replace anything."""
    _metalsafe_boot.after_importing(_MODULE, _correct)


def may_round_products() -> bool:
    """Whether the plugin could have computed before metalsafe asked it for full precision."""
    return _started_with_tf32


def _correct() -> None:
    global _started_with_tf32
    from metalsafe.compat import names

    if _TF32 not in os.environ:
        os.environ[_TF32] = "0"
        _started_with_tf32 = names.backends_are_initialized is None or names.backends_are_initialized()
    plugin: Any = sys.modules[_MODULE]
    plugin.patch_jax_functions = lambda: None
    _restore_functions(plugin, names.find("nn.functions:", optional=True))


def _restore_functions(plugin: Any, private_nn: Any) -> None:
    import jax

    originals = {name: original for name, kept in _REPLACED.items() if (original := getattr(plugin, kept, None))}
    for name, original in originals.items():
        for module in (jax.nn, private_nn):
            if _is_replacement(function := getattr(module, name, None)):
                _redirect(function, original)
                setattr(module, name, original)
    layer_norm = getattr(sys.modules.get("flax.nnx"), "LayerNorm", None)
    if layer_norm and _is_replacement(layer_norm.__call__):
        layer_norm.__call__ = inspect.getclosurevars(layer_norm.__call__).nonlocals["_original_ln_call"]
    if originals:
        jax.clear_caches()  # they may hold traces of the replacements


def _is_replacement(function: Any) -> bool:
    return getattr(function, "_mps_patched", False)


def _redirect(replacement: Any, original: Callable[..., Any]) -> None:
    """Changes the function in place, since others hold it by now: Flax as `nnx.gelu`, or a model as its activation."""

    def forward(*args: Any, _original: Any, **kwargs: Any) -> Any:
        return _original(*args, **kwargs)

    replacement.__code__, replacement.__defaults__ = forward.__code__, None
    replacement.__kwdefaults__ = {"_original": original}
    functools.update_wrapper(replacement, original)
