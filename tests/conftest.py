"""On Linux the tests run on the emulated GPU, and on a Mac that has a plugin on the real one.

On both, programs are placed by speed, but by that of an invented machine on a virtual clock. So no test depends on
how fast or how busy this computer is.
"""

import os
import signal
import tempfile

import pytest
from support.children import MACHINE, ON_A_MAC

for name in [name for name in os.environ if name.startswith("METALSAFE") and "EMULATOR" not in name]:
    del os.environ[name]
# A background job ignores these signals, and so would the tests' children, which are sent them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
_store = tempfile.TemporaryDirectory()
os.environ["METALSAFE_CACHE_DIR"] = _store.name

import metalsafe  # noqa: E402
from metalsafe.emulator import clock, device  # noqa: E402
from metalsafe.ir import verifier  # noqa: E402

os.environ.update(MACHINE)
clock.inherit() if ON_A_MAC else device.install()
verifier.AFTER_EVERY_PASS.append(verifier.verify)
metalsafe.disable()  # so that a test can make its inputs uncounted, and meet the bare plugin; see `everywhere`


def pytest_configure(config):
    # Users' own test suites turn warnings into errors, so metalsafe must use nothing that JAX has deprecated.
    config.addinivalue_line("filterwarnings", r"error::DeprecationWarning:metalsafe\..*")


@pytest.fixture(autouse=True, scope="module")
def _settings(request):
    """The default settings, except in tests/rules and in modules marked `on_gpu`.

    Those keep their work on the GPU, and have no guard, which would hide a program that the plugin refuses.
    """
    on_gpu = request.path.parent.name == "rules" or request.node.get_closest_marker("on_gpu")
    with metalsafe.configure(**({"placement": "gpu", "guard": "off"} if on_gpu else {})):
        yield


@pytest.fixture(autouse=True)
def _engine_never_fails():
    """metalsafe answers a fault of its own by using the CPU, which gives right values and would pass most tests."""

    def failures():
        return [row["reason"] for row in metalsafe.stats()["fallbacks"] if "bug in metalsafe" in row["reason"]]

    before = len(failures())
    yield
    assert not failures()[before:]


@pytest.fixture
def typical(tmp_path):
    """A machine with the default rates, on which small work is faster on the CPU."""
    with clock.running(clock.MACHINES["typical"], virtual=True), metalsafe.configure(cache_dir=tmp_path / "typical"):
        yield


@pytest.fixture
def everywhere():
    """All of JAX goes through metalsafe, as under METALSAFE=1."""
    metalsafe.enable()
    yield
    metalsafe.disable()
