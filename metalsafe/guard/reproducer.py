"""Writes a stand-alone script for a bug report: the failing operations in plain JAX, on random inputs.

It holds shapes and types, and none of the user's values, names or paths.
"""

import enum
import hashlib
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.extend.core.primitives
import numpy as np
from jax import lax

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.ir.nodes import Block, Op, Value, captures, closed
from metalsafe.ir.passes import Pass
from metalsafe.system import installation

_SCRIPT = '''\
"""Runs a few operations on the CPU and on the default device, and compares the results. Run it without metalsafe."""

# Format 1. The inputs are random, so a fault that needs special values may not show.
SYMPTOM = {symptom!r}
SEEN_WITH = {versions!r}

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

jax.config.update("jax_enable_x64", {x64})


{function}


random = np.random.default_rng(0)
arguments = [{arguments}]
with jax.default_device(jax.devices("cpu")[0]):
    expected = jax.jit(program)(*arguments)
for got, want in zip(jax.jit(program)(*arguments), expected):
    np.testing.assert_allclose(np.asarray(got, float), np.asarray(want, float), rtol=1e-2, atol=1e-4)
print("The fault did not show on", jax.devices()[0])
'''


def save(ops: Sequence[Op], symptom: str, target: Target) -> Path | None:
    assert target.store is not None
    text = script(ops, symptom, target)
    return target.store.write_text(
        "reproducers", f"{ops[-1].name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.py", text
    )


def script(ops: Sequence[Op], symptom: str, target: Target) -> str:
    used = {value for op in ops for value in op.reads()}
    block = closed(ops, [value for op in ops for value in op.outputs if value not in used])
    private = [value for value in captures([block]) if not _is_impersonal(value)]
    inputs = [Value(*value.type) for value in (*block.inputs, *private)]
    build = Pass()
    anonymous = build.block(
        inputs, lambda *x: build.inline(Block([*block.inputs, *private], block.ops, block.outputs), x)
    )
    program = GpuCode(anonymous, target, "reproducer").program
    versions = [
        f"{name} {installation.installed(name) or '(emulated)'}"
        for name in (target.profile.plugin.distribution, "jax", "jaxlib")
    ]
    return _SCRIPT.format(
        # Its error text may name a file.
        symptom=f"{target.profile.plugin.distribution} {symptom.partition(' with ')[0]}",
        versions=", ".join([*versions, f"macOS {platform.mac_ver()[0]}"]),
        x64=any(value.dtype.itemsize == 8 for value in program.values()),
        function="\n".join(_Source().function("program", program, "")),
        arguments="".join(f"\n    {_random(value)}," for value in program.inputs) + "\n",
    )


def _is_impersonal(value: Value) -> bool:
    return value.scalar is not None and (value.scalar in (0, 1, -1, 2) or not np.isfinite(complex(value.scalar)))


def _random(value: Value) -> str:
    draw = "integers(0, 2" if value.dtype.kind in "biu" else "uniform(0.1, 2"
    return f"np.asarray(random.{draw}, {value.shape}), {_literal(value.dtype)})"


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
    for prefix, module in (("lax", lax), ("lax.linalg", lax.linalg), ("primitives", jax.extend.core.primitives)):
        for name, item in vars(module).items():
            if item is primitive:
                return f"{prefix}.{name}"
    return f"next(p for p in jax.interpreters.mlir._lowerings if p.name == {primitive.name!r})"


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
