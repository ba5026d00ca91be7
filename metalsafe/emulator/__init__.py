"""Shows on Linux how a JAX program fares on a Mac's GPU. docs/emulator.md says what is exact and what is modelled.

>>> from metalsafe.emulator import check, device
>>> check(jnp.linalg.cholesky, np.eye(2)).status
'rejected'
>>> device.install(macos=14)  # from here on JAX's default backend is a stand-in GPU
"""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import EmulatorError, MacWouldCrash

if TYPE_CHECKING:
    from .compiler import Verdict, check, compile_bytes, compile_module, lower

__all__ = ["EmulatorError", "MacWouldCrash", "Verdict", "check", "compile_bytes", "compile_module", "lower"]


def __getattr__(name: str) -> Any:
    """Imports JAX only on demand, because a script that is run here may set JAX's variables first."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".compiler", __name__), name)
