"""Gives a while loop a limit on its trips."""

from typing import Any

import numpy as np

from metalsafe.ir.nodes import Op, Value, constant
from metalsafe.ir.passes import Pass


def limited(build: Pass, loop: Op, limit: Value) -> list[Value]:
    """Adds the loop, which must be the operation being replaced. Gives its carries, and then the trips made."""
    condition, body = loop.blocks

    def test(*state: Value) -> list[Value]:
        return build.call(_goes_on, *build.inline(condition, state[:-1]), state[-1], limit)

    def trip(*state: Value) -> list[Value]:
        return [*build.inline(body, state[:-1]), *build.call(_next, state[-1])]

    parts = ((condition, test), (body, trip))
    blocks = [build.loop_block([*(x.fresh() for x in old.inputs), counter()], new) for old, new in parts]
    return build.control("while", loop.params | {"limited": True}, [*loop.inputs, constant(np.int32(0))], blocks)


def counter() -> Value:
    return Value((), np.dtype(np.int32))


def _goes_on(active: Any, made: Any, limit: Any) -> Any:
    return active & (made < limit)


def _next(made: Any) -> Any:
    return made + np.int32(1)
