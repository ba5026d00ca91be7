"""The maintained plugins, each on a stand-in that has the refusals and wrong values that are known of it."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from support.children import metalsafe_command, needs_emulator, python, run_on_gpu, write_script
from support.stand_ins import NEWEST, each_plugin, needs_wheel

from metalsafe.compat.names import enable_x64
from metalsafe.emulator import wheels
from metalsafe.rewrites import support
from metalsafe.rewrites.rules.library import RULES
from metalsafe.system import installation
from metalsafe.system.plugins import PLUGINS

pytestmark = [pytest.mark.plugins, needs_emulator]
PROGRAMS = Path(__file__).with_name("plugin_programs.py")
ON_BITS = "keep_subnormals_on_bits"
SMALL_TYPES = {"float8": {"float8_in_float32", ON_BITS}, "int4": {"small_integers_in_bytes"}}
NO_LOWERING = {"float64", "eig", "hessenberg", "schur_in_scan", "pivoted_qr"}
# For each plugin: the programs that need the CPU, and the rules that fire on the others.
EXPECTED = {
    "jax-mps": (
        {*NO_LOWERING, "svd_subset", "complete_qr", "reflectors", "complex_solve"},
        {
            **SMALL_TYPES,
            "sound": {"solve_by_substitution", "find_first_nan", "dot_of_bytes"},
            "int8_dot": {"product_in_one_type", "dot_of_bytes"},
            "complex_sort": {"add_infinite_parts", ON_BITS},
            "cholesky_in_cond": {"cholesky_by_panels"},
            "solve_in_loop": {"solve_by_substitution"},
            "approximate_top": {"exact_top_k"},
            "apply": {"apply_in_rounds", "neutralize_dropped_updates", "drop_into_spare_rows"},
            "bitwise": {"fold_bits"},
            "custom_reduction": {"fold_elementwise"},
            "custom_window": {"fold_shifted_slices"},
            "cumlogsumexp": {"accumulate_by_shifts"},
        },
    ),
    "metaljax": ({"float64", "pivoted_qr"}, {"pivoted_qr": {ON_BITS}}),
    "jax-graft": (
        {*NO_LOWERING, "wide_scatter"},
        {"int4": SMALL_TYPES["int4"], "int8_dot": {"product_in_one_type"}},
    ),
    "applejax": (
        {*NO_LOWERING - {"eig"}, "complex_sort", "qr_in_loop", "cholesky_in_cond", "complex_solve", "upper_eigh"},
        {
            **SMALL_TYPES,
            "sound": {"lu_by_panels", "leave_out_empty_operands", "find_first_nan", "dot_of_bytes"},
            "empty": {"leave_out_empty_operands"},
            "eig": {"keep_nan_in_reduction"},
            "cumlogsumexp": {"accumulate_by_shifts", "extremum_by_select"},
            "int8_dot": {"product_in_one_type", "dot_of_bytes"},
            "cholesky_in_cond": {ON_BITS},
            "pivoted_qr": {ON_BITS},
            "schur_in_scan": {"sort_by_canonical_key"},
            "complex_solve": {"clamp_indices"},
        },
    ),
}


CUSTOM_CALLS = {
    "jax-mps": """
        mps.qr mps.svd mps.eigh mps.threefry2x32 mhlo.sinh mhlo.atan mhlo.erf mhlo.erf_inv mps.gelu mps.gelu_bwd
        mps.sdpa mps.sdpa_bwd mps.sdpa_causal mps.sdpa_causal_bwd mps.rope mps.rope_bwd mps.rms_norm mps.rms_norm_bwd
        mps.layer_norm mps.layer_norm_bwd mps.quantize mps.dequantize mps.quantized_matmul
    """,
    "metaljax": """
        Qr ProductOfElementaryHouseholderReflectors metaljax_eigh metaljax_svd metaljax_eig metaljax_schur
        metaljax_hessenberg metaljax_tridiagonal metaljax_triangular_solve metaljax_tridiagonal_solve
    """,
    "jax-graft": """
        metal$fft metal$lapack_getrf metal$lapack_geqrf metal$lapack_orgqr metal$lapack_syevd metal$lapack_gesdd
        metal$lapack_gesdd_novec metal$lapack_gtsv
    """,
    "applejax": "Qr ProductOfElementaryHouseholderReflectors mps_syevd mps_sgesdd mps_sgeev mps_sgees",
}


@each_plugin
def test_gaps_are_repaired_or_avoided_and_nothing_else_is_touched(tmp_path, plugin):
    run = run_on_gpu(PROGRAMS, f"--plugin={plugin}", cwd=tmp_path, METALSAFE_GUARD="off", METALSAFE_PLACEMENT="gpu")
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert {row["plugin"] for row in found.values()} == {plugin}
    on_cpu = {name for name, row in found.items() if row["fallbacks"]}
    assert (on_cpu, {name: set(row["rules"]) for name, row in found.items() if row["rules"]}) == EXPECTED[plugin]


@each_plugin
def test_without_a_gap_the_plugin_gets_the_same_custom_calls_as_without_metalsafe(tmp_path, plugin):
    script = Path(__file__).with_name("native_programs.py")
    run = python(
        "-m", "metalsafe.emulator", f"--plugin={plugin}", script, plugin, cwd=tmp_path, METALSAFE_PLACEMENT="gpu"
    )
    assert run.returncode == 0, run.stderr
    assert set(json.loads(run.stdout)) == set(CUSTOM_CALLS[plugin].split())


# For each program of wrong_value_programs.py that a bare plugin gets wrong: the rule that cures it, or the CPU.
SUBNORMALS = dict.fromkeys(["spacing", "subnormal signs", "subnormal cast", "subnormal argument"], ON_BITS)
NANS = {"total order": "compare_bits", "argmax": "find_first_nan", "cummax": "accumulate_by_shifts"}
JAX_MPS = {
    **SUBNORMALS,
    **NANS,
    **dict.fromkeys(["dropped in vmap", "dropped maximum", "dropped window"], "neutralize_dropped_updates"),
    **dict.fromkeys(["padded segments", "descending sort"], "neutralize_dropped_updates"),
    **dict.fromkeys(["remainder", "round", "complex pole"], "CPU"),
    "dropped set": "drop_into_spare_rows",
    "reversed updates": "copy_before_scatter",
    "integer product": "dot_of_bytes",
    "quotient": "divide_by_modular_inverse",
    "wider product": "product_in_one_type",
    "failed cholesky": "cholesky_by_panels",
    "singular solve": "solve_by_substitution",
    "no pivots": "tridiagonal_with_pivots",
    "infinite part": "add_infinite_parts",
    "unsigned shift": "shift_as_signed",
    "top_k": "top_k_by_sort",
    "sign": "pass_nan_through",
}
WRONG_VALUES = {
    "jax-mps": JAX_MPS,
    "jax-mps==0.10.10": {
        **JAX_MPS,
        **dict.fromkeys(["reversed", "reversed updates"], "reverse_by_gather"),
        "further keys": "sort_once_per_key",
    },
    "metaljax": {**SUBNORMALS, "complex pole": "CPU"},
    "jax-graft": {"subnormal cast": ON_BITS, "subnormal argument": ON_BITS, "round trip": "barrier_between_casts"},
    "applejax": {
        **NANS,
        **dict.fromkeys(["spacing", "subnormal signs"], ON_BITS),
        "integer product": "dot_of_bytes",
        "maximum": "keep_nan_in_reduction",
    },
}


# The earlier release's faults lie in its library, so its stand-in has them on a JAX that its wheel refuses.
@pytest.mark.parametrize("plugin", [*NEWEST, pytest.param("jax-mps==0.10.10", marks=needs_wheel("jax-mps"))])
def test_each_wrong_value_shows_on_the_bare_plugin_and_is_cured(tmp_path, plugin):
    script, settings = Path(__file__).with_name("wrong_value_programs.py"), {"METALSAFE_PLACEMENT": "gpu"}
    options = "-m", "metalsafe.emulator", f"--plugin={plugin}"
    run = python(*options, script, plugin, cwd=tmp_path, METALSAFE_GUARD="off", **settings)
    assert run.returncode == 0, run.stderr
    found, expected = json.loads(run.stdout), WRONG_VALUES[plugin]
    assert set(found["wrong"]) == set(expected)
    assert not {name for name, cure in expected.items() if cure not in found["cures"][name].split()}
    assert ("reversed" in found["cures"]) == ("reversed" in expected)


@needs_wheel("jax-mps")
@pytest.mark.parametrize("order", ["metalsafe first", "plugin first"])
def test_jax_mps_changes_no_function_and_no_precision(tmp_path, order):
    script = Path(__file__).with_name("replaced_functions.py")
    run = python(script, order, cwd=tmp_path, METALSAFE_GUARD="off", METALSAFE_PLACEMENT="gpu")
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == ["product", "on", "GPU" if order == "metalsafe first" else "CPU"]


@pytest.mark.parametrize(
    ("plugin", "version", "listed"),
    [
        ("jax-mps", "0.11.1", "scatter_reads_reversed"),
        ("jax-mps", "0.10.11", "scatter_reads_reversed"),
        ("jax-mps", "0.10.10", "reversal_misread"),
        ("metaljax", "0.11.8", "subnormals_flushed"),
        ("jax-mps", "0.9.13", None),
        ("metaljax", "0.11.7", None),
        ("jax-metallib", "0.10.1.0", None),
    ],
)
def test_a_release_gets_its_own_list_or_no_work(monkeypatch, plugin, version, listed):
    monkeypatch.setattr(installation, "installed", {plugin: version}.get)
    entry = support.support_for.__wrapped__(PLUGINS[plugin].platform)
    assert entry.plugin.distribution == plugin
    assert listed in entry.defects if listed else entry.unusable


@needs_wheel("jax-mps")
def test_a_plugin_that_is_not_used_gets_no_program_and_the_user_is_told(tmp_path):
    (tmp_path / "jax_metallib-0.10.1.0.dist-info").mkdir()
    (tmp_path / "jax_metallib-0.10.1.0.dist-info" / "METADATA").write_text("Name: jax-metallib\nVersion: 0.10.1.0\n")
    script = write_script(
        tmp_path,
        """
        from metalsafe.emulator import device
        from metalsafe.system import installation
        device.install(plugin="jax-mps")
        installed = installation.installed
        installation.installed = lambda name: None if name == "jax-mps" else installed(name)
        import jax, metalsafe, numpy as np
        metalsafe.enable()
        x = jax.numpy.asarray(np.eye(600, dtype=np.float32))
        print(jax.lax.fori_loop(0, 3, lambda _, y: 2 * y @ x, x).sum())
        print([program.name for program in device.compilations if program.platform == "mps" and program.flops])
        """,
    )
    run = python(script, cwd=tmp_path)
    assert run.stdout.split() == ["4800.0", "[]"] and "jax-metallib is not used" in run.stderr, run.stderr


@needs_wheel("jax-mps")
def test_a_network_with_a_float64_solve_and_a_print_in_a_scan(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, numpy as np
        jax.config.update("jax_enable_x64", True)
        weights = jax.random.normal(jax.random.key(0), (2, 768, 768), jnp.float32) / 28
        system = jnp.asarray(np.eye(4) + 1e-9)

        def step(x, i):
            x = jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1] + 0.5)
            solution = jnp.linalg.solve(system, x[0, :4].astype(jnp.float64))
            jax.debug.print("step {}", i)
            return x + solution.sum().astype(jnp.float32), solution

        _, solutions = jax.lax.scan(step, jnp.ones((768, 768), jnp.float32), jnp.arange(3))
        print(solutions.dtype, np.round(solutions, 3).tolist())
        """,
    )
    ours = run_on_gpu(script, "--plugin=jax-mps", cwd=tmp_path, METALSAFE_REPORT="report.json")
    theirs = metalsafe_command("run", "--plain", script, cwd=tmp_path)
    assert ours.stdout == theirs.stdout and ours.stdout.startswith("step 0\nstep 1\nstep 2\nfloat64"), ours.stderr
    assert json.loads((tmp_path / "report.json").read_text())["largest_programs"][0]["gpu_share"] > 0.99


