"""A name for a program that is the same in every process, and holds none of its data."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from metalsafe.ir.nodes import Block, Value

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def digest(block: Block, prefix: Iterable[str] = ()) -> str:
    """Stored records are found by it, so its result for a block must never change."""
    words = list(prefix)
    _describe(block, {}, words)
    return hashlib.sha256(_ADDRESS.sub("", "\n".join(words)).encode()).hexdigest()[:32]


def _describe(block: Block, numbers: dict[Value, int], words: list[str]) -> None:
    def named(values: list[Value]) -> list[Any]:
        return [(x.shape, x.dtype.char, x.constant is None and numbers.setdefault(x, len(numbers))) for x in values]

    words.append(str(named(block.inputs)))
    for op in block.ops:
        words.append(f"{op.name}{named(op.inputs)}{named(op.outputs)}{op.params if op.params else ''}")
        for inner in op.blocks:
            _describe(inner, numbers, words)
    words.append(str(named(block.outputs)))
