"""`explain`, `stats` and METALSAFE_REPORT."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import python, run_on_gpu, write_script

import metalsafe
from metalsafe.rewrites.samples import floats

pytestmark = [pytest.mark.engine, pytest.mark.on_gpu]


def model(x):
    y = x @ x + jnp.log(x == 1)
    w = lax.linalg.eigh(y)[1]
    return x * w


LINE = model.__code__.co_firstlineno


def test_explain_gives_rules_segments_and_crossings_without_running():
    before = metalsafe.stats()
    report = metalsafe.explain(model)(jax.ShapeDtypeStruct((100, 100), np.float32))
    assert metalsafe.stats() == before
    assert isinstance(report, metalsafe.Report)
    data = json.loads(json.dumps(report.to_dict()))
    assert [(row["filename"], row["lineno"], row["count"]) for row in data["rules"]] == [(__file__, LINE + 1, 1)]
    steps = [(step["device"], step["lineno"] - LINE, step["bytes_in"]) for step in data["steps"]]
    assert steps == [("GPU", 1, 0), ("CPU", 2, 40_000), ("GPU", 3, 400)]
    assert 2e6 <= data["steps"][0]["flops"] < 2.2e6
    assert (data["version"], data["segments"], data["crossings"], data["bytes_crossing"]) == (1, 3, 2, 40_400)
    assert [note["operation"] for note in data["fallbacks"]] == ["eigh"]
    for part in (data["rules"][0]["rule"], "eigh", f"test_reports.py:{LINE + 2}", "40 kB"):
        assert part in str(report) and part in report._repr_html_()


def test_explain_takes_jitted_functions_and_static_arguments():
    def repeat(x, times):
        return jnp.tile(x, times)

    for explained in (
        metalsafe.explain(repeat, static_argnums=1),
        metalsafe.explain(metalsafe.jit(repeat, static_argnums=1)),
    ):
        assert explained(floats(3), 2).to_dict()["name"] == "repeat"


def test_the_users_text_stays_text_in_a_notebook():
    def function(x):
        return x + 1

    function.__name__ = "<script>&"
    assert "&lt;script&gt;&amp;" in metalsafe.explain(function)(1.0)._repr_html_()


def test_advice_only_where_the_cpu_would_win(typical):
    def chain(x):
        return lax.fori_loop(0, 1000, lambda _, y: jnp.tanh(y @ y), x)

    assert "Plain CPU" in metalsafe.explain(chain)(floats(8, 8)).to_dict()["advice"]
    assert metalsafe.explain(chain)(jax.ShapeDtypeStruct((2048, 2048), np.float32)).to_dict()["advice"] is None


def test_explain_and_lowering_need_no_gpu(tmp_path):
    code = """if True:
        import jax, numpy as np, metalsafe
        print(metalsafe.explain(jax.lax.population_count)(7).to_dict()["rules"][0]["rule"])
        for function in (jax.lax.population_count, lambda x: jax.numpy.linalg.eigvalsh(x * np.eye(2))):
            traced = metalsafe.jit(function).trace(7)
            text = traced.lower(lowering_platforms=("METAL",)).as_text()
            print("popcnt" in text, "on the CPU" in text, "popcnt" in traced.lower().as_text())
    """
    run = python("-c", code, cwd=tmp_path, JAX_PLATFORMS="cpu", METALSAFE_PLACEMENT="gpu")
    assert run.stdout == "count_bits_in_parallel\nFalse False True\nFalse True False\n", run.stderr


@pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")
def test_stats_count_programs_once_and_plans_each_time():
    x, function = jnp.asarray(floats(4, 4)), metalsafe.jit(lambda x: model(x))
    before = metalsafe.stats()
    for _ in range(3):
        function(x)
    after = metalsafe.stats()
    names = ("programs", "split_programs", "gpu_segments", "plan_calls", "cpu_runs", "crossings", "bytes_crossed")
    assert [after[name] - before[name] for name in names] == [1, 1, 2, 3, 3, 6, 3 * (64 + 16)]


def test_the_report_at_exit(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, jax, jax.numpy as jnp
        jnp.linalg.eigvalsh(jnp.eye(3) * jax.lax.population_count(7))
        os.chdir("/")
        """,
    )
    text = run_on_gpu(script, cwd=tmp_path, METALSAFE_REPORT="stderr", METALSAFE_FALLBACK="quiet").stderr
    assert "count_bits_in_parallel" in text and "script.py:3" in text and "eigh" in text
    run_on_gpu(script, cwd=tmp_path, METALSAFE_REPORT="out/my report.json")
    report = json.loads((tmp_path / "out" / "my report.json").read_text())
    assert [(note["operation"], note["lineno"]) for note in report["fallbacks"]] == [("eigh", 3)]
    assert report["version"] == 1 and report["programs"] >= 3
