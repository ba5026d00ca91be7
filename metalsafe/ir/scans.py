"""Turns a scan into the while loop that a compiler gets, so that the rules see its slices and updates."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op, Value, constant
from metalsafe.ir.passes import Pass


class ScansAsLoops(Pass):
    def visit(self, op: Op) -> Sequence[Value]:
        return scan_as_loop(self, op) if op.name == "scan" else super().visit(op)


def scan_as_loop(build: Pass, op: Op, *, by_gather: bool = False) -> list[Value]:
    """The loop carries a counter, the scan's carries and its stacked results, in that order.

    With `by_gather` the counter is a uint32[1], and it reads the slices as `xs[counter][0]`.
    """
    (body,), length, count, unroll = op.blocks, op.params["length"], op.params["carries"], op.params["unroll"]
    xs, trips = op.inputs[count:], length // unroll
    zero = np.zeros(1, np.uint32) if by_gather else np.int32(0)

    def steps(times: int, counter: Value, state: Sequence[Value]) -> list[Value]:
        for _ in range(times):
            (row,) = build.call(_from_end, counter, length=length) if op.params["reverse"] else (counter,)
            slices = [build.call(_gather_row if by_gather else _read_row, x, row)[0] for x in xs]
            results = build.inline(body, [*state[:count], *slices])
            stacks = [build.call(_write_row, stack, y, row)[0] for stack, y in zip(state[count:], results[count:])]
            state, (counter,) = [*results[:count], *stacks], build.call(_next, counter)
        return [counter, *state]

    with build.replacing(op):
        stacks = [build.call(zeros, shape=y.shape, dtype=y.dtype)[0] for y in op.outputs[count:]]
        state = [constant(zero), *op.inputs[:count], *stacks]
        if trips == 1:
            return steps(length, state[0], state[1:])[1:]
        parameters = [
            Value(*state[0].type),
            *(x.fresh() for x in body.inputs[:count]),
            *(Value(*y.type) for y in stacks),
        ]
        parameters[0].bounds = 0, (trips - 1) * unroll
        blocks = [
            build.loop_block([Value(*x.type) for x in state], lambda i, *_: build.call(_below, i, end=trips * unroll)),
            build.loop_block(parameters, lambda i, *rest: steps(unroll, i, rest)),
        ]
        results = build.control("while", {"trips": trips, "unroll": unroll}, state, blocks)
        return steps(length % unroll, constant(zero + zero.dtype.type(trips * unroll)), results[1:])[1:]


def zeros(*, shape: tuple[int, ...], dtype: Any) -> Any:
    return jnp.zeros(shape, dtype)


def _next(counter: Any) -> Any:
    return lax.add(counter, counter.dtype.type(1))


def _below(counter: Any, *, end: int) -> Any:
    return lax.lt(counter.reshape(()), counter.dtype.type(end))


def _from_end(counter: Any, *, length: int) -> Any:
    return lax.sub(counter.dtype.type(length - 1), counter)


def _starts(row: Any, rank: int) -> list[Any]:
    return [row.reshape(()).astype(np.int32), *[np.int32(0)] * (rank - 1)]


def _read_row(xs: Any, row: Any) -> Any:
    return lax.dynamic_slice_p.bind(xs, *_starts(row, xs.ndim), slice_sizes=(1, *xs.shape[1:])).reshape(xs.shape[1:])


def _gather_row(xs: Any, row: Any) -> Any:
    if not xs.size:
        return jnp.zeros(xs.shape[1:], xs.dtype)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, xs.ndim)), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(xs, row.reshape(1, 1), numbers, (1, *xs.shape[1:]), mode="promise_in_bounds").reshape(
        xs.shape[1:]
    )


def _write_row(stack: Any, y: Any, row: Any) -> Any:
    return lax.dynamic_update_slice_p.bind(stack, y.reshape(1, *y.shape), *_starts(row, stack.ndim))
