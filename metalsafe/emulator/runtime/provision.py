"""Fetches and builds what the runtime's level needs: an arm64 Python, arm64 packages, and the loader of the plugin."""

import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from metalsafe.system.installation import installed

from .. import build
from ..errors import EmulatorError
from . import processor

HOME = build.CACHE / "runtime"
PYTHON = "{}.{}".format(*sys.version_info)  # the caller's, which can then write the bytecode: qemu would take minutes

_SOURCES = sorted((Path(__file__).parent / "host").glob("*.[ch]"))
_GUEST = Path(__file__).parent / "guest.py"
_RECIPES = (Path(__file__), Path(processor.__file__))
_ALWAYS = ("jax", "jaxlib", "numpy", "ml-dtypes")
_NEWEST = "newest"  # in place of a version
_GLIBC = range(17, 32)  # the minor versions that a wheel may ask for


def versions(extras: Sequence[str]) -> dict[str, str]:
    """The packages to fetch for arm64. An extra is NAME, for the caller's version of it, or NAME==VERSION."""
    pins = dict(map(_pin, extras))
    if "jax" in pins:
        pins.setdefault("jaxlib", pins["jax"])
    chosen = {}
    for name in dict.fromkeys([*_ALWAYS, *pins]):
        if not (version := pins.get(name) or installed(name)):
            raise ValueError(f"{name} is not installed here, so name its version: --with {name}==VERSION")
        chosen[name] = version
    # A current JAX does without SciPy, so the caller may have none, and yet ask for an earlier JAX that needs it.
    if scipy := installed("scipy") or (chosen["jax"] != installed("jax") and _NEWEST):
        chosen.setdefault("scipy", scipy)
    return chosen


def _pin(text: str) -> tuple[str, str | None]:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    pins = (
        [each.version for each in requirement.specifier if each.operator == "==" and "*" not in each.version]
        if requirement
        else []
    )
    if not requirement or requirement.url or len(requirement.specifier) != len(pins) or len(pins) > 1:
        raise ValueError(f"{text!r} is not valid as a package: use NAME or NAME==VERSION")
    return canonicalize_name(requirement.name), pins[0] if pins else None


def python() -> Path:
    """A program that acts as an arm64 Python with jax-metal installed. Its children can start it as sys.executable."""
    build.host_command()  # checks for qemu, and fetches the plugin
    base = HOME / f"python-{PYTHON}"
    _once(base, f"fetching Python {PYTHON} for arm64", _fetch_python)
    sources = b"".join(path.read_bytes() for path in [*build.SOURCES, *_SOURCES, _GUEST, *_RECIPES])
    version = hashlib.sha256(sources + bytes(base)).hexdigest()[:12]
    folder = HOME / f"environment-{PYTHON}-{version}"
    _once(folder, "building the host of the plugin's runtime", lambda draft: _make_environment(draft, folder, base))
    return folder / "bin" / "python"


def packages(chosen: dict[str, str]) -> list[Path]:
    """The folders to import these packages from. Each has its own, so that two versions of JAX share the rest."""
    folders = []
    for name, version in chosen.items():
        folders.append(HOME / f"packages-{PYTHON}" / f"{name}-{version}")
        requirement = name if version == _NEWEST else f"{name}=={version}"
        _once(folders[-1], f"fetching {requirement} for arm64", _package_fetcher(requirement))
    return folders


def _once(target: Path, doing: str, fill: Callable[[Path], None]) -> None:
    def make(folder: Path) -> Path:
        print(f"emulator: {doing}, on this first use", file=sys.stderr, flush=True)
        fill(folder / "draft")
        return folder / "draft"

    build.make_once(target, make)


def _fetch_python(folder: Path) -> None:
    if not (micromamba := shutil.which("micromamba") or os.environ.get("MAMBA_EXE")):
        raise EmulatorError(
            "the runtime's level needs an arm64 Python, and micromamba to fetch it. Put micromamba on the PATH: "
            "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge", "--platform=linux-aarch64"]
    build.run(f"fetch Python {PYTHON} for arm64", [micromamba, "create", *options, "-p", folder, f"python={PYTHON}"])
    _write_bytecode(folder / "lib" / f"python{PYTHON}")


def _package_fetcher(requirement: str) -> Callable[[Path], None]:
    def fetch(folder: Path) -> None:
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC)]
        options = ["-q", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={PYTHON}"]
        options += [f"--platform={tag}_aarch64" for tag in tags]
        build.run(f"fetch {requirement} for arm64", [*build.pip(), "install", *options, "-t", folder, requirement])
        _write_bytecode(folder)

    return fetch


def _write_bytecode(folder: Path) -> None:
    """A file that does not compile is left out, as pip does."""
    unused = r"/(tests?|idlelib|lib2to3|site-packages)/"
    code = "import compileall, re, sys; compileall.compile_dir('.', quiet=2, rx=re.compile(sys.argv[1]), workers=0)"
    build.run("write bytecode", [sys.executable, "-I", "-S", "-c", code, unused], folder)


def _make_environment(folder: Path, destination: Path, base: Path) -> None:
    """A virtual environment with Apple's wheel in it, whose library is replaced by one that loads the real one."""
    site = folder / "lib" / f"python{PYTHON}" / "site-packages"
    build.unpack_wheel(site)
    units = [path for path in [*build.SOURCES, *_SOURCES] if path.suffix == ".c" and path.name != "main.c"]
    build.compile_c(units, site / build.LIBRARY, "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{build.SOURCES[0].parent}")
    shutil.copy(_GUEST, site / "_metalsafe_guest.py")
    (site / "emulator.pth").write_text("import _metalsafe_guest\n")
    (folder / "pyvenv.cfg").write_text(f"home = {base / 'bin'}\ninclude-system-site-packages = false\n")
    interpreter = shlex.quote(str(base / "bin" / f"python{PYTHON}"))
    start = "-a"
    if build.QEMU:
        processor.make_root(folder / "root")
        start = shlex.join([build.QEMU[0], "-L", str(destination / "root"), "-cpu", processor.MODEL, "-0"])
    launcher = folder / "bin" / "python"
    launcher.parent.mkdir()
    # Python finds its environment by the name that it was started with.
    launcher.write_text(f'#!/bin/bash\nulimit -c 0\nexec {start} "$0" {interpreter} "$@"\n')
    launcher.chmod(0o755)
