"""What the doctor finds, and how it prints that."""

import dataclasses
from typing import Literal

from metalsafe.system.installation import Problem


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None  # a shell command


def judged(check: str, problem: Problem | None, otherwise: str) -> Finding:
    return Finding(check, "problem", problem.cause, problem.fix) if problem else Finding(check, "ok", otherwise)


def as_text(findings: list[Finding]) -> str:
    width = max(len(finding.check) for finding in findings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<7}  {finding.check:<{width}}  {finding.detail}")
        if finding.fix:
            lines.append(f"{'':<7}  {'':<{width}}  run: {finding.fix}")
    count = sum(finding.status == "problem" for finding in findings)
    return "\n".join([*lines, "", f"{count or 'No'} problem{'s' * (count != 1)} found."])
