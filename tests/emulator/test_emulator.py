"""The emulated jax-metal: the real compiler's verdicts, the model of macOS, and the build."""

import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator
from support.forms import shaped

from metalsafe.emulator import EmulatorError, build, check, compiler, device, hazards, mps, settings

pytestmark = needs_emulator

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(build, "PLUGIN", tmp_path / "cache" / "plugin.dylib")
    return tmp_path / "cache"


def test_an_accepted_program_computes_the_same_values():
    verdict = check(lambda x: jnp.sin(x) @ x.T, X)
    assert verdict.accepted
    assert '"mps.matmul"' in verdict.module
    np.testing.assert_allclose(mps.run(verdict.module, X)[0], np.sin(X) @ X.T, rtol=1e-5)


def test_a_rejection_has_the_plugins_own_message():
    verdict = check(lax.population_count, np.arange(3, dtype=np.int32))
    assert verdict.status == "rejected"
    assert "failed to legalize operation 'mhlo.popcnt'" in verdict.message


def test_the_gpus_reported_faults_can_be_switched_off():
    values = np.array([2**24 + 1, 0], np.int32)
    module = check(jnp.sort, values).module
    assert mps.run(module, values)[0].tolist() == [0, 2**24]
    assert mps.run(module, values, faults=False)[0].tolist() == [0, 2**24 + 1]


def test_an_undefined_value_is_poison():
    x, y = np.array([6, 6], np.int32), np.array([3, 0], np.int32)
    assert mps.run(check(lax.div, x, y).module, x, y)[0].tolist() == [2, 0x5A5A5A5A]


def test_a_scan_over_xs_crashes_only_before_macos_15():
    module = check(lambda xs: lax.scan(lambda total, x: (total + x, None), xs[0], xs)[0], X).module
    assert "jax#20750" in hazards.find(module, 14)[0]
    assert hazards.find(module, 15) == []


@pytest.mark.parametrize(
    ("x", "y", "chips"),
    [
        (shaped(16, 32_767), shaped(32_767, 16), [None, 1, 2]),
        (shaped(16, 32_766), shaped(32_766, 16), []),
        (shaped(15, 32_767), shaped(32_767, 16), []),
        (shaped(2, 3, 4, dtype=np.float16), shaped(2, 4, 3, dtype=np.float16), [None, 5]),
    ],
)
def test_a_products_defects_depend_on_the_chip(x, y, chips):
    module = check(jnp.matmul, x, y).module
    assert [chip for chip in (None, 1, 2, 3, 4, 5) if hazards.find(module, 15, chip)] == chips


def test_set_integers_are_rounded_and_added_ones_are_not():
    x, large = np.zeros(2, np.int32), np.int32(2**24 + 1)
    module = check(lambda x, u: (x.at[1].set(u), x.at[1].add(u)), x, large).module
    assert [result[1] for result in mps.run(module, x, large)] == [2**24, 2**24 + 1]


def test_argmax_skips_nan_and_a_cast_saturates():
    x = np.array([128, np.nan, 300, -1e9], np.float32)
    position, cast = mps.run(check(lambda x: (x.argmax(), x.astype(np.int8)), x).module, x)
    assert (position, cast.tolist()) == (2, [127, 0x5A, 127, -128])


def test_the_stand_in_is_the_default_and_records_its_programs():
    def doubled_product(x):
        return 2 * x @ x.T

    assert jax.default_backend() == device.NAME
    np.testing.assert_array_equal(jax.jit(doubled_product)(X), 2 * X @ X.T)
    program = device.compilations[-1]
    assert (program.platform, program.name, program.has_arguments) == ("METAL", "jit_doubled_product", True)
    assert program.flops > 0
    assert '"mps.matmul"' in program.mps


@pytest.mark.parametrize(
    ("function", "argument", "error", "text"),
    [
        (lax.population_count, np.int32(3), jax.errors.JaxRuntimeError, "failed to legalize"),
        (lambda x: jnp.log(x == 1), X, device.MacWouldCrash, "jax#25935"),
        (lambda x: jnp.concatenate([x, x + 1]), X[:0], device.MacWouldCrash, "no elements"),
    ],
)
def test_the_stand_in_fails_as_a_mac_does(function, argument, error, text):
    with pytest.raises(error, match=text):
        jax.jit(function, keep_unused=True)(argument)


