"""Seeded arrays, and a check of several independent forms in one program, which the emulator compiles once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metalsafe
from metalsafe.compat.jaxprs import opened
from metalsafe.compat.names import eval_jaxpr
from metalsafe.emulator import check, hazards
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.ir.writer import write
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.rules import library  # noqa: F401 (it registers the rules)
from metalsafe.rewrites.support import support_for
from support.children import ON_A_MAC
from support.compare import CPU, assert_arrays_of, assert_same_on_gpu, on_plain_cpu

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


def repaired(function, *arguments, macos=15, chip=None, **options):
    """What the rules make of the function for jax-metal on that Mac."""
    profile = Profile(support_for("METAL"), macos, chip=chip, **options)
    return repair(Pass().run(Reader().read(jax.make_jaxpr(function)(*arguments))), profile)


def fired(repair):
    return {firing.rule.name for firing in repair.firings}


def assert_repair_is_equal(function, *arguments, rule, macos=15):
    """Runs the repaired program on the CPU, which is far quicker than the emulator for a long one."""
    with jax.default_device(CPU):
        result = repaired(function, *arguments, macos=macos)
        assert not result.blocked and rule in fired(result)
        jaxpr, constants = opened(write(result.block))
        actual = jax.jit(lambda *x: eval_jaxpr(jaxpr, constants, *x))(*jax.tree.leaves(arguments))
    assert_arrays_of(actual, on_plain_cpu(function, *arguments), 1, function, arguments)


def hazards_of(function, *arguments, macos=15, chip=None):
    """What the emulator finds in the repaired program, which must be all for the GPU. Nothing is run."""
    if ON_A_MAC:
        pytest.skip("the emulator needs Linux")
    result = repaired(function, *arguments, macos=(macos, 5), chip=chip)
    assert not result.blocked
    jaxpr, constants = opened(write(result.block))
    shapes = [jax.ShapeDtypeStruct(*value.type) for value in result.block.inputs]
    verdict = check(lambda *x: eval_jaxpr(jaxpr, constants, *x), *shapes)
    assert verdict.accepted, verdict.message
    return hazards.find(verdict.module, macos, chip)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)
