"""Shakes a program's numbers by a few units in the last place, to see how far rounding alone can move its results."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Block, Op, Value, is_float
from metalsafe.ir.passes import Pass

SIZES = (1, -1, 0.4, -0.4)  # of the noise, one for each run
_NOISE_ULPS, _NOISE_MARGIN = 8, 30


def explains(noisy: Sequence[Any], got: Any, want: Any, wrong: Any) -> bool:
    """Whether noise moved a result about as far from `want` as `got` is, in the places where that is `wrong`."""
    with np.errstate(all="ignore"):
        if is_float(want.dtype) or want.dtype.kind == "c":
            spread = max(np.max(_distance(x, want), initial=0) for x in noisy)
            return bool(np.max(_distance(got, want)[wrong]) <= _NOISE_MARGIN * spread)
        return sum((x != want).sum() for x in noisy) * _NOISE_MARGIN >= wrong.sum()


def _distance(x: Any, y: Any) -> Any:
    x, y = x.astype(np.complex128), y.astype(np.complex128)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def with_noise(block: Block) -> Block:
    """The block with one more input, which scales the noise added to the operands of its operations."""
    build = _Noisy(Value((), np.dtype(np.float32)))
    inputs = [value.fresh() for value in block.inputs]
    return build.block([*inputs, build.size], lambda *x: build.inline(block, [build.shaken(y) for y in x[:-1]]))


class _Noisy(Pass):
    def __init__(self, size: Value) -> None:
        super().__init__()
        self.size, self._count, self._busy = size, 0, False

    def shaken(self, value: Value) -> Value:
        if self._busy or not value.size or not (value.dtype.kind in "fc" or value.dtype.name == "bfloat16"):
            return value
        self._busy, self._count = True, self._count + 1
        (result,) = self.call(_shake, value, self.size, phase=self._count % 7)
        self._busy = False
        return result

    def visit(self, op: Op) -> Sequence[Value]:
        # A scalar constant may be an exponent or a bound, where only its exact value makes sense.
        op.inputs = [x if x.scalar is not None and not op.blocks else self.shaken(x) for x in op.inputs]
        return super().visit(op)


def _shake(x: Any, size: Any, *, phase: int) -> Any:
    position = lax.iota(np.float32, x.size).reshape(x.shape)
    pattern = jnp.sign(jnp.sin(position * np.float32(12.9898) + np.float32(phase + 0.5)))
    step = np.float32(_NOISE_ULPS * max(float(jnp.finfo(x.dtype).eps), float(np.finfo(np.float32).eps)))
    return x * (1 + (size * step * pattern).astype(x.dtype))
