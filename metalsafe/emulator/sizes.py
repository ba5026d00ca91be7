"""Operations that MPSGraph gets wrong, or aborts on, only at certain sizes and ranks."""

from collections.abc import Iterator

from .mps.parse import Op


def in_op(op: Op, macos: int) -> Iterator[str]:
    if op.name == "mps.scatter_nd" and op.attributes["mode"] in ("min", "max"):
        dtype = op.types[0].dtype
        if dtype.kind in "iu" and dtype.itemsize >= (4 if macos < 15 else 8):
            yield "a scatter of integer minima or maxima (pytorch#141948)"
