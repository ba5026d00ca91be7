"""On Linux the tests run on the emulated GPU, and on a Mac that has a plugin on the real one."""

import os
import sys
import tempfile

import pytest

for name in [name for name in os.environ if name.startswith("METALSAFE") and "EMULATOR" not in name]:
    del os.environ[name]
_store = tempfile.TemporaryDirectory()
os.environ["METALSAFE_CACHE_DIR"] = _store.name
# A test that wants the cost model asks for it. The guard would hide a program that the plugin refuses.
os.environ["METALSAFE_PLACEMENT"] = "gpu"
os.environ["METALSAFE_GUARD"] = "off"

if sys.platform != "darwin":
    from metalsafe.emulator import device

    device.install()

import metalsafe  # noqa: E402


@pytest.fixture
def everywhere():
    """All of JAX goes through metalsafe, as under METALSAFE=1."""
    metalsafe.enable()
    yield
    metalsafe.disable()
