"""`python -m metalsafe.emulator`, each run in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest
from support.children import needs_emulator

from metalsafe.emulator import __main__ as command
from metalsafe.emulator import settings

pytestmark = needs_emulator

SINE = """
import jax, jax.numpy as jnp, numpy as np
compiled = jax.jit(jnp.sin).lower(np.float32(2)).compile()
print("compiled", flush=True)
print(compiled(np.float32(2)))
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *options, arguments=(), **variables):
        (tmp_path / "script.py").write_text(source)
        environment = {name: value for name, value in os.environ.items() if name != settings.VARIABLE} | variables
        line = [sys.executable, "-m", "metalsafe.emulator", *options, "script.py", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_a_script_runs_as_itself_and_ends_with_a_summary(run):
    source = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import jax, numpy as np
jax.jit(lambda x: x @ x)(np.ones((10, 10), np.float32))
print(__name__, sys.argv, jax.default_backend(), jax.config.jax_enable_x64)
sys.exit(7)
"""
    child = run(source, arguments=["--macos", "x"])
    assert (child.returncode, child.stdout) == (7, "__main__ ['script.py', '--macos', 'x'] METAL True\n")
    assert child.stderr.endswith("  GPU (METAL): 1 program, 2,000 flops (100%)\n  CPU: 0 programs, 0 flops (0%)\n")


def test_a_crash_is_reported_at_the_users_line(run):
    source = """
import jax, numpy as np
try:
    jax.lax.map(lambda x: x + 1, np.ones((4, 3), np.float32))
except Exception:
    print("hidden")
"""
    child = run(source, "--macos", "14")
    assert (child.returncode, child.stdout) == (command.WOULD_CRASH, "")
    assert "on a Mac this would kill the process" in child.stderr
    assert "jax#20750" in child.stderr
    assert [line for line in child.stderr.splitlines() if "File" in line] == ['  File "script.py", line 4, in <module>']


def test_an_exception_is_shown_as_python_shows_it(run):
    child = run("1 / 0")
    assert child.returncode == 1
    assert child.stderr.startswith('Traceback (most recent call last):\n  File "script.py", line 1')


def test_a_module_runs_as_with_python_m(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__main__.py").write_text("import sys; print(__name__, __package__, sys.argv[1:]); 1 / 0")
    line = [sys.executable, "-m", "metalsafe.emulator", "--depth=nothing", "-m", "package", "-m", "x"]
    child = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (1, "__main__ package ['-m', 'x']\n")
    assert "__main__.py" in child.stderr.splitlines()[1]


@pytest.mark.parametrize(("options", "chip"), [([], None), (["--chip", " m2 Pro"], 2), (["--chip=Unknown"], None)])
def test_the_chip_is_unknown_unless_told(run, options, chip):
    source = "from metalsafe.system import installation; print(installation.chip())"
    assert run(source, "--depth=nothing", *options).stdout == f"{chip}\n"


def test_a_missing_tool_is_found_before_the_script_starts(run, tmp_path):
    child = run("print('started')", PATH="", METALSAFE_EMULATOR_CACHE=str(tmp_path))
    assert (child.returncode, child.stdout) == (command.CANNOT_EMULATE, "")
    assert "apt-get install" in child.stderr


@pytest.mark.parametrize(
    ("options", "status", "output"),
    [
        (["--fault", "mps.sin=reject"], 1, ""),
        (["--fault", "mps.sin=abort"], -signal.SIGABRT, ""),
        (["--fault", "mps.sin=abort_running"], -signal.SIGABRT, "compiled\n"),
        (["--fault", "mps.sin=wrong", "--fault", "mps.cos=abort"], 0, "compiled\n-2.0\n"),
        (["--fault", "stablehlo.sine=wrong", "--plugin", "jax-mps"], 0, "compiled\n-2.0\n"),
    ],
)
def test_invented_faults(run, options, status, output):
    child = run(SINE, *options)
    assert (child.returncode, child.stdout) == (status, output)


@pytest.mark.parametrize(
    ("argv", "text"),
    [
        (["--fault", "mps.sin", __file__], "OP=HOW"),
        (["--fault", "mps.sin=melt", __file__], "reject, abort, abort_running, hang, wrong"),
        (["--macos", "9", __file__], "14 or later"),
        (["--chip", "Intel", __file__], "such as M1 or M4"),
        (["-m", "absent.module"], "there is no module absent.module"),
        (["absent.py"], "there is no script absent.py"),
    ],
)
def test_a_bad_command_line(capsys, monkeypatch, argv, text):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ending:
        command.main(argv)
    assert ending.value.code == 2
    assert text in capsys.readouterr().err.splitlines()[-1]
