"""Applies the body of a reduction to whole arrays, in a number of steps that is logarithmic in their size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.jaxprs import inner_jaxprs, opened
from metalsafe.compat.names import eval_jaxpr
from metalsafe.ir.nodes import is_float, limits
from metalsafe.ir.tracing import is_wide
from metalsafe.rewrites.algorithms.axes import strided

Arrays = Sequence[Any]
Combine = Callable[[Arrays, Arrays], Arrays]

# The CPU folds this many elements one by one, so up to here even a body that is not associative gives its result.
IN_TURN = 32
MONOIDS = {"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min}
MONOIDS |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "xor": lax.bitwise_xor}


def identity(monoid: str, dtype: Any) -> Any:
    if monoid in ("max", "min"):
        lowest, highest = (-np.inf, np.inf) if is_float(dtype) else limits(dtype)
        return np.array(lowest if monoid == "max" else highest, dtype)
    return ~np.zeros((), dtype) if monoid == "and" else np.array(monoid == "mul", dtype)


def combine_by(monoid: str) -> Combine:
    return lambda xs, ys: [MONOIDS[monoid](xs[0], ys[0])]


def monoid_of(jaxpr: Any) -> str | None:
    """The name of the monoid, if the body does nothing but apply one to its two arguments."""
    body, _ = opened(jaxpr)
    if len(body.invars) != 2 or len(body.eqns) != 1:
        return None
    (eqn,) = body.eqns
    if sorted(map(id, eqn.invars)) != sorted(map(id, body.invars)) or list(eqn.outvars) != list(body.outvars):
        return None
    if eqn.primitive.name in ("pjit", "jit"):
        return monoid_of(eqn.params["jaxpr"])
    return eqn.primitive.name if eqn.primitive.name in MONOIDS else None


def elementwise(jaxpr: Any, constants: Arrays = ()) -> Combine | None:
    """A body on scalars as one on arrays. None if it has 64-bit values that the present tracing would narrow."""
    body, closed_over = opened(jaxpr)
    if _has_wide_values(body) and not any(is_wide(var.aval.dtype) for var in body.invars):
        return None
    on_vectors = jax.vmap(lambda *scalars: eval_jaxpr(body, constants or closed_over, *scalars))
    return lambda xs, ys: [z.reshape(xs[0].shape) for z in on_vectors(*(x.reshape(-1) for x in (*xs, *ys)))]


def _has_wide_values(jaxpr: Any) -> bool:
    return any(
        any(is_wide(var.aval.dtype) for var in eqn.outvars)
        or any(_has_wide_values(opened(inner)[0]) for inner in inner_jaxprs(eqn))
        for eqn in jaxpr.eqns
    )


def skipping_absent(combine: Combine) -> Combine:
    """The same on operands with one more array at their end, which says where they are present."""

    def on_present(xs: Arrays, ys: Arrays) -> Arrays:
        both = combine(xs[:-1], ys[:-1])
        return [*(jnp.where(ys[-1], jnp.where(xs[-1], z, y), x) for x, y, z in zip(xs, ys, both)), xs[-1] | ys[-1]]

    return on_present


def fold_pairs(combine: Combine, xs: Arrays) -> Arrays:
    """Reduces the last axis by combining neighbours, which keeps their order."""
    leftovers = []
    while (size := xs[0].shape[-1]) > 1:
        if size % 2:
            leftovers.append([x[..., -1:] for x in xs])
        xs = combine(*([strided(x, -1, start, size // 2, 2) for x in xs] for start in (0, 1)))
    return [lax.squeeze(x, [-1]) for x in functools.reduce(combine, reversed(leftovers), xs)]


def slide(combine: Combine, xs: Arrays, axis: int, size: int, stride: int, dilation: int) -> Arrays:
    """Reduces each window along one axis, from runs whose length doubles."""
    count = (xs[0].shape[axis] - (size - 1) * dilation - 1) // stride + 1
    runs, covered, length = [], 0, 1
    while covered < size:
        # The last few runs are read directly, which saves a pass over the whole array.
        takes = (size - covered) // length
        for _ in range(takes if takes <= 3 else takes % 2):
            runs.append([strided(x, axis, covered * dilation, count, stride) for x in xs])
            covered += length
        if covered < size:
            reach = length * dilation
            xs = combine(*([strided(x, axis, start, x.shape[axis] - reach) for x in xs] for start in (0, reach)))
            length *= 2
    return functools.reduce(combine, runs)
