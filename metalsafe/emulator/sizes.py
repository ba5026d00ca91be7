"""Operations that MPSGraph gets wrong, or aborts on, only at certain sizes and ranks.

Other frameworks met these on real Macs; that jax-metal meets them too is inferred. A silent fault is reported as a
crash too, since its wrong values are not known. docs/emulator.md has the sources.
"""

import math
from collections.abc import Iterator

import numpy as np

from .mps.parse import Op, Type


def in_op(op: Op, operands: list[Type], macos: int, chip: int | None) -> Iterator[str]:
    """`chip` is 2 for an M2, and None for one that has the defects of all. A macOS stands for its last release."""
    if not op.name.startswith("mps.") or not op.types:
        return
    name, result = op.name.removeprefix("mps."), op.types[0]
    for type in (*operands, *op.types):
        if len(type.shape) > 16:
            yield "an array of more than 16 axes"
        if math.prod(type.shape) * type.dtype.itemsize > 2**32 or max(type.shape, default=0) >= 2**31:
            yield "an array of more than 2**32 bytes, or with an axis of 2**31 (pytorch#134177)"
    if name == "matmul":
        yield from _in_product(op, operands, chip)
    elif name == "pad":
        yield from _in_pad(op, operands[0].shape, result.shape)
    elif name.startswith("conv_2d"):
        yield from _in_convolution(op, operands, macos)
    elif name == "sort":
        yield from _in_sort(result, op.ints(1)[0] % len(result.shape), macos)
    elif name.startswith("gather"):
        yield from _in_gather(op, operands, macos)
    elif name == "scatter_nd":
        mode = op.attributes["mode"]
        if mode == "add" and math.prod(operands[1].shape) >= max(500_000, 10_000 * math.prod(result.shape)):
            yield "half a million updates added onto a few elements (pytorch#111173)"
        if mode in ("min", "max") and result.dtype.kind in "iu" and result.dtype.itemsize >= (4 if macos < 15 else 8):
            yield "a scatter of integer minima or maxima (pytorch#141948)"


def _in_product(op: Op, operands: list[Type], chip: int | None) -> Iterator[str]:
    summed, result = operands[0].shape[-2 if op.attributes["transpose_lhs"] else -1], op.types[0]
    if (chip is None or chip <= 2) and summed >= 32767 and min(result.shape[-2:]) >= 16:
        yield "a matrix product that sums 32,767 terms or more, on M1 and M2 (pytorch#195163)"
    if (chip is None or chip >= 5) and operands[0].dtype.itemsize == 2 and len(result.shape) > 2:
        yield "a half-precision matrix product of more than two axes, on M5 (pytorch#180776)"


def _in_sort(keys: Type, axis: int, macos: int) -> Iterator[str]:
    if axis < len(keys.shape) - 4:
        yield "a sort along an axis outside the last four (pytorch#184844)"
    if math.prod(keys.shape[axis + 1 :]) > 2**22:
        yield "a sort of more than 2**22 columns (pytorch#183885)"
    if macos >= 15 and keys.dtype.kind in "iu" and keys.dtype.itemsize == 8 and keys.shape[axis] > 256:
        yield "a sort of more than 256 64-bit integers, after macOS 15.4 (pytorch#155560)"


def _in_pad(op: Op, before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[str]:
    padded = [axis for axis, (old, new) in enumerate(zip(before, after)) if old != new]
    if len(after) > 4 and padded and max(after[-1], math.prod(after[padded[0] + 1 :])) >= 65536:
        yield "a pad of more than four axes with 65,536 elements inside (pytorch#194922)"
    if before and before[0] >= 65536 and (2 not in op.constants or np.any(op.constants[2] != 0)):
        yield "a pad of 65,536 rows with a fill other than 0 (pytorch#152094)"


def _in_convolution(op: Op, operands: list[Type], macos: int) -> Iterator[str]:
    data, weights = op.attributes["data_layout"], op.attributes["weights_layout"]
    if op.name.endswith("weights_gradient"):
        if operands[0].shape[data.index("N")] >= 65536:
            yield "a convolution's weight gradient over a batch of 65,536 (pytorch#96225)"
        return
    if op.types[0].shape[data.index("C")] > 65536 or (macos < 15 and max(op.types[0].shape) > 65536):
        yield "a convolution with over 65,536 channels, or before macOS 15.1 any output axis that long (pytorch#129207)"
    if max(operands[1].shape[weights.index(axis)] for axis in "HW") >= 256:
        yield "a convolution with a filter of 256 or more (pytorch#188335)"


def _in_gather(op: Op, operands: list[Type], macos: int) -> Iterator[str]:
    if math.prod(operands[0].shape) > 2**31:
        yield "a gather from more than 2**31 elements (pytorch#188756)"
    one_long_axis = all(sum(size > 1 for size in type.shape) == 1 for type in operands[:2])
    if op.name == "mps.gather_along_axis" and macos < 15 and len(operands[0].shape) > 1 and one_long_axis:
        yield "a gather along the only long axis of several, before macOS 15.2 (pytorch#135240)"
