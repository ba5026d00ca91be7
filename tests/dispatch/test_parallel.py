"""JAX counts the CPU's devices as it starts, so the cases that need several run in a process of their own."""

from pathlib import Path

import pytest
from support.children import python

pytestmark = pytest.mark.engine


def test_parallel_chains(tmp_path):
    cases = Path(__file__).with_name("parallel_cases.py")
    flags = "--xla_force_host_platform_device_count=4"
    run = python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, cwd=tmp_path, XLA_FLAGS=flags)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
