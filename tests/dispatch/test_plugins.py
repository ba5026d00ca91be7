"""The maintained plugins, each on a stand-in that refuses what its documents say that it refuses."""

import dataclasses
import json
from pathlib import Path

import pytest
from support.children import metalsafe_command, needs_emulator, run_on_gpu, write_script

from metalsafe.rewrites import support
from metalsafe.rewrites.rules.library import RULES

pytestmark = [pytest.mark.plugins, needs_emulator]
PROGRAMS = Path(__file__).with_name("plugin_programs.py")
SMALL_TYPES = {"float8": {"float8_in_float32"}, "int4": {"small_integers_in_bytes"}}
# For each plugin: the programs that need the CPU, and the rules that fire on the others.
EXPECTED = {
    "jax-mps": (
        {"float64", "eig", "hessenberg"},
        {
            **SMALL_TYPES,
            "apply": {"apply_in_rounds"},
            "bitwise": {"fold_bits"},
            "custom_reduction": {"fold_elementwise"},
            "custom_window": {"fold_shifted_slices"},
            "cumlogsumexp": {"accumulate_by_shifts"},
        },
    ),
    "metaljax": ({"float64"}, {}),
    "jax-graft": (
        {"float64", "eig", "hessenberg", "wide_scatter"},
        {"int4": SMALL_TYPES["int4"], "int8_dot": {"product_in_one_type"}},
    ),
    "applejax": (
        {"float64", "hessenberg", "complex_sort", "qr_in_loop"},
        {**SMALL_TYPES, "empty": {"leave_out_empty_operands"}, "sound": {"lu_by_panels", "leave_out_empty_operands"}},
    ),
}


@pytest.mark.parametrize("plugin", EXPECTED)
def test_gaps_are_repaired_or_avoided_and_nothing_else_is_touched(tmp_path, plugin):
    run = run_on_gpu(PROGRAMS, f"--plugin={plugin}", cwd=tmp_path, METALSAFE_GUARD="off", METALSAFE_PLACEMENT="gpu")
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert {row["plugin"] for row in found.values()} == {plugin}
    on_cpu = {name for name, row in found.items() if row["fallbacks"]}
    assert (on_cpu, {name: set(row["rules"]) for name, row in found.items() if row["rules"]}) == EXPECTED[plugin]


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
