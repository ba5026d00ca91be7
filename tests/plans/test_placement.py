"""Where the planner puts each part, by `explain`, which runs nothing; and that such plans give the CPU's result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same, plan_of

import metalsafe
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]
SMALL, LARGE = floats(4, 4), jax.ShapeDtypeStruct((2048, 2048), np.float32)


def cpu_only(x):
    return lax.linalg.eigh(x[:4, :4], symmetrize_input=False)[1]


@pytest.fixture
def auto(typical):
    with metalsafe.configure(placement="auto"):
        yield


def steps(function, *arguments):
    return metalsafe.explain(function)(*arguments).to_dict()["steps"]


def test_independent_work_is_reordered_into_the_fewest_segments():
    def function(x):
        return [jnp.sin(cpu_only(jnp.cos(x + shift))) for shift in range(5)]

    assert plan_of(function, SMALL) == ["GPU", "CPU", "GPU"]
    assert_same(function, SMALL)


def with_island(x):
    return (x @ x) * cpu_only(jnp.diag(cpu_only(x @ x.T) + 1)).sum() @ x


def test_a_small_island_stays_on_the_cpu(auto):
    assert plan_of(with_island, LARGE) == ["GPU", "CPU", "GPU"]
    assert plan_of(with_island, SMALL) == ["CPU"]
    assert_same(with_island, SMALL, slack=10)


def test_placement_gpu_keeps_the_island():
    assert plan_of(with_island, SMALL) == ["GPU", "CPU", "GPU", "CPU", "GPU"]


def test_a_heavy_island_goes_to_the_gpu(auto):
    def function(x):
        y = x * cpu_only(x).sum()
        return cpu_only(y @ y)

    assert plan_of(function, LARGE)[-3:] == ["CPU", "GPU", "CPU"]


def test_light_work_on_a_large_array_stays_where_the_array_is(auto):
    report = metalsafe.explain(lambda x: (x @ x) * cpu_only(x).max())(LARGE).to_dict()
    assert report["bytes_crossing"] < 1000


def test_a_program_that_needs_no_help_goes_whole_to_the_faster_device(auto):
    def function(x):
        return lax.fori_loop(0, 1000, lambda _, y: y @ x, x)

    assert (plan_of(function, SMALL), plan_of(function, LARGE)) == (["CPU"], ["GPU"])


def in_scan(x):
    return lax.scan(lambda c, s: (jnp.tanh(c @ c) * cpu_only(c).max() * s, c[0]), x, jnp.linspace(0.1, 0.2, 3))


def in_while(x):
    return lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.tanh(s[1] @ s[1]) * cpu_only(s[1]).max()), (0, x)
    )


def in_cond(x):
    return lax.cond(x[0, 0] > 0, lambda: (x @ x) * cpu_only(x).max(), lambda: x @ x.T)


@pytest.mark.parametrize("function", [in_scan, in_while, in_cond])
def test_a_loop_is_moved_whole_or_driven_whichever_is_cheaper(typical, function):
    assert_same(function, SMALL, slack=10)
    with metalsafe.configure(placement="auto"):
        assert plan_of(function, SMALL) == ["CPU"]
        assert_same(function, SMALL, slack=10)
        (driven,) = (step for step in steps(function, LARGE) if step["device"] == "host")
        assert {"GPU", "CPU"} == {step["device"] for step in driven["steps"]}
        assert metalsafe.explain(function)(LARGE).to_dict()["gpu_share"] > 0.99


def test_invariant_cpu_work_is_lifted_out_of_loops():
    def function(x):
        def inner(_, c):
            return c * cpu_only(x + 1).max() / 9

        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, lax.fori_loop(0, 3, inner, s[1])), (0, x))

    assert plan_of(function, SMALL) == ["GPU", "CPU", "GPU"]
    assert_same(function, SMALL)


def test_cpu_work_on_constants_is_done_once_and_for_all():
    def function(x):
        return x + cpu_only(jnp.eye(4) * 2)

    assert plan_of(function, SMALL) == ["GPU"]
    assert assert_same(function, SMALL) == []


def test_constants_are_made_again_and_not_moved():
    report = metalsafe.explain(lambda x: jnp.zeros((1000, 1000)) + cpu_only(x).sum())(SMALL).to_dict()
    assert report["bytes_crossing"] < 200


def test_light_work_waits_until_it_is_needed():
    first, _, last = steps(lambda x: jnp.sin(jnp.outer(x[0], x[1])) * cpu_only(x + 1).sum(), SMALL)
    assert first["operations"] < last["operations"]
    assert last["flops"] >= 3 * 16


def test_optional_rules_are_taken_only_where_they_beat_the_crossing(auto):
    def many_small(x):
        return lax.scan(lambda c, _: (c + jnp.linalg.cholesky(c @ c.mT), None), x, length=50)[0]

    report = metalsafe.explain(many_small)(jax.ShapeDtypeStruct((10_000, 4, 4), np.float32)).to_dict()
    (stays,), (choice,) = report["steps"], report["choices"]
    assert stays["device"] == "GPU" and choice["seconds"]["GPU"] < choice["seconds"]["CPU"]
    leaves = metalsafe.explain(jnp.linalg.cholesky)(jax.ShapeDtypeStruct((128, 128), np.float32))
    assert [step["device"] for step in leaves.to_dict()["steps"]] == ["CPU"] and "faster on the CPU" in str(leaves)


def test_placement_cpu_compiles_nothing_for_the_gpu():
    with metalsafe.configure(placement="cpu"):
        assert plan_of(lambda x: x @ x, LARGE) == ["CPU"]
        before = metalsafe.stats()["gpu_segments"]
        assert assert_same(in_scan, SMALL) == []
        assert metalsafe.stats()["gpu_segments"] == before


def test_on_cpu_pins_one_function_without_a_warning():
    @metalsafe.on_cpu
    def pinned(x, times, *, mode):
        return lax.fori_loop(0, times, lambda _, y: y @ x, x).reshape(times, -1) if mode == "power" else x

    def function(x):
        return jnp.sin(pinned(jnp.cos(x), 2, mode="power"))

    assert plan_of(function, SMALL) == ["GPU", "CPU", "GPU"]
    with metalsafe.configure(fallback="error"):
        assert_same(jax.grad(lambda x: function(x).sum()), SMALL)
        before = metalsafe.stats()["gpu_segments"]
        np.testing.assert_allclose(pinned(SMALL, 1, mode="power"), (SMALL @ SMALL).reshape(1, -1), rtol=1e-5)
        assert metalsafe.stats()["gpu_segments"] == before


def test_values_are_freed_after_their_last_use():
    alive = []

    def function(x):
        for _ in range(6):
            x = metalsafe.on_cpu(jnp.sin)(x) + 1
            jax.debug.callback(lambda _: alive.append(sum(a.shape == (37, 41) for a in live_arrays())), x[0, 0])
        return x

    def live_arrays():
        return [array for device in {*jax.devices(), *jax.devices("cpu")} for array in device.client.live_arrays()]

    metalsafe.jit(function)(floats(37, 41))
    assert alive[-2] <= alive[0]
