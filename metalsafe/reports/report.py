"""What metalsafe does with one program: the rules that fire, and where each part runs."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from metalsafe.formatting import bytes_text, counted, seconds_text
from metalsafe.ir.source_lines import Place
from metalsafe.reports.checks import Check, check_table
from metalsafe.reports.choices import CPU, Choice, choice_table
from metalsafe.reports.rendering import Table, as_html, as_text, rule_table, share_text, step_table
from metalsafe.reports.steps import Stage, checks_in, choices_in, current, fallbacks_in, walk

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `metalsafe.explain` gives. Print it, show it in a notebook, or call `to_dict()`."""

    name: str
    plugin: str
    steps: Sequence[Stage]
    cpu_seconds: float | None = None  # the estimate for plain CPU JAX
    whole_choices: Sequence[Choice] = ()  # the one that placed the whole program, if it was placed by speed
    gpu_bytes: int = 0  # the estimated peak, if it uses the GPU
    gpu_limit: int = 0
    bytes_fetched: int = 0  # of the arguments that are on the other device, where `explain` was given arrays

    @property
    def rules(self) -> collections.Counter[tuple[str, Place]]:
        return sum((stage.rules for stage, _ in walk(self.steps)), collections.Counter())

    @property
    def choices(self) -> list[Choice]:
        return [choice for choice in dict.fromkeys([*self.whole_choices, *choices_in(self.steps)]) if choice.seconds]

    @property
    def checks(self) -> list[Check]:
        return list(checks_in(self.steps))

    def flops_on(self, device: str) -> float:
        return sum(stage.flops * times for stage, times in walk(self.steps) if stage.device == device)

    @property
    def gpu_share(self) -> float:
        gpu, cpu = self.flops_on("GPU"), self.flops_on("CPU")
        return gpu / (gpu + cpu) if gpu + cpu else float(all(stage.device != "CPU" for stage, _ in walk(self.steps)))

    @property
    def segments(self) -> list[Stage]:
        return [stage for stage, _ in walk(self.steps) if stage.kind == "segment"]

    @property
    def crossings(self) -> int:
        return sum((bool(stage.bytes_in) + bool(stage.bytes_out)) * times for stage, times in walk(self.steps))

    @property
    def bytes_crossing(self) -> int:
        return sum((stage.bytes_in + stage.bytes_out) * times for stage, times in walk(self.steps))

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in current(self.steps))

    @property
    def memory_problem(self) -> str | None:
        if self.gpu_bytes <= self.gpu_limit:
            return None
        return (
            f"{self.name} may need up to {bytes_text(self.gpu_bytes)} at its peak, and the GPU may use about "
            f"{bytes_text(self.gpu_limit)}. If it fails or the machine swaps, use smaller batches or jax.checkpoint."
        )

    @property
    def advice(self) -> str | None:
        if self.memory_problem:
            return self.memory_problem
        on_gpu = any(stage.device == "GPU" for stage in self.segments)
        if not on_gpu and any(note.reason.fact("dtype") == "float64" for note in fallbacks_in(self.steps)):
            return "It all runs on the CPU, for its float64. Use float32, or METALSAFE_FLOAT64=float32, to use the GPU."
        if not on_gpu or self.whole_choices or self.cpu_seconds is None or self.seconds < 2 * self.cpu_seconds:
            return None
        return (
            f"Plain CPU would probably be faster (estimated {seconds_text(self.cpu_seconds)} against "
            f"{seconds_text(self.seconds)}): there is too little work per call or loop trip to pay for starting the "
            "GPU. Use larger batches, or METALSAFE_PLACEMENT=fastest."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "name": self.name,
            "plugin": self.plugin,
            "rules": rule_rows(self.rules),
            "steps": [stage.to_dict() for stage in current(self.steps)],
            "fallbacks": [note.to_dict() for note in fallbacks_in(self.steps)],
            "choices": [choice.to_dict() for choice in self.choices],
            "checks": [check.to_dict() for check in self.checks],
            "segments": len(self.segments),
            "crossings": self.crossings,
            "bytes_crossing": self.bytes_crossing,
            "bytes_fetched": self.bytes_fetched,
            "peak_bytes": self.gpu_bytes,
            "gpu_share": self.gpu_share,
            "advice": self.advice,
        }

    @property
    def headline(self) -> str:
        moved = [f"{bytes_text(self.bytes_crossing)} cross"] if self.crossings else []
        moved += [f"{bytes_text(self.bytes_fetched)} of arguments are copied"] if self.bytes_fetched else []
        crossing = ", ".join(moved) or "nothing crosses"
        segments = counted(len(self.segments), "segment")
        return (
            f"{self.name} on {self.plugin}: {share_text(self.gpu_share)} of the work on the GPU, {segments}, {crossing}"
        )

    def _tables(self) -> list[Table]:
        steps = step_table(self.steps, is_chosen=any(choice.device == CPU for choice in self.whole_choices))
        chosen = [choice_table(self.whole_choices)] if self.whole_choices else []
        checked = [check_table(self.checks)] if self.checks else []
        return [steps, *chosen, *checked, *([rule_table(self.rules)] if self.rules else [])]

    def plan_text(self) -> str:
        return as_text(self.headline, self._tables()[:1], self.advice)

    def __repr__(self) -> str:
        return as_text(self.headline, self._tables(), self.advice)

    def _repr_html_(self) -> str:
        return as_html(self.headline, self._tables(), self.advice)


def rule_rows(rules: collections.Counter[tuple[str, Place]]) -> list[dict[str, Any]]:
    return [{"rule": name, **place._asdict(), "count": count} for (name, place), count in rules.items()]
