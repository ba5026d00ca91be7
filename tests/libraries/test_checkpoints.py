"""Checkpoints of arrays that live on both devices open under metalsafe and on plain CPU JAX, whoever wrote them."""

import importlib.util
from pathlib import Path

import pytest
from support.children import needs_emulator, python


@needs_emulator
@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("orbax", "equinox", "safetensors"))), reason="it needs the libraries"
)
def test_each_side_opens_its_own_checkpoints_and_the_others(tmp_path):
    script = Path(__file__).with_name("checkpoints.py")
    for arguments in (["cpu"], ["mac", "cpu"], ["cpu", "mac"]):
        run = python(script, *arguments, cwd=tmp_path)
        assert run.returncode == 0, run.stderr[-3000:]
