"""How much memory a program needs, and how much the machine has."""

import os

from metalsafe.backend.costs import VIEWS
from metalsafe.ir.nodes import Block, Value

GPU_SHARE = 2 / 3  # of the machine's memory. It is a cautious guess at what macOS lets the GPU use.


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def gpu_bytes() -> int:
    return int(GPU_SHARE * installed_bytes())


def needed_bytes(block: Block) -> int:
    """The estimated peak of a call, with its arguments."""
    return sum(value.nbytes for value in block.inputs) + peak_bytes(block)


def last_uses(block: Block) -> dict[Value, int]:
    """For each value, the position of the last operation that needs it. Results are needed after the last."""
    found = {value: index for index, op in enumerate(block.ops) for value in (*op.reads(), *op.outputs)}
    return found | dict.fromkeys(block.outputs, len(block.ops))


def peak_bytes(block: Block) -> int:
    """Of the values that it computes, results included, if the compiler fused nothing."""
    last, freed = last_uses(block), [0] * (len(block.ops) + 1)
    live = peak = 0
    for index, op in enumerate(block.ops):
        for value in op.outputs if op.name not in VIEWS else ():
            live += value.nbytes
            freed[last[value]] += value.nbytes
        peak = max(peak, live + max(map(peak_bytes, op.blocks), default=0))
        live -= freed[index]
    return peak
