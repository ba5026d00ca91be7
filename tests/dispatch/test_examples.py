"""The failures that the project exists for: each example fails on the bare plugin, and runs right on the GPU."""

from pathlib import Path

import pytest
from support.children import ON_A_MAC, run_on_gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
# What each prints, and what the bare plugin on macOS 14 says instead, if it fails.
EXPECTED = {
    "log_of_mask": ("[  0. -inf   0.]", "jax#25935"),
    "scan_over_xs": ("[[0.0, 1.0], [2.0, 4.0], [6.0, 9.0]]", "jax#20750"),
    "partial_row": ("[12. 14.]", "jax#23931"),
    "progress_bar": ("step 0\nstep 500\n[1000. 1000.]", "not found for platform METAL"),
    "huge_constant": ("[30. 30. 30.]", None),
    "column_and_vector": ("[14. 14.]", None),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(tmp_path, name):
    (printed, failure), script = EXPECTED[name], EXAMPLES / f"{name}.py"
    macos = [] if ON_A_MAC else ["--macos=14"]
    run = run_on_gpu(script, *macos, cwd=tmp_path, METALSAFE_FALLBACK="error", METALSAFE_GUARD="off")
    assert run.stdout.endswith(printed + "\n"), run.stderr
    if failure and not ON_A_MAC:
        bare = run_on_gpu(script, "--plain", *macos, cwd=tmp_path)
        assert bare.returncode and failure in bare.stderr
