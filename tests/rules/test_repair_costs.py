"""The estimate that placement uses is that of the repaired code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import metalsafe
from metalsafe.backend.rates import Machine
from metalsafe.ir.reader import Reader
from metalsafe.rewrites import registry
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.support import support_for

MACHINE = Machine()


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.fixture
def repaired_as(monkeypatch):
    """Gives the seconds of a Cholesky factorization whose rule is this function."""

    def seconds(function):
        defect = registry.DEFECTS["no_cholesky"]
        monkeypatch.setattr(defect, "rules", [dataclasses.replace(defect.rules[0], function=function)])
        block = Reader().read(jax.make_jaxpr(lax.linalg.cholesky_p.bind)(floats(1024, 1024)))
        (total,) = MACHINE.on_gpu(repair(block, Profile(support_for("METAL"), macos=15)).block).values()
        return total

    return seconds


def test_a_loop_counts_every_trip(repaired_as):
    looped = repaired_as(lambda a: lax.fori_loop(0, 20, lambda _, x: x @ x, a))
    assert looped == pytest.approx(20 * (repaired_as(lambda a: a @ a) + MACHINE.gpu.trip), rel=0.02)


def test_only_one_branch_runs(repaired_as):
    branches = [lambda x: x @ x, lambda x: x @ x.T @ x @ x]
    both = repaired_as(lambda a: lax.cond(a[0, 0] > 0, *branches, a))
    assert both == pytest.approx(np.mean([repaired_as(branch) for branch in branches]) + MACHINE.gpu.branch, rel=0.02)


def test_an_iteration_counts_by_its_bound(repaired_as):
    def iteration(most):
        def goes_on(state):
            return (state[0] < most) & (state[1][0, 0] > 0)

        return repaired_as(lambda a: lax.while_loop(goes_on, lambda state: (state[0] + 1, state[1] @ a), (0, a))[1])

    assert iteration(900) == pytest.approx(100 * iteration(9))


def test_a_chain_of_arithmetic_is_about_one_pass(repaired_as):
    one = repaired_as(lambda a: a * a)
    assert one < repaired_as(lambda a: ((a * a + 2) * a - 3) * a + 4) < 1.1 * one
    assert repaired_as(lambda a: lax.optimization_barrier(a * a) + 2) == pytest.approx(2 * one)


@pytest.mark.parametrize(
    ("function", "shapes", "on_gpu"),
    [
        (jnp.linalg.solve, [(100_000, 4, 4)] * 2, True),
        (jnp.linalg.solve, [(4, 4)] * 2, False),
        (jnp.linalg.cholesky, [(1024, 1024)], False),
        (jnp.linalg.eigvalsh, [(100_000, 3, 3)], True),
        (jnp.linalg.eigvalsh, [(8, 16, 16)], False),
    ],
)
def test_a_cheap_repair_gets_the_gpu_and_a_dear_one_does_not(typical, function, shapes, on_gpu):
    with metalsafe.configure(placement="auto"):
        report = metalsafe.explain(function)(*(floats(*shape) for shape in shapes)).to_dict()
    assert (report["gpu_share"] > 0.5) == on_gpu
