"""JAX's persistent cache keeps every program whose backend can store it, whichever backend compiles first."""

import json

import pytest
from support.children import needs_emulator, python, write_script

pytestmark = [pytest.mark.engine, needs_emulator]

SCRIPT = """
    import json, os, sys
    from metalsafe.emulator import device
    device.install(plugin=sys.argv[1], depth="nothing")
    import jax, jax.numpy as jnp, numpy as np
    import metalsafe

    metalsafe.enable()
    jax.config.update("jax_compilation_cache_dir", "cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

    def on_gpu(x):
        return x @ x

    def on_cpu(x):
        return jnp.sin(x).cumsum()

    def split(x):
        return jnp.linalg.eigvals(x @ x).real.sum()

    def gpu_again(x):
        return x + x

    x, totals = np.eye(4, dtype=np.float32), []
    for function, placement in ((on_gpu, "gpu"), (on_cpu, "cpu"), (split, "gpu"), (gpu_again, "gpu")):
        with metalsafe.configure(placement=placement, guard="off", fallback="quiet"):
            totals.append(float(np.sum(np.asarray(jax.jit(function)(x)))))
    stored = sorted({name.partition("-")[0] for name in os.listdir("cache")})
    print(json.dumps([totals, stored, events.count("cache_hits"), events.count("cache_misses")]))
"""


def run(folder, plugin):
    result = python(write_script(folder, SCRIPT), plugin, cwd=folder)
    assert result.returncode == 0 and "no repairs" not in result.stderr, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("plugin", "stores"), [("jax-metal", False), pytest.param("jax-graft", True, marks=pytest.mark.slow)]
)
def test_a_second_run_loads_what_the_first_stored(tmp_path, plugin, stores):
    totals, stored, hits, misses = run(tmp_path, plugin)
    assert "jit_on_cpu" in stored and any("split" in name for name in stored)
    assert ("jit_on_gpu" in stored, "jit_gpu_again" in stored) == (stores, stores)
    assert run(tmp_path, plugin) == [totals, stored, hits + misses, 0]


@pytest.mark.slow
def test_a_changed_rule_does_not_load_the_old_repair(tmp_path):
    changed = """
    from metalsafe.ir import expansions
    expansions._PLAINER["square"] = lambda x, **_: x * x * int(sys.argv[2])
    with metalsafe.configure(placement="gpu", guard="off"):
        print(jax.jit(jnp.square)(np.float32(3)), events.count("cache_hits"))
    """
    script = write_script(tmp_path, SCRIPT.partition("    def on_gpu")[0] + changed)
    runs = [python(script, "jax-graft", factor, cwd=tmp_path) for factor in (1, 2, 1)]
    assert [run.stdout.split() for run in runs] == [["9.0", "0"], ["18.0", "0"], ["9.0", "1"]], runs[0].stderr
