"""Tells whether an operation has side effects, and how often it calls back."""

import enum

from metalsafe.ir.nodes import CALLBACKS, Block, Op


class Calls(enum.IntEnum):
    NEVER = 0
    SOMETIMES = 1  # only in some branches of a cond
    ALWAYS = 2


def calls(op: Op) -> Calls:
    if not op.blocks:
        return Calls.ALWAYS if op.name in CALLBACKS else Calls.NEVER
    found = [block_calls(block) for block in op.blocks]
    return Calls.SOMETIMES if op.name == "cond" and min(found) != max(found) else max(found)


def block_calls(block: Block) -> Calls:
    return max(map(calls, block.ops), default=Calls.NEVER)


def has_effects(op: Op) -> bool:
    return any(inner.effects for inner in op.walk())