def test_analyses_are_withheld_from_the_stand_in_alone():
    with pytest.raises(device.MacWouldCrash):
        jax.jit(jnp.negative).lower(X).compile().runtime_executable().get_compiled_memory_stats()
    on_cpu = jax.device_put(X, jax.devices("cpu")[0])
    assert (
        jax.jit(jnp.negative)
        .lower(on_cpu)
        .compile()
        .runtime_executable()
        .get_compiled_memory_stats()
        .argument_size_in_bytes
        == X.nbytes
    )


def test_installing_again_changes_nothing_or_is_an_error():
    device.install(**device.installed.options)
    with pytest.raises(RuntimeError, match="already has a GPU"):
        device.install(macos=14)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"depth": "deep"}, "values, compile, nothing"),
        ({"plugin": "cuda"}, "jax-metal, jax-mps"),
        ({"macos": 14.4}, "major version"),
        ({"macos": 13}, "14 or later"),
        ({"faults": {"mps.sin": "explode"}}, "reject, abort"),
        ({"faults": {"sin": "abort"}}, "such as mps.sin"),
        ({"faults": {"mps.sin": "abort"}, "plugin": "jax-mps"}, "such as stablehlo.sine"),
        ({"faults": {"mps.sin": "wrong"}, "depth": "compile"}, "never fire"),
    ],
)
def test_a_bad_option_lists_the_good_ones(options, text):
    with pytest.raises(ValueError, match=text):
        device.install(**options)


def test_children_inherit_the_stand_in_and_no_other_module():
    added = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if "emulator" in path]
    assert [os.listdir(path) for path in added] == [["jax_plugins"]]
    code = "import jax, platform; print(jax.default_backend(), platform.mac_ver()[0])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "METAL 15.5\n"
    assert settings.inherited() == device.installed


def test_verdicts_are_kept_and_a_damaged_one_is_replaced(empty_cache, monkeypatch):
    answers = [compiler.Verdict("rejected", "second", ""), compiler.Verdict("rejected", "first", "")]
    monkeypatch.setattr(compiler, "compile_bytes", lambda artifact: answers.pop())
    assert [check(jnp.abs, X).message for _ in range(2)] == ["first", "first"]
    (kept,) = empty_cache.glob("verdicts/*/*")
    kept.write_text('{"status": "acc')
    assert check(jnp.abs, X).message == "second"


def test_a_host_that_has_ended_is_started_again():
    assert compiler.compile_bytes(b"not a module").status == "rejected"
    host = compiler._servers[os.getpid()]
    host.send_signal(signal.SIGKILL)
    host.wait()
    assert compiler.compile_bytes(b"not a module").status == "rejected"


def test_a_missing_tool_comes_with_its_command(empty_cache, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(EmulatorError, match="apt-get install"):
        build.host_command()


def test_a_failed_build_leaves_nothing_behind(empty_cache, monkeypatch, tmp_path):
    half_done = tmp_path / "cc"
    half_done.write_text('#!/bin/sh\nfor last; do :; done\necho half > "$last"\necho "out of space" >&2\nexit 1\n')
    half_done.chmod(0o755)
    monkeypatch.setattr(build, "_COMPILER", str(half_done))
    build.write(empty_cache / "plugin.dylib", b"")
    with pytest.raises(EmulatorError, match="out of space"):
        build.host_command()
    assert sorted(os.listdir(empty_cache)) == ["lock", "plugin.dylib"]


def test_only_the_published_wheel_is_used(empty_cache, monkeypatch):
    def download(purpose, command):
        with open(os.path.join(command[command.index("-d") + 1], "jax_metal.whl"), "w") as wheel:
            wheel.write("something else")

    monkeypatch.setattr(build, "run", download)
    with pytest.raises(EmulatorError, match="checksum"):
        build.host_command()
    assert os.listdir(empty_cache) == ["lock"]
