"""Generators of programs that meet the defects of size and rank."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from metalsafe.ir.nodes import Value
from metalsafe.rewrites.algorithms import geometry

from .generator import Generator
from .program import Variable

LOW_LIMITS = 6, 1024  # axes and bytes
# On either side of each known limit, and some that real programs have.
_LENGTHS = [16, 25, 64, 255, 256, 300, 768, 4096, 32_766, 32_767, 50_257, 65_535, 65_536, 65_537, 100_003, 600_000]


class _OverTheLimits(Generator):
    """An argument or a result that the GPU cannot hold would only test the CPU, so such arrays arise on the way."""

    def argument(self, shape: Sequence[int], dtype: str, text: str | None = None) -> Variable:
        shape = tuple(shape)
        if geometry.is_huge(Value(shape, jnp.dtype(dtype))) and sorted(shape)[-2:][0] > 1 and len(shape) > 1:
            axis = shape.index(max(shape))
            column = self.argument([size if i == axis else 1 for i, size in enumerate(shape)], dtype)
            return self.emit(f"{column} + {self.argument([*shape[:axis], 1, *shape[axis + 1 :]], dtype)}")
        if len(shape) > geometry.MOST_AXES:
            return self.emit(f"{self.argument([math.prod(shape)], dtype, text and f'{text}.ravel()')}.reshape({shape})")
        return super().argument(shape, dtype, text)

    def result(self, x: Variable) -> Variable:
        while geometry.is_huge(Value(x.shape, jnp.dtype(x.dtype))):
            axis = self.choice([axis for axis, size in enumerate(x.shape) if size > 1])
            x = self.emit(f"{x}.sum({axis})" if self.chance(0.5) else f"lax.index_in_dim({x}, -1, {axis}, False)")
        return self.emit(f"{x}.ravel()") if x.ndim > geometry.MOST_AXES else x


class Large(_OverTheLimits):
    """Its arguments are only shapes."""

    most_elements, most_axes = 2**33, 24

    def length(self) -> int:
        return self.choice(_LENGTHS) if self.chance(0.4) else self.randint(1, 4)

    def extent(self, low: int, high: int) -> int:
        return self.choice(_LENGTHS) if self.chance(0.3) else self.randint(low, high)

    def shape(self, rank: int | None = None) -> tuple[int, ...]:
        if rank is None and self.chance(0.2):
            return tuple(self.choice([1, 2, 2, 2, 3]) for _ in range(self.randint(14, 22)))
        rank = self.choices(range(1, 7), [2, 5, 4, 3, 3, 1])[0] if rank is None else rank
        while math.prod(shape := tuple(self.length() for _ in range(rank))) > self.most_elements // 2:
            pass
        return shape

    def indices(self, shape: Sequence[int], length: int) -> Variable:
        return self.argument(shape, self.choice(["int32", "int32", self.dtype("iu")]))

    def argument_text(self, shape: Sequence[int], dtype: str) -> str:
        return f"jax.ShapeDtypeStruct({tuple(shape)}, jnp.{dtype})"


class LowLimits(_OverTheLimits):
    most_axes = 10

    def shape(self, rank: int | None = None) -> tuple[int, ...]:
        if rank is None and self.chance(0.4):
            return tuple(self.choice([1, 2, 2, 2, 3]) for _ in range(self.randint(6, 8)))
        if rank is None and self.chance(0.8):
            return self.choice([(20, 17), (9, 40), (5, 8, 9), (2, 30, 7), (3, 4, 5, 6), (1, 19, 2, 12)])
        return super().shape(rank)


GENERATORS = {"small": Generator, "large": Large, "low-limits": LowLimits}
