"""Cuts every loop of a program short, so that a trial meets all its operations and takes little time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from metalsafe.ir.nodes import Block, Op, Value, constant
from metalsafe.ir.passes import Pass
from metalsafe.ir.trip_limits import limited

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
            return limited(self, op, constant(np.int32(TRIPS)))[:-1] if op.name == "while" else self._scan(op)

    def _scan(self, op: Op) -> list[Value]:
        (body,), count = op.blocks, op.params["carries"]
        rows = [self.call(_first_rows, x)[0] for x in op.inputs[count:]]
        block = self.loop_block([x.fresh() for x in body.inputs], lambda *x: self.inline(body, x))
        results = self.control("scan", op.params | {"length": TRIPS}, [*op.inputs[:count], *rows], [block])
        fill = functools.partial(self.call, _filled, length=op.params["length"])
        return [*results[:count], *(fill(x)[0] for x in results[count:])]


def _first_rows(x: Any) -> Any:
    return x[:TRIPS]


def _filled(x: Any, *, length: int) -> Any:
    return jnp.concatenate([x, jnp.broadcast_to(x[-1:], (length - TRIPS, *x.shape[1:]))])
