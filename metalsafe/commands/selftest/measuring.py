"""The selftest's figures, which are those that placement measures."""

from typing import Any

from metalsafe.backend.target import target_for
from metalsafe.fallbacks.running.calibration import Calibration


def figures(gpu: Any, cpu: Any) -> dict[str, float]:
    return Calibration(target_for(gpu.platform, gpu)).figures
