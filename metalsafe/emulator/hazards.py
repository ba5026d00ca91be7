"""Patterns in an accepted MPS program that were reported to kill the process on real Macs.

The plugin's compiler accepts these; the failure is inside macOS, which cannot run here. Each check
is a reading of public reports, on the wide side. docs/emulator.md has the sources.
"""

from collections.abc import Iterator

import numpy as np

from . import sizes
from .mps.parse import Block, Op, Type, parse

_MOVES = {"mps.reshape", "mps.expand_dims", "mps.squeeze", "mps.broadcast_to", "mps.permute", "mps.identity"}


def find(module_text: str, macos: int) -> list[str]:
    """Why this program would crash on that major version of macOS. Empty if no reason is known."""
    main = parse(module_text)
    types = dict(zip(main.body.arguments, main.argument_types))
    return sorted(set(_in_block(main.body, types, {}, macos, in_loop=False)))


def _in_block(block: Block, types: dict[str, Type], makers: dict[str, Op], macos: int, in_loop: bool) -> Iterator[str]:
    types, makers = dict(types), dict(makers)
    for op in block.ops:
        yield from _in_op(op, types, makers, macos, in_loop)
        yield from sizes.in_op(op, macos)
        is_loop = op.name == "scf.while"
        argument_types = [[types[name] for name in op.operands], op.types] if is_loop else [[], []]
        for inner, inner_types in zip(op.blocks, argument_types):
            scope = types | dict(zip(inner.arguments, inner_types))
            yield from _in_block(inner, scope, makers, macos, in_loop or is_loop)
        types.update(zip(op.results, op.types or [types[name] for name in op.operands]))
        makers.update(dict.fromkeys(op.results, op))


def _in_op(op: Op, types: dict[str, Type], makers: dict[str, Op], macos: int, in_loop: bool) -> Iterator[str]:
    if op.name == "mps.strided_slice" and in_loop and 1 not in op.constants:
        if types[op.operands[0]].shape[1:] != op.types[0].shape[1:]:
            yield "inside a loop, a slice at a run-time position that takes part of a row (jax#23931)"
        elif macos < 15:
            yield "inside a loop, a slice at a run-time position, before macOS 15 (jax#20750)"
    elif op.name == "mps.logarithm" and _is_computed_bool(op.operands[0], types, makers):
        yield "the logarithm of a comparison (jax#25935)"
    elif op.name == "scf.while" and len(op.operands) != len(op.results):
        yield "a loop with a carry that only its condition reads and whose result is unused"
    elif op.name == "mps.pad" and in_loop:
        yield "a pad inside a loop"
    elif op.name == "mps.random_uniform":
        yield "the rbg random generator"
    elif op.name == "mps.matmul" and any(0 in types[name].shape for name in op.operands):
        yield "a matrix product over no elements"
    elif op.name.startswith("mps.reduction_") and macos < 15 and 1 in op.constants:
        rank = len(types[op.operands[0]].shape)
        if any(axis % rank < rank - 4 for axis in op.ints(1) if rank):
            yield "a reduction over an axis outside the last four, before macOS 15 (jax#20112)"


def _is_computed_bool(name: str, types: dict[str, Type], makers: dict[str, Op]) -> bool:
    """Whether the value is, but for casts and changes of shape, a bool that this program computes."""
    while (maker := makers.get(name)) and (maker.name == "mps.cast" or maker.name in _MOVES):
        name = maker.operands[0]
    return maker is not None and maker.name != "mps.constant" and types[name].dtype == np.bool_
