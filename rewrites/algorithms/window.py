"""The geometry of a reduction over windows, and ways to compute one."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op
from metalsafe.rewrites.algorithms import folds
from metalsafe.rewrites.algorithms.axes import padded
from metalsafe.rewrites.algorithms.folds import MONOIDS, Arrays, Combine, identity

_UNTOUCHED = (1, 1, (0, 0), 1, 1)


@dataclasses.dataclass(frozen=True)
class Window:
    """The last parameters of `lax.reduce_window`, in its order."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    base_dilation: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(op: Op) -> "Window":
        ones = (1,) * op.output.ndim
        names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
        return Window(*(tuple(op.params.get(name, ones)) for name in names))

    @property
    def by_axis(self) -> list[tuple[Any, ...]]:
        return list(zip(*vars(self).values()))

    def on_axes(self, axes: Sequence[int | None]) -> "Window":
        """On these of its axes. None adds one that it leaves as it is."""
        return Window(*zip(*(_UNTOUCHED if axis is None else self.by_axis[axis] for axis in axes)))

    @property
    def active(self) -> list[int]:
        return [axis for axis, entry in enumerate(self.by_axis) if entry != _UNTOUCHED]

    @property
    def unpadded(self) -> "Window":
        return dataclasses.replace(self, padding=((0, 0),) * len(self.sizes), base_dilation=(1,) * len(self.sizes))

    def pad(self, x: Any, fill: Any) -> Any:
        return padded(x, fill, self.padding, self.base_dilation)

    def pool(self, x: Any, monoid: str) -> Any:
        return lax.reduce_window(x, identity(monoid, x.dtype), MONOIDS[monoid], *vars(self).values())

    def slide(self, combine: Combine, xs: Arrays) -> Arrays:
        """Reduces the windows of padded arrays one axis at a time. Starting with the last keeps their order."""
        for axis in reversed(range(len(self.sizes))):
            xs = folds.slide(combine, xs, axis, self.sizes[axis], self.strides[axis], self.dilation[axis])
        return xs

    def fold(self, combine: Combine, xs: Arrays, initial: Arrays, shape: tuple[int, ...]) -> Arrays:
        """Reduces the windows of padded arrays after the initial values, if any. Small ones go in the CPU's order."""

        def element(position: tuple[int, ...]) -> Arrays:
            starts = [i * step for i, step in zip(position, self.dilation)]
            ends = [start + (count - 1) * stride + 1 for start, count, stride in zip(starts, shape, self.strides)]
            return [lax.slice(x, starts, ends, self.strides) for x in xs]

        small = math.prod(self.sizes) <= folds.IN_TURN
        terms = list(map(element, np.ndindex(*self.sizes))) if small else [self.slide(combine, xs)]
        return functools.reduce(combine, [[lax.broadcast(x, shape) for x in initial], *terms] if initial else terms)

    def fold_present(self, combine: Combine, xs: Arrays, initial: Arrays, shape: tuple[int, ...]) -> Arrays:
        """The same on arrays that are not padded yet. The body never sees padding, as on the CPU."""
        if self == self.unpadded:
            return self.fold(combine, xs, initial, shape)
        xs = [self.pad(x, 0) for x in (*xs, jnp.ones(xs[0].shape, bool))]
        return self.fold(folds.skipping_absent(combine), xs, initial and [*initial, np.True_], shape)[:-1]