@pytest.mark.skipif(wheels.accepts_this_jax("jax-mps"), reason="the wheel accepts this JAX")
def test_on_a_jax_that_the_wheel_refuses_the_stand_in_says_so_and_keeps_its_gaps(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, metalsafe, numpy as np
        a = np.float32([[3, 1], [4, 2]])
        for function in (jax.numpy.linalg.qr, lambda a: jax.lax.linalg.householder_product(a, a[0])):
            print(metalsafe.explain(function)(a).to_dict()["steps"][-1]["device"])
        print(jax.numpy.linalg.qr(a)[1][0, 0])
        """,
    )
    run = run_on_gpu(script, "--plugin=jax-mps", cwd=tmp_path)
    assert run.stdout.split() == ["GPU", "CPU", "-5.0"] and "jax-mps needs jax>=0.11,<0.12" in run.stderr, run.stderr


@needs_wheel("jax-mps")
def test_the_selftest_knows_them(tmp_path):
    run = metalsafe_command("selftest", "--plugin=jax-mps", "-k", "fold_bits|count_bits", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    report = json.loads((tmp_path / "metalsafe-selftest.json").read_text())
    assert (report["machine"]["plugin"], report["machine"]["plugin_version"]) == ("jax-mps", "0.11.1")
    outcomes = {row["rule"]: (row["bare"], row["cured"]) for row in report["rules"]}
    assert outcomes == {"fold_bits": ("error", "right"), "count_bits_in_parallel": ("right", "right")}


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_the_modular_inverse_gives_every_quotient(dtype):
    rng, (low, high) = np.random.default_rng(0), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    spread = rng.integers(low, high, 200, dtype) >> rng.integers(0, np.iinfo(dtype).bits, 200, dtype)
    numbers = np.concatenate([spread, np.array([low, high, high // 2 + 1, 0, 1], dtype), ~np.zeros(1, dtype)])
    x, y = np.meshgrid(numbers, numbers)
    with enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(jax.jit(RULES["divide_by_modular_inverse"].function)(x, y), jax.lax.div(x, y))


def test_an_unknown_version_gets_the_nearest_profile():
    known = [dataclasses.replace(support.SUPPORT[1], version=version) for version in [(0, 9, 0), (0, 11, 1)]]
    chosen = [support.nearest(known, version).version for version in ("0.1", "0.10.3", "0.11.1", "2.0.dev1")]
    assert chosen == [(0, 9, 0), (0, 9, 0), (0, 11, 1), (0, 11, 1)]


def test_profiles_name_only_defects_that_a_rule_cures():
    assert {name for plugin in support.SUPPORT for name in plugin.defects or ()} <= {
        x.defect.name for x in RULES.values()
    }
