"""Small arguments for the rules' examples."""

import math
from typing import Any

import numpy as np


def floats(*shape: int, dtype: Any = np.float32) -> np.ndarray[Any, Any]:
    """Distinct values of both signs, between -2 and 2."""
    return (2 * np.sin(1.0 + 7.3 * np.arange(math.prod(shape)) ** 1.1)).reshape(shape).astype(dtype)


def ints(*shape: int, below: int = 10, dtype: Any = np.int32) -> np.ndarray[Any, Any]:
    return (np.arange(1, math.prod(shape) + 1) * 2654435761 % below).reshape(shape).astype(dtype)


def array(values: Any, dtype: Any = np.float32) -> np.ndarray[Any, Any]:
    return np.array(values, dtype)
