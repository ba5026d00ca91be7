"""Writes a block as the source of a function in plain JAX, which may call `primitive(name)` too."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from metalsafe.ir.nodes import Block, Op, Value


def function_source(name: str, block: Block) -> str:
    return "\n".join(_Source().function(name, block, ""))


class _Source:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def _name(self, value: Value) -> str:
        if value.constant is not None:
            return _literal(np.asarray(value.constant))
        return self._names.setdefault(value, f"x{len(self._names)}")

    def _list(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self._name, values))

    def function(self, name: str, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}def {name}({self._list(block.inputs)}):"
        for op in block.ops:
            yield from self._statement(op, indent + "    ")
        yield f"{indent}    return [{self._list(block.outputs)}]"

    def _statement(self, op: Op, indent: str) -> Iterator[str]:
        results, operands = self._list(op.outputs), self._list(op.inputs)
        parts = [f"part{number}" for number in range(len(op.blocks))]
        for part, block in zip(parts, op.blocks):
            yield from self.function(part, block, indent)
        if op.name == "while":
            call = f"lax.while_loop(lambda state: part0(*state)[0], lambda state: part1(*state), [{operands}])"
        elif op.name == "cond":
            call = f"lax.switch({operands}, [{', '.join(parts)}])"
        else:
            # A scatter's parameters hold a traced function, which its wrapper in jax.lax makes anew.
            wrapped = op.name.startswith("scatter")
            params = {
                key: item for key, item in op.params.items() if not wrapped or not key.startswith(("update", "out"))
            }
            options = [f"{key}={_literal(item)}" for key, item in params.items()]
            function = f"lax.{op.name.replace('-', '_')}" if wrapped else f"{_spelled(op.primitive)}.bind"
            call = f"{function}({', '.join(filter(None, [operands, *options]))})"
        yield f"{indent}{f'[{results}]' if op.blocks or op.primitive.multiple_results else results} = {call}"


def _spelled(primitive: Any) -> str:
    for prefix, module in (("lax", lax), ("lax.linalg", lax.linalg)):
        for name, item in vars(module).items():
            if item is primitive:
                return f"{prefix}.{name}"
    # The script looks it up. Importing jax.extend here would make a later JAX trace all the user's functions again.
    return f"primitive({primitive.name!r})"


def _literal(item: Any) -> str:
    if isinstance(item, np.dtype):
        return f"jnp.dtype({item.name!r})"
    if isinstance(item, np.ndarray | np.generic):
        return f"np.array({_literal(item.tolist())}, {_literal(item.dtype)})"
    if isinstance(item, enum.Enum):
        return f"lax.{type(item).__name__}.{item.name}"
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return f"lax.{type(item).__name__}({', '.join(map(_literal, item))})"
    if isinstance(item, tuple | list):
        inside = ", ".join(map(_literal, item))
        return f"[{inside}]" if isinstance(item, list) else f"({inside}{',' * (len(item) == 1)})"
    return f"float({str(item)!r})" if isinstance(item, float) and not np.isfinite(item) else repr(item)
