"""Installed outside the checkout, from a wheel and from a git URL, it works, METALSAFE=1 included."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.children import ON_A_MAC, python, write_script

from metalsafe.system.installation import is_past_jax_metal

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy(tmp_path, source):
    copy = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, copy], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = [
            "git",
            "-C",
            copy,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *command], check=True)
        package = f"git+{copy.as_uri()}"
    venv.create(tmp_path / "venv", symlinks=True)
    executable = tmp_path / "venv" / "bin" / "python"
    subprocess.run([*pip, "--python", executable, "install", "--no-deps", package], check=True)
    shutil.rmtree(copy)
    # JAX comes from this environment. A folder that a .pth file adds has its own .pth files ignored.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    script = write_script(
        tmp_path,
        """
        import sys, jax, jax.numpy as jnp
        x = jax.jit(lambda x: jnp.log(x == 1) + jnp.linalg.eigvalsh(jnp.diag(x)))(jnp.array([1.0, 2.0]))
        print(x.tolist(), x.device.platform != "cpu", sys.modules["metalsafe.rewrites"].__file__.startswith(sys.prefix))
        """,
    )
    emulator = [] if ON_A_MAC else ["-m", "metalsafe.emulator"]
    run = python(*emulator, script, cwd=tmp_path, executable=executable, METALSAFE="1")
    assert run.stdout == "[1.0, -inf] True True\n", run.stderr
    assert subprocess.run([executable.with_name("metalsafe"), "--version"], capture_output=True, check=True).stdout
    if source == "wheel" and not ON_A_MAC:
        check_starts_with_no_import(tmp_path, executable, packages)


def check_starts_with_no_import(folder, executable, packages):
    def run(code, **variables):
        return python("-c", code, cwd=folder, executable=executable, **variables)

    loaded = "import sys; print('_metalsafe_boot' in sys.modules, 'metalsafe' in sys.modules)"
    assert run(f"import jax; jax.devices(); {loaded}").stdout == "False False\n"
    # A library may compute as it is imported, before the script has imported metalsafe.
    (info := packages / "jax_metal-0.1.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: jax-metal\nVersion: 0.1.1\n")
    assert run(loaded).stdout == "True False\n"
    assert run(f"import jax; {loaded}").stdout == f"True {is_past_jax_metal()}\n"
    shutil.rmtree(info)
    # Python skips a hidden file as if it were not there.
    (packages / "metalsafe.pth").unlink()
    (packages / "jax_plugins" / "gpu.py").write_text(
        "from jax._src import xla_bridge as x\n"
        "initialize = lambda: x.register_backend_factory('METAL', x.make_cpu_client, priority=500)"
    )
    hidden = run("import jax; print(jax.lax.population_count(7), *jax._src.xla_bridge.backends())", METALSAFE="1")
    assert (hidden.stdout, hidden.stderr.count("hidden the file metalsafe.pth")) == ("3 cpu\n", 1), hidden.stderr
