"""Checks that need Apple's own runtime. test_runtime.py runs them in one emulated Python, under METALSAFE=1.

Starting that Python costs as much as a dozen checks, and each new program about a second.
"""

import concurrent.futures
import math
import os
import runpy
import signal
import sys
from pathlib import Path

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import metalsafe
from metalsafe.backend import hardware
from metalsafe.compat.arrays import put
from metalsafe.compat.names import enable_x64
from metalsafe.system.installation import needs_bridge

GPU, CPU = jax.devices()[0], jax.devices("cpu")[0]
X = np.array([[2, 1], [1, 3]], np.float32)
EXAMPLES = {
    "column_and_vector": "[14. 14.]\n",
    "huge_constant": "[30. 30. 30.]\n",
    "log_of_mask": "[  0. -inf   0.]\n",
    "partial_row": "[12. 14.]\n",
    "progress_bar": "step 0\nstep 500\n[1000. 1000.]\n",
    "scan_over_xs": "[[0.0, 1.0], [2.0, 4.0], [6.0, 9.0]]\n",
}
bridged = pytest.mark.skipif(not needs_bridge(), reason="this JAX drives the plugin unaided")
double = jax.jit(lambda x: x * 2)


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(autouse=True, scope="module")
def _on_the_gpu():
    """With no guard, which would hide a program that the plugin refuses."""
    with metalsafe.configure(placement="gpu", guard="off", fallback="quiet"):
        yield
    assert not [row for row in metalsafe.stats()["fallbacks"] if "bug in metalsafe" in row["reason"]]


def test_core_the_gpu_is_apples_and_the_bridge_is_there_only_if_needed():
    assert (GPU.platform, GPU.device_kind) == ("METAL", "Metal")
    assert ("metalsafe.bridge.table" in sys.modules) == needs_bridge()


def test_core_jit_grad_and_operations_that_need_a_rule():
    def work(x):
        return jax.grad(lambda x: jnp.tanh(x / 3).sum())(x), lax.erf(x), lax.top_k(x, 1)[0], (x @ x).cumsum(1)

    expected = (1 - np.tanh(X / 3) ** 2) / 3, np.vectorize(math.erf)(X), [[2], [3]], (X @ X).cumsum(1)
    for result, value in zip(metalsafe.jit(work)(X), expected, strict=True):
        assert result.device == GPU
        close(result, value)


def test_random_numbers_are_the_cpus():
    normal, key = jax.jit(lambda key: jax.random.normal(key, (2,))), np.array([0, 7], np.uint32)
    close(normal(key), normal(jax.device_put(key, CPU)))


def test_core_committed_arguments_and_a_mesh():
    close(double(jax.device_put(X, GPU)), X * 2)
    sharding = NamedSharding(Mesh(np.array([GPU]), ("x",)), PartitionSpec("x"))
    constrained = jax.jit(lambda x: lax.with_sharding_constraint(x + 1, sharding), out_shardings=sharding)
    close(constrained(jax.device_put(X, sharding)), X + 1)
    close(jax.pmap(lambda x: lax.psum(x, "i") + 1, axis_name="i")(X[None]), X[None] + 1)


def test_core_transfers():
    for value in (X.T, X[::-1], X > 1, X.astype(np.int8), X.astype(jnp.bfloat16), X * 1j, X[:0], np.int32(3)):
        there = jax.device_put(value, GPU)
        back = jax.device_put(jax.device_put(there, CPU), GPU)
        assert back.dtype == value.dtype
        np.testing.assert_array_equal(np.asarray(back), value)


@bridged  # on earlier JAX it is no copy, on the CPU either
def test_core_a_copy_on_the_same_device_outlives_its_source():
    for target in (None, GPU, double(X).sharding):
        source = double(X)
        copy = jax.device_put(source, target, may_alias=False)
        assert (copy.device, copy.committed) == (GPU, target is not None)
        source.delete()
        close(copy, X * 2)
    key = jax.random.wrap_key_data(jax.device_put(np.array([0, 7], np.uint32)))
    assert jax.random.key_data(jax.device_put(key, GPU, may_alias=False)).tolist() == [0, 7]


@bridged
def test_core_a_compiled_program_tells_its_layouts():
    compiled = double.lower(X).compile()
    name = "formats" if hasattr(jax.stages.Compiled, "input_formats") else "layouts"
    ((argument,), _), result = getattr(compiled, f"input_{name}"), getattr(compiled, f"output_{name}")
    for each in (argument, result):
        assert (getattr(each, "layout", None) or each.device_local_layout).major_to_minor == (0, 1)
    close(compiled(jax.device_put(X, argument)), X * 2)
    assert compiled.memory_analysis().argument_size_in_bytes == X.nbytes


def test_core_a_plan_crosses_to_the_cpu_and_back():
    found = jax.jit(lambda x: jnp.linalg.eigvalsh(x @ x) + 1)(X)
    assert found.device == GPU
    close(found, np.linalg.eigvalsh(X @ X) + 1)


