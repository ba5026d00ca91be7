"""What plans do as they run. A program that is all on the GPU never passes through Python, so it counts nothing."""

import threading


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(
            ("plan_calls", "gpu_runs", "cpu_runs", "callbacks", "crossings", "bytes_crossed"), 0
        )

    def add(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def crossed(self, size: int) -> None:
        with self._lock:
            self._counts["crossings"] += 1
            self._counts["bytes_crossed"] += size

    def to_dict(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


COUNTERS = Counters()
