"""Installed outside the checkout, from a wheel and from a git URL, it works, METALSAFE=1 included."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.children import ON_A_MAC, python, write_script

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
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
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
