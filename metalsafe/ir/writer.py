"""Writes a block without scans back as a jaxpr, with each equation's source line and name stack."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from metalsafe.compat.jaxprs import array_type, closed_jaxpr, equation, variable
from metalsafe.compat.keys import is_key, key_impl
from metalsafe.compat.names import Literal
from metalsafe.compat.primitives import primitive_named
from metalsafe.ir.nodes import Block, Op, Value, captures
from metalsafe.ir.tracing import trace


def write(block: Block, like: Any = None) -> Any:
    """The block as a closed jaxpr. With `like`, it has the types and names of that jaxpr's arguments and results."""
    arrays = [value for value in captures([block]) if value.shape]
    writer = _Writer(arrays)
    if like is None:
        inputs = writer.define(block.inputs)
    else:
        inputs = [variable(aval) for aval in like.in_avals]
        writer.variables.update((value, writer.stored(var, value)) for value, var in zip(block.inputs, inputs))
    outputs = writer.body(block)
    if like is not None:
        outputs = [writer.typed(atom, aval) for atom, aval in zip(outputs, like.out_avals)]
    constants = {writer.variables[value]: value.constant for value in arrays}
    return closed_jaxpr(inputs, writer.equations, outputs, constants, like)


class _Writer:
    def __init__(self, outer: Sequence[Value]) -> None:
        self.equations: list[Any] = []
        self.variables: dict[Value, Any] = {}
        self.outer = self.define(outer)

    def define(self, values: Sequence[Value]) -> list[Any]:
        variables = [variable(array_type(value.shape, value.dtype)) for value in values]
        self.variables.update(zip(values, variables))
        return variables

    def atoms(self, values: Sequence[Value]) -> list[Any]:
        return [self.variables.get(x) or Literal(x.constant, array_type((), x.dtype)) for x in values]

    def body(self, block: Block) -> list[Any]:
        for op in block.ops:
            self._write(op)
        return self.atoms(block.outputs)

    def typed(self, atom: Any, aval: Any) -> Any:
        """A stored value with JAX's type for it, which may be a key or weak."""
        if is_key(aval.dtype):
            return self._convert("random_wrap", atom, aval, impl=key_impl(aval.dtype))
        if aval.dtype == jax.dtypes.float0:
            return self._zeros(aval)
        return atom if atom.aval == aval else self._convert("copy", atom, aval)

    def stored(self, atom: Any, value: Value) -> Any:
        aval = array_type(value.shape, value.dtype)
        if is_key(atom.aval.dtype):
            return self._convert("random_unwrap", atom, aval)
        if atom.aval.dtype == jax.dtypes.float0:
            return self._zeros(aval)
        return atom if atom.aval == aval else self._convert("copy", atom, aval)

    def _zeros(self, aval: Any) -> Any:
        """No operation converts to or from float0, whose values hold nothing."""
        (eqn,) = trace(lambda x: lax.broadcast(x, (2,)), [array_type((), np.dtype(bool))], x64=False).eqns
        zero = Literal(np.zeros((), aval.dtype), array_type((), aval.dtype))
        return self._convert("broadcast_in_dim", zero, aval, **eqn.params | {"shape": aval.shape})

    def _convert(self, name: str, atom: Any, aval: Any, **params: Any) -> Any:
        self.equations.append(equation(primitive_named(name), [atom], [result := variable(aval)], params))
        return result

    def _write(self, op: Op) -> None:
        inputs, params, effects = self.atoms(op.inputs), op.params, op.effects
        if op.name == "cond":
            outer, branches = self._close(op.blocks)
            inputs, params = inputs + outer, {"branches": tuple(branches)}
            effects = frozenset(effect for branch in branches for effect in branch.effects)
        elif op.name == "while":
            (first, [condition]), (second, [body]) = self._close(op.blocks[:1]), self._close(op.blocks[1:])
            inputs, effects = first + second + inputs, frozenset({*condition.effects, *body.effects})
            params = {
                "cond_nconsts": len(first),
                "cond_jaxpr": condition,
                "body_nconsts": len(second),
                "body_jaxpr": body,
            }
        if op.signature:
            inputs = [self.typed(atom, aval) for atom, aval in zip(inputs, op.signature[0])]
        outputs = [variable(aval) for aval in op.signature[1]] if op.signature else self.define(op.outputs)
        source, partitionable = (op.site.source, op.site.partitionable) if op.site else (None, False)
        written = equation(
            op.primitive or primitive_named(op.name), inputs, outputs, params, effects, source, partitionable
        )
        self.equations.append(written)
        if op.signature:
            self.variables.update((value, self.stored(var, value)) for value, var in zip(op.outputs, outputs))

    def _close(self, blocks: Sequence[Block]) -> tuple[list[Any], list[Any]]:
        """The outer variables that these blocks use, and a jaxpr for each that takes those first."""
        outer = [value for value in captures(blocks) if value in self.variables]
        jaxprs = []
        for block in blocks:
            inner = _Writer(outer)
            inputs = inner.outer + inner.define(block.inputs)
            outputs = inner.body(block)
            jaxprs.append(closed_jaxpr(inputs, inner.equations, outputs, {}))
        return self.atoms(outer), jaxprs
