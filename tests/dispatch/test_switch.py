"""`METALSAFE=1` and `enable`: all of JAX, with no change to the script."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import ON_A_MAC, needs_emulator, python, run_on_gpu, write_script
from support.compare import CPU, GPU, assert_equal

import metalsafe
from metalsafe.compat.names import enable_x64
from metalsafe.dispatch import routing
from metalsafe.rewrites.samples import floats
from metalsafe.system.installation import needs_bridge

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
BITS = np.array([[7, 1, 255]], np.int32)  # the bare plugin refuses to count them


def test_eager_operations_loops_pmap_and_aot(everywhere):
    expected = np.array([[3, 1, 8]], np.int32)
    mapped = jax.pmap(lambda x: lax.psum(lax.population_count(x), "i") + lax.axis_index("i"), "i")
    for _ in range(3):  # the later calls take JAX's fast paths
        assert_equal(lax.population_count(BITS), expected)
        assert_equal(lax.map(lax.population_count, BITS), expected)
        assert_equal(lax.while_loop(lambda x: x.max() > 8, lax.population_count, BITS), expected)
        assert_equal(mapped(BITS), expected)
    assert_equal(mapped.lower(BITS).compile()(BITS), expected)
    assert_equal(jax.jit(lax.population_count).lower(BITS).compile()(BITS), expected)
    with jax.disable_jit():
        assert_equal(jnp.bitwise_count(BITS), expected.astype(np.uint8))


def test_pmap_with_axes_keys_and_a_plan(everywhere):
    def function(x, shared, key):
        return jnp.linalg.eigvalsh(x + shared), jax.random.fold_in(key, 1)

    def run(device):
        with jax.default_device(device):
            keys = jax.random.split(jax.random.key(0), 1)
            return jax.pmap(function, in_axes=(2, None, 0), out_axes=(1, 0), devices=[device])(
                floats(3, 3, 1), 1.0, keys
            )

    assert_equal(run(GPU), run(CPU))


@pytest.mark.skipif(ON_A_MAC, reason="only jax-metal is known to refuse this")
def test_the_switch_is_reversible():
    count = jax.jit(lambda x: lax.population_count(x))
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError):
            count(BITS)
        metalsafe.enable()
        try:
            assert count(BITS).tolist() == [[3, 1, 8]]
        finally:
            metalsafe.disable()


@pytest.mark.parametrize("placement", ["auto", "gpu"])
def test_complex_and_float64_arrays_across_eager_calls(everywhere, placement):
    with metalsafe.configure(placement=placement):
        for _ in range(3):
            x = jnp.asarray(floats(4))
            z = jnp.asarray(np.array([1 + 2j, 3, 4j, -1], np.complex64)) * jnp.fft.fft(x) + 1j
            assert (z.devices(), z.real.devices(), jnp.zeros_like(z, np.float32).devices()) == ({CPU}, {GPU}, {GPU})
            np.testing.assert_allclose(z, np.array([1 + 2j, 3, 4j, -1]) * np.fft.fft(floats(4)) + 1j, rtol=1e-5)
            with enable_x64(True):
                wide = jnp.asarray(np.full(4, 1 + 1e-12)) * x + jax.device_put(x, GPU) - 2 * x
                assert (wide.dtype, wide.devices()) == (np.float64, {CPU})
                signs = wide > 0  # where speed decides, it stays where it was made, and is free to move
                assert (signs.devices(), signs._committed) == ({GPU} if placement == "gpu" else {CPU}, False)
                np.testing.assert_allclose(wide, 1e-12 * floats(4), rtol=1e-3)
            assert (jax.device_put(x, CPU) + 1).devices() == {CPU}


def test_where_speed_decides_small_data_starts_on_the_cpu(everywhere):
    with metalsafe.configure(placement="fastest"):
        small, large = jax.device_put(floats(8)), jax.device_put(np.zeros(1 << 19, np.float32))
        assert (small.devices(), small._committed, large.devices()) == ({CPU}, False, {GPU})


@pytest.mark.parametrize("first", ["enable()", "stats()", "Report"])
def test_metalsafe_may_be_the_one_that_imports_jax(tmp_path, first):
    code = f"import metalsafe, sys; metalsafe.{first}; print(sys.modules['metalsafe.dispatch.hook']._enabled)"
    run = python("-c", code, cwd=tmp_path, METALSAFE="1", METALSAFE_REPORT="stderr")
    assert run.stdout == "True\n", run.stderr


def test_unset_or_zero_it_imports_nothing(tmp_path):
    code = "import sys, jax; print(sorted(name for name in sys.modules if name.lstrip('_').startswith('metalsafe')))"
    if not needs_bridge():  # which must be there before any library computes
        assert python("-c", code, cwd=tmp_path).stdout == "[]\n"
    assert python("-c", code, cwd=tmp_path, METALSAFE="0").stdout == "[]\n"


def test_it_imports_no_jax_and_starts_no_backend_by_itself(tmp_path):
    code = """if True:
        import importlib.util, os, sys
        importlib.util.find_spec("jax")
        print("jax" in sys.modules, "metalsafe" in sys.modules)
        import jax.numpy
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        print(len(jax.devices("cpu")), sys.modules["metalsafe.dispatch.hook"]._enabled)
    """
    run = python("-c", code, cwd=tmp_path, METALSAFE="1")
    assert run.stdout == "False False\n3 True\n", run.stderr


@needs_emulator
def test_without_an_apple_gpu_the_engine_is_not_even_loaded(tmp_path):
    code = f"import sys, jax.numpy as jnp; print(jnp.arange(3).sum(), {routing.__name__!r} in sys.modules)"
    assert python("-c", code, cwd=tmp_path, METALSAFE="1").stdout == "3 False\n"
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"METALSAFE": "2"}, "use 1 for on or 0 for off"),
        ({"METALSAFE": "1", "METALSAFE_GUARD": "on"}, "remember, probe or off"),
    ],
)
def test_a_bad_value_stops_the_script_with_the_good_ones(tmp_path, variables, message):
    run = python("-c", "import jax", cwd=tmp_path, **variables)
    assert run.returncode == 1
    assert message in run.stderr.splitlines()[-1]


def test_child_processes(tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, subprocess, sys

        def count(number):
            import jax
            return int(jax.lax.population_count(number)), jax.default_backend() != "cpu"

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(count, [7]), flush=True)
            subprocess.run([sys.executable, "-c", "import script; print(script.count(255))"])
        """,
    )
    run = run_on_gpu(script, cwd=tmp_path)
    assert run.stdout == "[(3, True)]\n(8, True)\n", run.stderr


