"""Every way of starting: in any order of imports, with any plugins, from several threads, and after Ctrl-C."""

import pytest
from support.children import needs_emulator, python, write_script

import _metalsafe_boot
from metalsafe.system import installation

pytestmark = [pytest.mark.engine, needs_emulator]
EMULATOR = "from metalsafe.emulator import device; device.install(depth='nothing')\n"


def run(tmp_path, source, **variables):
    child = python(write_script(tmp_path, source), cwd=tmp_path, **variables)
    assert child.returncode == 0, child.stderr
    return child


def pretend_installed(folder, name, version):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def pretend_plugin(folder, platform, before=""):
    """A second CPU client under that name. `before` runs as it starts."""
    (folder / "jax_plugins").mkdir(exist_ok=True)
    source = f"""
        import ctypes, os
        from jax._src import xla_bridge

        def start():
            {before}
            return xla_bridge.make_cpu_client()

        def initialize():
            xla_bridge.register_backend_factory({platform!r}, start, priority=500)
    """
    write_script(folder / "jax_plugins", source, f"plugin_{platform}.py")


STARTED = "import jax.extend.backend; print(*sorted(jax.extend.backend.backends()))"


@pytest.mark.parametrize(
    "start",
    [
        "metalsafe.enable(); jax.config.update('jax_platforms', ' metal')",
        "jax.config.update('jax_platforms', 'METAL'); jax.devices(); metalsafe.enable()",
    ],
)
def test_the_cpu_is_added_whenever_the_gpu_alone_is_named(tmp_path, start):
    work = "print(jax.numpy.linalg.eigvalsh(jax.numpy.eye(2)), jax.default_backend())"
    assert run(tmp_path, f"{EMULATOR}import jax, metalsafe; {start}; {work}").stdout == "[1. 1.] METAL\n"


@pytest.mark.parametrize(("named", "started"), [("", "cpu mps"), ("mtl", "cpu mtl")])
def test_one_of_several_plugins_starts_by_a_fixed_rule(tmp_path, named, started):
    for platform in ("METAL", "mps", "mtl"):
        pretend_plugin(tmp_path, platform)
    assert run(tmp_path, STARTED, METALSAFE="1", JAX_PLATFORMS=named).stdout == f"{started}\n"


@pytest.mark.parametrize("named", ["", "METAL,mps"])
def test_a_jax_metal_that_cannot_work_leaves_the_other_plugin_on(tmp_path, named):
    pretend_installed(tmp_path, "jax-metal", "0.0.7")
    for platform in ("METAL", "mps"):
        pretend_plugin(tmp_path, platform)
    child = run(tmp_path, STARTED, METALSAFE="1", JAX_PLATFORMS=named)
    assert (child.stdout, child.stderr.count("metalsafe: jax-metal is left out")) == ("cpu mps\n", bool(named))


def test_beside_a_plugin_the_import_turns_it_on_and_the_greeting_is_no_output(tmp_path):
    pretend_installed(tmp_path, "jax-mps", "0.11.1")
    pretend_plugin(tmp_path, "mps", before="os.write(1, b'device set '); ctypes.CDLL(None).printf(b'systemMemory')")
    child = run(tmp_path, "import metalsafe, jax, os; print(1); jax.devices(); print(os.environ['METALSAFE'])")
    assert child.stdout == "1\n1\n"
    assert "device set systemMemory" in child.stderr


def test_a_second_thread_waits_for_the_whole_start(tmp_path):
    source = """
        import threading, time, jax, metalsafe
        from metalsafe.dispatch import hook
        from metalsafe.system import installation

        steps, begun = [], threading.Event()

        def slowly():
            begun.set(), time.sleep(0.3), steps.append("set up")

        installation.needs_bridge = slowly
        first = threading.Thread(target=metalsafe.enable)
        first.start()
        assert begun.wait(60)
        metalsafe.jit(abs)
        print(steps)
    """
    assert run(tmp_path, source).stdout == "['set up']\n"


def test_ctrl_c_anywhere_in_the_start_or_the_first_call_can_be_repeated(tmp_path):
    source = """
        import os, sys, jax, numpy as np
        from metalsafe.emulator import device
        device.install(depth="nothing")
        import metalsafe

        def work():
            metalsafe.enable()
            return jax.jit(lambda x: jax.numpy.log(x == 1).max())(np.arange(3.0))

        def interrupt(frame, event, _):
            global calls
            if event == "call" and frame.f_globals["__name__"].startswith("metalsafe.") and not (calls := calls - 1):
                raise KeyboardInterrupt

        for step in range(1, 1000):  # each try starts where the last one has left the modules
            calls = 11 * step
            sys.setprofile(interrupt)
            try:
                result = work()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
        from metalsafe.rewrites.registry import DEFECTS, RULES
        cures = [rule for defect in DEFECTS.values() for rule in defect.rules]
        print(result, jax.default_backend(), step > 10, len(cures) == len(RULES) and set(cures) == set(RULES.values()))
    """
    child = run(tmp_path, source)
    assert (child.stdout, "Warning" in child.stderr) == ("0.0 METAL True True\n", False), child.stderr


def test_the_boot_module_knows_the_last_jax_that_needs_no_bridge():
    assert installation.release(installation.LAST_UNBRIDGED_JAX) == _metalsafe_boot.LAST_UNBRIDGED_JAX
