"""Where real GPUs were seen to depart from the meaning of an MPS op. docs/emulator.md gives the sources."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import pooling
from .parse import Block, Function, Op
from .rules import RULES, InvalidProgram, Rule, is_float, is_integer, poison

# A scatter gives up on the elements that get so many additions each, if that many are theirs in all (pytorch#111173).
_PER_ELEMENT, _CROWD = 10_000, 500_000


def inject(main: Function) -> Function:
    """The program with the faults that depend on how a value is used. Raises if its form crashes MPSGraph."""
    if any(0 in type.shape for type in main.argument_types):
        raise InvalidProgram("MPSGraph aborts on a zero-size parameter")
    if any(op.name == "scf.while" and len(op.operands) != len(op.results) for op in main.body.walk()):
        raise InvalidProgram("MPSGraph crashes on a loop with unequal numbers of operands and results")
    return dataclasses.replace(main, body=_inject(main.body, main.body.results))


def _inject(block: Block, outputs: list[str]) -> Block:
    ops = []
    for op in block.ops:
        op = dataclasses.replace(op, blocks=[_inject(inner, []) for inner in op.blocks])
        if op.name == "mps.scatter_nd" and op.types[0].dtype == np.bool_ and op.results[0] not in outputs:
            op = Op("mps.identity", op.operands[:1], op.results, op.types)  # the writes are lost
        ops.append(op)
        if op.name == "mps.strided_slice_update":  # it writes in place, so later readers of the operand see it
            ops.append(Op("mps.identity", op.results, op.operands[:1], op.types))
    return dataclasses.replace(block, ops=ops)


def _through_float32(x: Array) -> Array:
    if not is_integer(x) or x.dtype.itemsize < 4:
        return x
    rounded, limits = x.astype(np.float32), np.iinfo(x.dtype)
    return jnp.where(rounded >= np.float32(limits.max + 1), np.array(limits.min, x.dtype), rounded.astype(x.dtype))


def _gather(op: Op, *operands: Array) -> Array:
    return _through_float32(RULES[op.name](op, *operands))


def _scatter(op: Op, x: Array, updates: Array, indices: Array) -> Array:
    scatter, mode = functools.partial(RULES[op.name], op), op.attributes["mode"]
    result = scatter(x, _through_float32(updates) if mode == "set" else updates, indices)
    if mode != "add" or updates.size < _CROWD:
        return result
    hits = scatter(jnp.zeros(x.shape, np.int32), jnp.ones(updates.shape, np.int32), indices)
    crowded = hits >= _PER_ELEMENT
    return jnp.where(crowded & (jnp.where(crowded, hits, 0).sum() >= _CROWD), x, result)


def _sort(op: Op, *operands: Array) -> tuple[Array, Array]:
    values, positions = RULES[op.name](op, *operands)
    return _through_float32(values), positions


def _top_k(op: Op, x: Array, *rest: Array) -> tuple[Array, ...]:
    if not is_float(x):
        return _sort(op, x, *rest)
    values, positions = RULES[op.name](op, jnp.where(x != x, -np.inf, x), *rest)
    return tuple(jnp.where(values == -np.inf, 0, part) for part in (values, positions))


def _pad(op: Op, x: Array, amounts: Array, fill: Array) -> Array:
    lost = 2 not in op.constants and not is_float(x) and x.dtype.itemsize < 4
    return RULES[op.name](op, x, amounts, jnp.zeros_like(fill) if lost else fill)


def _pooling_max(op: Op, x: Array) -> tuple[Array, Array]:
    result, positions = pooling.maximum(op, x, fill=0)
    return jnp.where(result == -np.inf, 0, result) if is_float(x) else result, positions


def _tanh(op: Op, x: Array) -> Array:
    return jnp.where(x != x, 1, jnp.tanh(x))


def _unusable(op: Op, *_: Array) -> Array:
    return jnp.full(op.types[0].shape, poison(op.types[0].dtype))


def _convolution(op: Op, *operands: Array) -> Array:
    wrapped = (op.attributes["explicit_padding"].astype(np.int64) < 0).any()  # the attribute is unsigned
    return (_unusable if wrapped else RULES[op.name])(op, *operands)


FAULTS: dict[str, Rule] = {
    **{f"mps.conv_{kind}": _convolution for kind in ("2d", "3d", "2d_data_gradient", "2d_weights_gradient")},
    "mps.gather_along_axis": _gather,
    "mps.gather_nd": _gather,
    "mps.pad": _pad,
    "mps.pooling_average": pooling.average_by_running_sums,
    "mps.pooling_max": _pooling_max,
    "mps.pooling_max_gradient": functools.partial(pooling.maximum_gradient, fill=0),
    "mps.random_uniform": _unusable,
    "mps.scatter_nd": _scatter,
    "mps.sort": _sort,
    "mps.tanh": _tanh,
    "mps.top_k": _top_k,
}
