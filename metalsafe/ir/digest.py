"""A name for a program that is the same in every process, and from which none of its data can be read."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from metalsafe.ir.nodes import Block, Value

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def digest(block: Block, prefix: Iterable[str] = (), *, constants: bool = False) -> str:
    """Stored records are found by it, so its result for a block must never change.

    With `constants` it covers their values too, and is longer, so that the two kinds can be told apart.
    """
    words, values = list(prefix), list[Value]()
    _describe(block, {}, words, values)
    found = hashlib.sha256(_ADDRESS.sub("", "\n".join(words)).encode())
    if not constants:
        return found.hexdigest()[:32]
    data = {
        x: hashlib.sha256(np.ascontiguousarray(x.constant).reshape(-1).view(np.uint8)).digest()
        for x in set(values)
        if x.constant is not None and x.nbytes
    }
    found.update(b"".join(data[x] for x in values if x in data))
    found.update(" ".join(sorted(dtype.name for dtype in {x.dtype for x in values})).encode())
    return found.hexdigest()[:40]


def _describe(block: Block, numbers: dict[Value, int], words: list[str], met: list[Value]) -> None:
    def named(values: list[Value]) -> list[Any]:
        met.extend(values)
        return [(x.shape, x.dtype.char, x.constant is None and numbers.setdefault(x, len(numbers))) for x in values]

    words.append(str(named(block.inputs)))
    for op in block.ops:
        words.append(f"{op.name}{named(op.inputs)}{named(op.outputs)}{op.params if op.params else ''}")
        for inner in op.blocks:
            _describe(inner, numbers, words, met)
    words.append(str(named(block.outputs)))
