"""The maintained plugins, each on a stand-in that refuses what its documents say that it refuses."""

import dataclasses
import json
from pathlib import Path

import pytest
from support.children import metalsafe_command, needs_emulator, python, run_on_gpu, write_script
from support.stand_ins import each_plugin, needs_wheel

from metalsafe.emulator import wheels
from metalsafe.rewrites import support
from metalsafe.rewrites.rules.library import RULES

pytestmark = [pytest.mark.plugins, needs_emulator]
PROGRAMS = Path(__file__).with_name("plugin_programs.py")
SMALL_TYPES = {"float8": {"float8_in_float32"}, "int4": {"small_integers_in_bytes"}}
NO_LOWERING = {"float64", "eig", "hessenberg", "schur_in_scan", "pivoted_qr"}
# For each plugin: the programs that need the CPU, and the rules that fire on the others.
EXPECTED = {
    "jax-mps": (
        {*NO_LOWERING, "svd_subset", "complete_qr", "reflectors"},
        {
            **SMALL_TYPES,
            "approximate_top": {"exact_top_k"},
            "apply": {"apply_in_rounds"},
            "bitwise": {"fold_bits"},
            "custom_reduction": {"fold_elementwise"},
            "custom_window": {"fold_shifted_slices"},
            "cumlogsumexp": {"accumulate_by_shifts"},
        },
    ),
    "metaljax": ({"float64", "pivoted_qr"}, {}),
    "jax-graft": (
        {*NO_LOWERING, "wide_scatter"},
        {"int4": SMALL_TYPES["int4"], "int8_dot": {"product_in_one_type"}},
    ),
    "applejax": (
        {*NO_LOWERING - {"eig"}, "complex_sort", "qr_in_loop", "cholesky_in_cond", "complex_solve", "upper_eigh"},
        {**SMALL_TYPES, "empty": {"leave_out_empty_operands"}, "sound": {"lu_by_panels", "leave_out_empty_operands"}},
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
    run = python("-m", "metalsafe.emulator", f"--plugin={plugin}", script, plugin, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert set(json.loads(run.stdout)) == set(CUSTOM_CALLS[plugin].split())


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
            print(metalsafe.explain(function)(a).to_dict()["steps"][0]["device"])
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


def test_an_unknown_version_gets_the_nearest_profile():
    known = [dataclasses.replace(support.SUPPORT[1], version=version) for version in [(0, 9, 0), (0, 11, 1)]]
    chosen = [support.nearest(known, version).version for version in ("0.1", "0.10.3", "0.11.1", "2.0.dev1")]
    assert chosen == [(0, 9, 0), (0, 9, 0), (0, 11, 1), (0, 11, 1)]


def test_profiles_name_only_defects_that_a_rule_cures():
    assert {name for plugin in support.SUPPORT for name in plugin.defects or ()} <= {
        x.defect.name for x in RULES.values()
    }
