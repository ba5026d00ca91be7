import pytest

import metalsafe
from metalsafe.guard import reproducer


@pytest.fixture
def rounding(tmp_path, monkeypatch):
    """An empty store, and a GPU that rounds otherwise than the CPU and gets all that it can take."""
    from metalsafe.emulator import unknown

    monkeypatch.setattr(reproducer, "save", lambda *_: None)  # the child would not have this process's defects
    with metalsafe.configure(placement="gpu", cache_dir=tmp_path / "store"), unknown.rounding_differently():
        yield
