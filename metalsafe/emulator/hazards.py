"""Patterns in an accepted MPS program that were reported to kill the process on real Macs.

The plugin's compiler accepts these; the failure is inside macOS, which cannot run here. Each check
is a reading of public reports, on the wide side. docs/emulator.md has the sources.
"""

from collections.abc import Iterator

import numpy as np

from . import macos_27, sizes
from .mps.parse import Block, Op, Type, parse

_MOVES = {"mps.reshape", "mps.expand_dims", "mps.squeeze", "mps.broadcast_to", "mps.permute", "mps.identity"}


def find(module_text: str, macos: int, chip: int | None = None) -> list[str]:
    """Why this program would crash on that major version of macOS. Empty if no reason is known.

    `chip` is 2 for an M2. With None the Mac has the defects of every chip.
    """
    main = parse(module_text)
    reasons = set(macos_27.in_program(main.body)) if macos >= 27 else set()
    arguments = dict(zip(main.body.arguments, main.argument_types))
    for op, types, makers, in_loop in _in_context(main.body, arguments, {}, in_loop=False):
        reasons.update(_in_op(op, types, makers, macos, in_loop))
        reasons.update(sizes.in_op(op, [types[name] for name in op.operands], macos, chip))
        reasons.update(macos_27.in_op(op, types, makers) if macos >= 27 else ())
    return sorted(reasons)


def _in_context(
    block: Block, types: dict[str, Type], makers: dict[str, Op], in_loop: bool
) -> Iterator[tuple[Op, dict[str, Type], dict[str, Op], bool]]:
    """Each operation, with the types and the makers of the values in scope, and whether it is in a loop."""
    types, makers = dict(types), dict(makers)
    for op in block.ops:
        yield op, types, makers, in_loop
        is_loop = op.name == "scf.while"
        argument_types = [[types[name] for name in op.operands], op.types] if is_loop else [[], []]
        for inner, inner_types in zip(op.blocks, argument_types):
            yield from _in_context(inner, types | dict(zip(inner.arguments, inner_types)), makers, in_loop or is_loop)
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
