"""Seeded arrays, and a check of several independent forms in one program, which the emulator compiles once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metalsafe
from metalsafe.emulator import check
from support.children import ON_A_MAC
from support.compare import assert_same_on_gpu

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2]


def draw(rng, shape, dtype=np.float32):
    """Floats near zero, or integers from the whole range of their type."""
    if dtype is bool:
        return rng.random(shape) < 0.3
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(rng.normal(size=shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def special(rng, shape, dtype=np.float32):
    return rng.choice(SPECIAL, shape).astype(dtype)


def assert_forms(forms, **options):
    """Each form is a function followed by its arguments."""
    functions, arguments = [form[0] for form in forms], [form[1:] for form in forms]
    assert_same_on_gpu(lambda given: [f(*x) for f, x in zip(functions, given)], arguments, **options)


def looped(function):
    """The function inside a loop, over two copies of its arguments."""
    return lambda *x: jax.lax.map(lambda row: function(*row), [jnp.stack([y, y]) for y in x])


def plugin_operations(function, *arguments):
    if ON_A_MAC:
        pytest.skip("the emulator needs Linux")
    verdict = check(metalsafe.jit(function), *arguments)
    assert verdict.accepted, verdict.message
    return [name for name in re.findall(r'"mps\.(\w+)"', verdict.module) if name != "constant"]
