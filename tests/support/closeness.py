"""The tests' own idea of equal arrays. It shares no code with the guard, and treats the function as a black box.

An element is right if it is within a fixed share of its own size, plus as far as the CPU's result for that very element
moves when the arguments change by that share. So a sum that cancels gets room, and a small result beside large ones
gets only their last place.
"""

import jax
import jax.numpy as jnp
import numpy as np

RELATIVE = {
    "bfloat16": 5e-2,
    "float16": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-10,
    "complex128": 1e-10,
}
_DRAWS = 4


def _is_inexact(x):
    return isinstance(x, np.ndarray | np.generic | jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def _wide(x):
    return np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _share(dtype, slack):
    return RELATIVE.get(dtype.name, 1e-3) * slack


def _nudged(arguments, seed, slack):
    rng = np.random.default_rng(seed)

    def nudge(x):
        if not _is_inexact(x):
            return x
        return np.asarray(_wide(x) * (1 + _share(x.dtype, slack) * rng.uniform(-1, 1, x.shape))).astype(x.dtype)

    return jax.tree.map(nudge, arguments)


def _typical(x):
    sizes = np.abs(x[np.isfinite(x)])
    return np.median(sizes) if sizes.size else 0


def assert_close(got, want, slack=1, *, movement=None):
    """Integers are equal. `movement()` tells how far each float can move; without it, by a tenth of the usual share."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if not want.dtype.itemsize:
        return
    if not _is_inexact(want):
        np.testing.assert_array_equal(got, want)
        return
    share, last_place = _share(want.dtype, slack), float(jnp.finfo(want.dtype).eps)
    with np.errstate(all="ignore"):
        got, want = _wide(got), _wide(want)
        if (close := np.isclose(got, want, rtol=share, atol=0, equal_nan=True)).all():
            return
        typical = _typical(want)
        # A result that moves further has met a jump, as in `floor`, and not rounding. A triangle's zeros tell no size.
        most = share * _typical(want[want != 0])
        room = np.fmin(movement() + last_place * typical, most) if movement else share * typical / 10
        wrong = ~(close | (np.isfinite(want) & (abs(got - want) <= share * abs(want) + room)))
    first = tuple(np.argwhere(wrong)[0].tolist()) if wrong.any() else None
    assert first is None, f"{wrong.sum()} of {wrong.size} differ; at {first} it is {got[first]}, and not {want[first]}"


def assert_all_close(actual, expected, slack=1, *, on_cpu=None, arguments=()):
    """Of two lists of arrays. `on_cpu(*arguments)` gives the second."""
    others = []

    def movement(number):
        if not others:
            others.extend(on_cpu(*_nudged(arguments, seed, slack)) for seed in range(_DRAWS))
        return np.max([abs(_wide(other[number]) - _wide(expected[number])) for other in others], axis=0)

    can_move = on_cpu and any(map(_is_inexact, jax.tree.leaves(arguments)))
    for number, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert_close(got, want, slack, movement=(lambda number=number: movement(number)) if can_move else None)
