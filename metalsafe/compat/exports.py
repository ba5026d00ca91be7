"""Functions that `jax.export` has turned into modules, which metalsafe cannot look into."""

from typing import Any

from metalsafe.compat import names

_MARK = "jax.metalsafe_repaired"


def mark_as_repaired(module: Any) -> None:
    module.operation.attributes[_MARK] = names.ir.BoolAttr.get(True, module.context)


def is_repaired(exported: Any) -> bool:
    return _MARK.encode() in exported.mlir_module_serialized
