"""A script for a bug report is named only if it shows the bug, and holds nothing of the user's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forks import Forked
from support.children import needs_emulator

from metalsafe.backend.target import target_for
from metalsafe.dispatch import pipeline
from metalsafe.guard import reproducer
from metalsafe.guard.child import Symptom
from metalsafe.system.plugins import JAX_METAL

pytestmark = pytest.mark.engine
# Each is a real defect of the plugin, which shows only on some values once its rule is switched off.
REAL = {
    "gather_integer_bits": "lambda i: (i + 2)[i % 3], np.array([16777317, 5, 1073741831], np.int32)",
    "keep_nan_in_reduction": "lambda x: x.max(), np.array([0.123456, np.nan, 3], np.float32)",
    "expm1_by_series": "jnp.expm1, np.array([0.123456e-7, 3e-8], np.float32)",
    "saturate_cast": "lambda x: x.astype(np.int32), np.array([0.123456e12, np.nan, -1e12], np.float32)",
}


@needs_emulator
@pytest.mark.slow
def test_the_scripts_for_real_wrong_values_show_them(tmp_path):
    code = "import jax, jax.numpy as jnp, numpy as np\n"
    code += "def call(function, x): jax.jit(function)(x)\n" + "".join(f"call({case})\n" for case in REAL.values())
    variables = {"METALSAFE_PLACEMENT": "gpu", "METALSAFE_DISABLE": ",".join(REAL)}
    done = Forked(tmp_path, code, **variables).wait()
    scripts = list(tmp_path.glob("store/**/reproducers/*.py"))
    assert len(scripts) == len(REAL), done.stderr
    for script in scripts:
        text = script.read_text()
        assert str(script) in done.stderr
        assert not any(private in text for private in ("123456", "16777317", "1073741831", str(tmp_path)))
        shown = Forked(tmp_path, text, plain=True).wait()
        assert shown.returncode == 1 and "AssertionError" in shown.stderr and "did not show" not in shown.stdout


@needs_emulator
@pytest.mark.slow
def test_a_script_that_shows_nothing_is_not_named(tmp_path):
    """The refusal is this process's alone, so the child does not meet it."""
    code = """
        import jax, jax.numpy as jnp
        from metalsafe.emulator import invented

        invented.met_in = lambda program, _: {"mps.sin": "reject"} if '"mps.sin"' in program else {}
        print(jax.jit(lambda x: jnp.sin(x) + 2)(0.0))
    """
    done = Forked(tmp_path, code, METALSAFE_PLACEMENT="gpu").wait()
    assert done.stdout == "2.0\n" and "refused it" in done.stderr, done.stderr
    assert "bug report" not in done.stderr and not list(tmp_path.glob("store/**/*.py"))


def loaded(function, *arguments, **options):
    block, _ = pipeline.read(jax.make_jaxpr(function)(*arguments), JAX_METAL.platform)
    script = reproducer.Script(block.ops, Symptom.CRASHED, target_for(JAX_METAL.platform, None), **options)
    names = {"__name__": "script"}
    exec(script.text([], 0), names)
    return script, names


@pytest.mark.parametrize("keeps_constants", [False, True])
def test_a_script_holds_loops_branches_and_parameters(keeps_constants):
    def function(x, i):
        def step(c, row):
            return jax.lax.cond(row[0] > 1, lambda: c.at[i].add(row[i] * 7.25), lambda: jnp.sort(c)), c.argmax()

        return jax.lax.scan(step, x[0] @ x, x.astype(jnp.bfloat16).astype(np.float32))

    arguments = np.ones((3, 3), np.float32), np.array([0, 1], np.int32)
    script, names = loaded(function, *arguments, keeps_constants=keeps_constants)
    assert "7.25" not in script.definitions
    assert (len(script.program.inputs) == 2) == keeps_constants
    names["compare"](jax.devices("cpu")[0], ["tame"] * len(script.program.inputs), 0)


def test_a_script_finds_a_primitive_that_lax_does_not_name():
    assert loaded(jnp.negative, 1.0)[1]["primitive"]("threefry2x32").name == "threefry2x32"


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "bfloat16", "float32", "complex64"])
def test_every_kind_of_input_can_be_invented_for_every_type(dtype):
    invented, random = loaded(jnp.negative, 1.0)[1]["invented"], np.random.default_rng(0)
    for kind in ("tame", *reproducer._KINDS):
        for shape in ((), (2, 3)):
            assert np.asarray(invented(random, kind, shape, jnp.dtype(dtype))).astype(jnp.dtype(dtype)).shape == shape
