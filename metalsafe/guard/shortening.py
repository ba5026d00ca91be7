"""Cuts every loop of a program short, so that a trial meets all its operations and takes little time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from metalsafe.ir.nodes import Block, Op, Value, constant
from metalsafe.ir.passes import Pass

TRIPS = 3


def shortened(block: Block) -> Block:
    """It takes and gives the same types. With no long loop, it is the block itself."""
    return _Shortener().run(block) if any(map(_is_long, block.walk())) else block


def _is_long(op: Op) -> bool:
    return op.name == "while" or (op.name == "scan" and op.params["length"] > TRIPS)


class _Shortener(Pass):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _is_long(op):
            return super().visit(op)
        with self.replacing(op):
            return self._while(op) if op.name == "while" else self._scan(op)

    def _while(self, op: Op) -> list[Value]:
        condition, body = op.blocks

        def test(count: Value, *state: Value) -> list[Value]:
            return self.call(_goes_on, *self.inline(condition, state), count)

        def step(count: Value, *state: Value) -> list[Value]:
            return [*self.call(_next, count), *self.inline(body, state)]

        blocks = [
            self.loop_block([Value((), np.dtype(np.int32)), *(x.fresh() for x in body.inputs)], part)
            for part in (test, step)
        ]
        return self.control("while", {}, [constant(np.int32(0)), *op.inputs], blocks)[1:]

    def _scan(self, op: Op) -> list[Value]:
        (body,), count = op.blocks, op.params["carries"]
        rows = [self.call(_first_rows, x)[0] for x in op.inputs[count:]]
        block = self.loop_block([x.fresh() for x in body.inputs], lambda *x: self.inline(body, x))
        results = self.control("scan", op.params | {"length": TRIPS}, [*op.inputs[:count], *rows], [block])
        fill = functools.partial(self.call, _filled, length=op.params["length"])
        return [*results[:count], *(fill(x)[0] for x in results[count:])]


def _goes_on(wants_to: Any, count: Any) -> Any:
    return wants_to & (count < np.int32(TRIPS))


def _next(count: Any) -> Any:
    return count + np.int32(1)


def _first_rows(x: Any) -> Any:
    return x[:TRIPS]


def _filled(x: Any, *, length: int) -> Any:
    return jnp.concatenate([x, jnp.broadcast_to(x[-1:], (length - TRIPS, *x.shape[1:]))])