def test_types_that_the_plugin_lacks():
    close(jax.jit(lambda z: z * z)(X + 1j), (X + 1j) ** 2)
    with enable_x64(True):
        assert double(np.float64(1 + 2**-40)).item() == 2 + 2**-39
        assert double(np.uint64(2**62 + 1)).item() == 2**63 + 2


def changed_afterwards(send):
    """How often a change of the NumPy array, just after `send` has returned, shows in what it gave."""
    count = 0
    for _ in range(5):
        array = np.zeros(4_000_000, np.float32)  # so large that a late copy nearly always shows
        result = send(array)
        array[-1] = 1
        count += bool(np.asarray(result).any())
    return count


def test_core_jax_has_copied_an_array_when_it_returns():
    assert [changed_afterwards(send) for send in (jax.device_put, jnp.asarray, double)] == [0, 0, 0]


def test_metalsafe_has_copied_an_array_when_it_returns():
    assert changed_afterwards(lambda array: put(array, GPU)) == 0
    plan = jax.jit(lambda x: x * jax.pure_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), np.float32)))
    assert changed_afterwards(plan) == 0


def test_a_callback_may_reuse_the_array_that_it_returns():
    reused = np.zeros(50_000, np.float32)

    def fetch(step):
        reused[:] = step
        return reused

    def work():
        return jnp.stack([io_callback(fetch, reused, step, ordered=True) * 2 for step in range(8)])

    np.testing.assert_array_equal(np.asarray(jax.jit(work)()), np.arange(0, 16, 2)[:, None] * np.ones(50_000))


def test_callbacks_come_in_order_from_a_loop():
    seen = []

    def step(total, x):
        jax.debug.callback(lambda total: seen.append(total.item()), total, ordered=True)
        return total + x, total

    total, _ = metalsafe.scan(step, np.float32(0), np.arange(1, 5, dtype=np.float32))
    jax.effects_barrier()
    assert (seen, total.item()) == ([0, 1, 3, 6], 10)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("is_plan", [False, True])
def test_donation(is_plan):
    kept = []

    def step(state):
        if is_plan:
            jax.debug.callback(kept.append, state)
        return state + 1

    state, update = double(X), jax.jit(step, donate_argnums=0)
    for _ in range(3):
        state = update(state)
    jax.effects_barrier()
    close(state, X * 2 + 3)
    assert [np.asarray(each)[0, 0] for each in kept] == ([4, 5, 6] if is_plan else [])


def test_a_chain_of_programs_that_alternates_devices():
    """Where programs are placed by their speed, JAX's own dispatch moves their uncommitted arguments."""
    x = X
    for device in [GPU, CPU] * 3:
        with jax.default_device(device):
            x = double(x)
    close(x, X * 64)


def test_placement_by_speed_as_on_a_mac(monkeypatch):
    monkeypatch.setattr(hardware, "is_stand_in", lambda device: False)
    with metalsafe.configure(placement="auto", guard="remember"):
        step, x = jax.jit(lambda x: x @ X / 4 + 1), X
        for device in [GPU, CPU] * 12:
            expected = np.asarray(x) @ X / 4 + 1
            x = step(put(np.asarray(x), device))
            close(x, expected)


def test_threads_compile_and_run_at_once():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: jax.jit(lambda x: x * n + n)(X), range(3, 6)))
    for n, result in enumerate(results, 3):
        close(result, X * n + n)


def test_an_interrupt_is_caught():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    double(X)
    try:
        for attempt in range(10):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.01 + attempt / 500, 0.5)  # again, if a finalizer swallows it
                while True:
                    double(X).block_until_ready()
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    close(double(X), X * 2)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, capsys, monkeypatch):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    assert sorted(each.stem for each in path.parent.glob("*.py")) == list(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [os.fspath(path)])
    runpy.run_path(os.fspath(path), run_name="__main__")
    jax.effects_barrier()
    assert capsys.readouterr().out == EXAMPLES[name]


def test_the_probe_finds_a_wrong_value_and_survives_a_crash():
    """The emulator has been told that `sin` is wrong, and that `atan2` aborts."""
    with metalsafe.configure(guard="probe", fallback="warn"):
        with pytest.warns(metalsafe.FallbackWarning, match="sin"):
            close(jax.jit(lambda x: lax.sin(x))(X), np.sin(X))
        with pytest.warns(metalsafe.FallbackWarning, match="atan2"):
            close(jax.jit(lambda x, y: lax.atan2(x, y))(X, X + 1), np.arctan2(X, X + 1))


def test_core_the_default_settings_and_a_restart():
    with metalsafe.configure(placement="auto", guard="remember"):
        close(jax.jit(lambda x: jnp.log(x == 1) > -1)(X), X == 1)
        jax.extend.backend.clear_backends()
        close(double(X), X * 2)
