"""`metalsafe doctor`: checks the installation, and gives the command that mends each problem.

It must work where JAX cannot start, so only child processes import JAX.
"""

import dataclasses
import json

from metalsafe.commands.doctor import gpu, switch, variables, versions
from metalsafe.commands.doctor.findings import Finding, as_text
from metalsafe.system.installation import installed
from metalsafe.system.plugins import PLUGINS

REPORT_VERSION = 1  # of the JSON


def main(as_json: bool) -> int:
    """Prints the findings. Gives 1 if any is a problem, and otherwise 0."""
    findings = examine()
    healthy = all(finding.status != "problem" for finding in findings)
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": REPORT_VERSION, "ok": healthy, "findings": listed}, indent=2))
    else:
        print(as_text(findings))
    return 0 if healthy else 1


def examine() -> list[Finding]:
    plugins = [name for name in PLUGINS if installed(name)]
    return [
        *versions.check_machine(),
        *versions.check_jax(plugins),
        *versions.check_plugins(plugins),
        *variables.check_choice(plugins),
        variables.check_platforms(plugins),
        variables.check_settings(),
        switch.check_switch(),
        *gpu.check_gpu(plugins),
    ]