def test_the_cpu_is_added_to_jax_platforms(tmp_path):
    script = write_script(tmp_path, "import jax.numpy as jnp; print(jnp.linalg.eigvalsh(jnp.eye(2)))")
    run = run_on_gpu(script, cwd=tmp_path, JAX_PLATFORMS=GPU.platform)
    assert run.stdout == "[1. 1.]\n", run.stderr


@pytest.mark.parametrize(
    "start", ["import jax", "import metalsafe, jax", "import jax, metalsafe; jax.jit = metalsafe.jit"]
)
def test_a_plugin_that_cannot_work_gives_one_message_and_the_cpu(tmp_path, start):
    (tmp_path / "jax_metal-0.0.7.dist-info").mkdir()
    (tmp_path / "jax_metal-0.0.7.dist-info" / "METADATA").write_text("Name: jax-metal\nVersion: 0.0.7\n")
    script = write_script(
        tmp_path,
        f"{start}\nx = jax.jit(lambda x: x.at[:, 0].set(2) @ x[0])(jax.numpy.eye(2))\nprint(x, x.device.platform)",
    )
    run = run_on_gpu(script, *(["--plain"] if "metalsafe" in start else []), cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert run.stdout == "[2. 2.] cpu\n", run.stderr
    assert run.stderr.count("jax-metal 0.0.7 is too old") == 1
    assert "jax-metal==0.1.1" in run.stderr


def test_a_jax_that_has_moved_a_private_name_gives_one_message_and_the_cpu(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax
        del jax._src.stages.CompiledCallParams
        import metalsafe
        metalsafe.enable()
        x = metalsafe.jit(jax.lax.population_count)(7) + metalsafe.scan(lambda c, _: (c + 1, c), 0, length=2)[0]
        print(x, x.device.platform)
        """,
    )
    run = run_on_gpu(script, "--plain", cwd=tmp_path)
    assert run.stdout == "5 cpu\n", run.stderr
    assert run.stderr.count("this JAX has moved jax._src.stages.CompiledCallParams") == 1


def test_jax_metals_client_outlives_clear_backends(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, jax.extend.backend, jax.numpy as jnp
        gpu, work = jax.devices()[0], lambda: jnp.linalg.eigvalsh(jnp.eye(2) * 2).tolist()
        first = work()
        jax.extend.backend.clear_backends()
        print(first, work(), jax.devices()[0] is gpu)
        """,
    )
    run = run_on_gpu(script, cwd=tmp_path)
    assert run.stdout == "[2.0, 2.0] [2.0, 2.0] True\n", run.stderr


@needs_emulator
@pytest.mark.parametrize("use", ["jit(abs)", "scan(lambda c, _: (c, c), 0, length=1)", "enable()"])
def test_any_interface_covers_all_of_jax_and_spawned_children(tmp_path, use):
    script = write_script(
        tmp_path,
        f"""
        import multiprocessing, jax

        def count(number):
            print(jax.lax.population_count(number), jax.default_backend(), flush=True)

        if __name__ == "__main__":
            import metalsafe
            metalsafe.{use}
            count(7)
            if {use == "jit(abs)"}:
                child = multiprocessing.get_context("spawn").Process(target=count, args=(255,))
                child.start(), child.join()
        """,
    )
    run = python("-m", "metalsafe.emulator", script, cwd=tmp_path)
    assert run.stdout == "3 METAL\n" + "8 METAL\n" * (use == "jit(abs)"), run.stderr


@needs_emulator
def test_the_decorator_does_not_undo_disable():
    assert metalsafe.jit(lambda x: lax.population_count(x))(BITS).tolist() == [[3, 1, 8]]
    with pytest.raises(jax.errors.JaxRuntimeError):
        lax.population_count(BITS)
