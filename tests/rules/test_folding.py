"""The one table of what the plugin may fold away, and the options by which its users differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import rules_fired

from metalsafe.ir import folding
from metalsafe.ir.reader import Reader

X = np.ones((2, 3), np.float32)


def last_operation(function):
    return Reader().read(jax.make_jaxpr(function)(X)).ops[-1]


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (lambda x: x * 1, set()),
        (lambda x: x.T, set()),
        (lambda x: -x, {"suspected"}),
        (lambda x: lax.reduce(x[:1], 0.0, lax.add, [0]), {"suspected"}),
        (lax.optimization_barrier, {"barriers"}),
        (lambda x: x * 2, None),
        (jnp.sin, None),
    ],
)
def test_each_option_adds_its_own_folds(function, needs):
    op = last_operation(function)
    for options in (set(), {"suspected"}, {"barriers"}, {"suspected", "barriers"}):
        left = folding.survivors(op, **dict.fromkeys(options, True))
        assert left == (op.inputs[:1] if needs is not None and needs <= options else [])


@pytest.mark.parametrize(
    ("function", "computed"),
    [(jnp.sin, True), (lambda x: x * 2, True), (lambda x: x * 0, False), (lambda x: x + 0, False), (jnp.floor, False)],
)
def test_only_what_is_listed_is_surely_computed(function, computed):
    assert folding.is_surely_computed(last_operation(function)) == computed


def test_a_logarithm_heeds_suspected_folds_and_a_transpose_does_not():
    assert "log_of_mask_as_where" in rules_fired(lambda x: jnp.log(lax.optimization_barrier(abs((x > 0) * 1.0))), X)
    assert "transpose_before_broadcast" not in rules_fired(lambda x: abs(jnp.broadcast_to(x[:1], (3, 3))).T, X)
    assert "transpose_before_broadcast" in rules_fired(lambda x: (jnp.broadcast_to(x[:1], (3, 3)) * 1).T, X)
