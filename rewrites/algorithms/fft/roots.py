"""Tables of roots of unity. A large one is multiplied together on the GPU from small ones."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Parts = tuple[Any, ...]  # the real and the imaginary part, or a real array alone
SMALL = 8192  # the most elements of a table that is embedded as a constant
_DIGIT = 128  # the most that a factor of a table has along one axis


def roots(exponents: Any, order: int) -> Any:
    """exp(2πi * exponents / order), with exact zeros."""
    return np.exp(2j * np.pi * (exponents % order / order)).round(14)


def parts_of(table: Any) -> Parts:
    return table.real.astype(np.float32), table.imag.astype(np.float32)


def times(z: Parts, w: Parts) -> Parts:
    w = tuple(jnp.broadcast_arrays(*w, z[0])[:2])  # once, for both uses of each
    if len(z) == 1:
        return z[0] * w[0], z[0] * w[1]
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def digits(length: int, least: int) -> list[Any]:
    """At least that many short arrays, each along its own axis, whose flattened sum starts with `arange(length)`."""
    count = next(count for count in itertools.count(least) if _DIGIT**count >= length)
    base = next(base for base in itertools.count(1) if base**count >= length)
    return list(np.ix_(*(np.arange(0, min(length, base ** (k + 1)), base**k) for k in reversed(range(count)))))


def multiplied(tables: Sequence[Any]) -> Parts:
    """The barriers keep the compiler from folding the small tables into a large one, which is slow."""
    if len(tables) == 1:
        return parts_of(tables[0])
    return functools.reduce(times, (tuple(map(lax.optimization_barrier, parts_of(table))) for table in tables))


def twiddles(high: int, step: int, low: int, count: int, order: int) -> Parts:
    """The root of `(h * step + l) * j` at `[h, j, l]`. A negative order gives the conjugates."""
    j = np.arange(count)[:, None]
    if high * count * low <= SMALL:
        return parts_of(roots((np.arange(high)[:, None, None] * step + np.arange(low)) * j, order))
    tables = [roots(digit[..., None, None] * step * j, order) for digit in digits(high, 1) if high > 1]
    tables += [roots(np.arange(low) * j, order).reshape(*[1] * len(digits(high, 1)), count, low)] * (low > 1)
    return tuple(part.reshape(-1, count, low)[:high] for part in multiplied(tables))
