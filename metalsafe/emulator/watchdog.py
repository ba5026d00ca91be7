"""macOS ends a GPU call that takes too long, and jax-metal then returns garbage with no error."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib.mlir.dialects import hlo

from . import host_calls

_GARBAGE = np.int32(0x5A5A5A5A)


class Timer:
    """Adds up the invented time of one program's current call, and passes each part of it to `spend`."""

    def __init__(self, limit: float, spend: Callable[[float], None]) -> None:
        self._limit, self._spend, self._seconds = limit, spend, 0.0

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        self._spend(seconds)

    def judge(self, main: Any, seconds: float, host_callbacks: list[Any]) -> None:
        """Spoils the results of each call that is over the limit. `seconds` are those outside loops and branches."""

        def is_late() -> bool:
            self.add(seconds)
            taken, self._seconds = self._seconds, 0.0
            return taken > self._limit

        end = list(main)[-1].operation
        arrays = {i: x for i, x in enumerate(end.operands) if isinstance(x.type, mlir.ir.RankedTensorType)}
        with main.owner.context, mlir.ir.Location.unknown(), mlir.ir.InsertionPoint(end):
            late = host_calls.ask(is_late, list(arrays.values()), host_callbacks)
            for index, result in arrays.items():
                garbage = hlo.convert(result.type, mlir.ir_constant(np.broadcast_to(_GARBAGE, result.type.shape)))
                end.operands[index] = hlo.select(late, garbage, result)
