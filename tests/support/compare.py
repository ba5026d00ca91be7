"""Runs a function through metalsafe and on plain CPU JAX, and compares the results."""

import warnings

import jax
import numpy as np

import metalsafe
from metalsafe.compat.keys import is_key, key_data
from metalsafe.compat.names import enable_x64
from support.closeness import assert_all_close

CPU = jax.devices("cpu")[0]
GPU = jax.devices()[0]


def arrays(tree):
    leaves = jax.tree.leaves(tree)
    return [np.asarray(key_data(x) if is_key(getattr(x, "dtype", np.dtype(bool))) else x) for x in leaves]


def on_plain_cpu(function, *arguments):
    with jax.default_device(CPU):
        return jax.block_until_ready(jax.jit(lambda *a: function(*a))(*arguments))


def assert_arrays_of(actual, expected, slack=1, function=None, arguments=()):
    """With the `function` and `arguments` that gave `expected`, each element gets only the room that it needs."""
    compiled = function and jax.jit(lambda *a: function(*a))

    def on_cpu(*nudged):
        with jax.default_device(CPU):
            return arrays(compiled(*nudged))

    assert_all_close(arrays(actual), arrays(expected), slack, on_cpu=function and on_cpu, arguments=arguments)


def assert_equal(actual, expected, slack=1, function=None, arguments=()):
    """Equal trees, shapes, dtypes, weak types and integers; floats within rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_arrays_of(actual, expected, slack, function, arguments)
    weak = [
        [getattr(x, "aval", None) is not None and x.aval.weak_type for x in jax.tree.leaves(t)]
        for t in (actual, expected)
    ]
    assert weak[0] == weak[1], "the weak types differ"


def assert_same(function, *arguments, x64=False, slack=1):
    """Returns the fallback warnings."""
    with enable_x64(x64), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = metalsafe.jit(lambda *a: function(*a))(*arguments)
        assert_equal(actual, on_plain_cpu(function, *arguments), slack, function, arguments)
    return [warning.message for warning in caught if warning.category is metalsafe.FallbackWarning]


def assert_same_on_gpu(function, *arguments, x64=False, slack=1):
    before = metalsafe.stats()["cpu_segments"]
    fallbacks = assert_same(function, *arguments, x64=x64, slack=slack)
    assert metalsafe.stats()["cpu_segments"] == before, f"it needed the CPU: {[str(x) for x in fallbacks]}"


def plan_of(function, *arguments):
    """The device of each step of the plan."""
    return [step["device"] for step in metalsafe.explain(function)(*arguments).to_dict()["steps"]]


def rules_fired(function, *arguments):
    return {row["rule"] for row in metalsafe.explain(function)(*arguments).to_dict()["rules"]}


def programs_compiled():
    return metalsafe.stats()["programs"]
