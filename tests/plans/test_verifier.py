"""The verifier, which conftest.py runs after every pass, finds each kind of damage."""

import jax
import numpy as np
import pytest
from jax import lax

from metalsafe.ir.nodes import Value
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.ir.verifier import Malformed, verify


def program():
    def function(x):
        return lax.while_loop(lambda y: y[0] < 9, lambda y: y * 2, x + 1) - x

    return Reader().read(jax.make_jaxpr(function)(np.ones(3, np.float32)))


def body_of(block):
    return block.ops[1].blocks[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda block: block.ops.reverse(), "not in scope"),
        (lambda block: block.outputs.append(body_of(block).outputs[0]), "not in scope"),
        (lambda block: block.ops.append(block.ops[0]), "defined twice"),
        (lambda block: block.ops[0].outputs.append(Value((), np.dtype(bool))), "names None as its maker"),
        (lambda block: body_of(block).outputs.clear(), "a while has"),
    ],
)
def test_damage_is_found(damage, message):
    verify(block := program())
    damage(block)
    with pytest.raises(Malformed, match=message):
        verify(block)


def test_it_runs_after_a_pass():
    class Forgetful(Pass):
        def visit(self, op):
            return op.outputs

    with pytest.raises(Malformed):
        Forgetful().run(program())
