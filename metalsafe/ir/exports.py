"""Calls of exported functions, which run only on the platforms that they were exported for."""

from metalsafe.ir.nodes import Op


def shuns_cpu(op: Op) -> bool:
    return op.name == "call_exported" and "cpu" not in op.params["exported"].platforms
