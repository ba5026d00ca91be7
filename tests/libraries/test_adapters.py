"""Libraries that ask for the platform's name give what they give on the CPU. Each test needs its real library."""

import contextlib
import importlib.util
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.children import python
from support.compare import CPU, GPU

import metalsafe
from metalsafe.compat.adapters import ADAPTERS

pytestmark = [pytest.mark.on_gpu, pytest.mark.usefixtures("everywhere")]


@contextlib.contextmanager
def without_a_gpu():
    """What a library sees and does on a machine that has only the CPU."""
    metalsafe.disable()
    try:
        with jax.default_device(CPU), mock.patch.object(jax, "default_backend", lambda: "cpu"):
            yield
    finally:
        metalsafe.enable()


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    return pytest.importorskip("keras")


@pytest.mark.parametrize("package", ["numpyro", "mujoco", "keras", "chex", "orbax", "scico"])
def test_a_library_that_is_the_first_to_import_jax_is_adapted(package, tmp_path):
    """This is also the tripwire for a release that has moved a target."""
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    script = """if True:
        import importlib, importlib.util, operator, sys
        for target in sys.argv[1:]:
            module, _, path = target.partition(":")
            try:
                found = operator.attrgetter(path.replace(" ", "."))(importlib.import_module(module))
            except ModuleNotFoundError:
                continue
            print(path, found.__code__.co_name)
    """
    targets = [adapter.target for adapter in ADAPTERS if adapter.target.startswith(package)]
    variables = {"METALSAFE": "1", "KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    run = python("-c", script, *targets, cwd=tmp_path, **variables)
    assert set(run.stdout.splitlines()) >= {f"{target.partition(':')[2]} adapted" for target in targets}, run.stderr


def test_a_numpyro_plate_draws_the_cpus_minibatch():
    numpyro = pytest.importorskip("numpyro")

    def rows():
        with numpyro.handlers.seed(rng_seed=3), numpyro.plate("data", 50, subsample_size=6) as chosen:
            return chosen.tolist()

    with without_a_gpu():
        expected = rows()
    assert rows() == expected
    assert jax.default_backend() == GPU.platform


def test_mjx_steps_a_model_on_the_gpu():
    mujoco, mjx = pytest.importorskip("mujoco"), pytest.importorskip("mujoco.mjx")
    xml = '<mujoco><worldbody><body><joint type="slide"/><geom size=".1"/></body></worldbody></mujoco>'
    ball = mujoco.MjModel.from_xml_string(xml)
    expected = mujoco.MjData(ball)
    model, data = mjx.put_model(ball), mjx.put_data(ball, expected)
    assert data.qpos.devices() == mjx.make_data(ball, device=GPU).qpos.devices() == {GPU}
    mujoco.mj_step(ball, expected)
    np.testing.assert_allclose(jax.jit(mjx.step)(model, data).qvel, expected.qvel, rtol=1e-5)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_keras_orders_the_two_zeros_as_on_the_cpu(keras, name):
    zeros, pick = np.array([[-0.0, 0.0], [0.0, -0.0]], np.float32), getattr(keras.ops, name)
    with without_a_gpu():
        expected = pick(zeros, axis=1).tolist()
    assert sorted(expected) == [0, 1]
    assert pick(zeros, axis=1).tolist() == jax.jit(lambda x: pick(x, axis=1))(zeros).tolist() == expected


def test_keras_finds_each_device_by_name(keras):
    (listed,) = keras.distribution.list_devices()
    for name, device in {listed: GPU, "gpu:0": GPU, "GPU": GPU, GPU: GPU, "cpu:0": CPU}.items():
        with keras.device(name):
            assert jax.config.jax_default_device == device
    with pytest.raises(ValueError, match="Device not found"):
        keras.device("gpu:1")


def test_tensorflow_runs_what_keras_exports(keras, tmp_path):
    tensorflow = pytest.importorskip("tensorflow")
    model, x = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), np.ones((4, 3), np.float32)
    expected = model(x)
    model.export(str(tmp_path / "model"), verbose=False)
    loaded = tensorflow.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-5)


def test_chex_counts_each_kind_of_device():
    chex = pytest.importorskip("chex")
    chex.assert_devices_available(1, jax.default_backend())
    chex.assert_devices_available(jax.device_count("cpu"), "cpu")
    chex.assert_gpu_available()
    with pytest.raises(AssertionError, match="No GPU"):
        chex.assert_gpu_available(backend="cpu")
    with pytest.raises(AssertionError, match="No TPU"):
        chex.assert_tpu_available()


def test_orbax_learns_the_machines_memory():
    multislice = pytest.importorskip("orbax.checkpoint._src.multihost.multislice")
    assert multislice.get_device_memory() == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def test_scico_projects_with_astra():
    transform = pytest.importorskip("scico.linop.xray.astra").XRayTransform2D
    geometry, image = ((8, 8), 12, 1.0, np.linspace(0, 3, 4)), jnp.arange(64.0).reshape(8, 8)
    np.testing.assert_array_equal(transform(*geometry)(image), transform(*geometry, device="cpu")(image))
