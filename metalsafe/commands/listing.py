"""The built-in rules as text for a terminal, and as the page docs/rules.md."""

import itertools
import operator
import re
import textwrap
from collections.abc import Iterator

from metalsafe.rewrites.registry import DEFECTS, Defect, Macs, Release, Rule
from metalsafe.rewrites.rules.library import RULES
from metalsafe.rewrites.support import NOT_JAX_METAL

_EVIDENCE = {"mac": "reported to work on a Mac", "compiler": "passes the compiler and the model", "none": "untested"}
_M3 = "https://github.com/nenasedk/jax-metal"
_REPOSITORIES = {
    "jax": "jax-ml/jax",
    "pytorch": "pytorch/pytorch",
    "applejax": "danielpcox/applejax",
    "coreai-onnx": "devin-lai/coreai-onnx",
    "TabPFN": "PriorLabs/TabPFN",
}
_PREAMBLE = f"""\
# Rules

`metalsafe rules --markdown` writes this page. Each rule replaces an operation that has one of a plugin's defects by
an equal one that does not. `METALSAFE_DISABLE` takes the names of rules and of groups, and
[your own rules](usage.md#your-own-rules) use the same decorator.

| Column | Meaning |
| --- | --- |
| Source | Where the defect was seen. `jax#N` and `pytorch#N` are reports in those projects' trackers. M3 is the notes of [jax-metal-shim]({_M3}), from one M3 under macOS 26. `compiler` is the plugin's own compiler, in the [emulator](emulator.md). |
| Evidence | `mac`: the source reports that a formulation of this kind worked on a Mac. `compiler`: the plugin's compiler accepts it, and the model of the GPU gives the CPU's result. metalsafe's own code for a rule has only ever run on the emulator. |

| Mark | Meaning |
| --- | --- |
| *optional* | The rule is a choice: the [cost model](placement.md) may prefer the CPU. |
| *not modelled* | The emulator does not show the defect. The tests check that the rule keeps the result, but cannot check that it is needed or that it helps. |
| *before M3*, *from macOS 27* and so on | Only those Macs get the rule. A Mac whose chip or macOS metalsafe cannot tell gets it too. |

**That jax-metal has a defect from PyTorch, applejax, TabPFN or coreai-onnx is inferred.** Those projects met it on real Macs
in MPSGraph, the part of macOS that also runs jax-metal's programs, and the plugin's compiler emits the same MPSGraph
operation. Nobody has reported it for jax-metal itself. `metalsafe selftest` runs each rule's example with and without
the rule, and so confirms or refutes it on your Mac. [Limits](limits.md) lists what no rule can reach."""  # noqa: E501


def _families() -> Iterator[tuple[str, list[Rule]]]:
    family = operator.attrgetter("family")
    built_in = sorted((rule for rule in RULES.values() if not rule.defect.everywhere), key=family)
    return ((name, list(rules)) for name, rules in itertools.groupby(built_in, family))


def _sufferer(family: str) -> str:
    return "the plugin" if family == NOT_JAX_METAL else "jax-metal"


def _tags(rule: Rule) -> list[str]:
    tags = {f"group {rule.group}": rule.group, "optional": rule.optional, "not modelled": not rule.defect.modelled}
    macs = _macs(rule.defect.macs)
    return [tag for tag, applies in {**tags, macs: macs}.items() if applies]


def _macs(macs: Macs) -> str:
    def macos(release: Release | None) -> str:
        return "macOS " + ".".join(map(str, release or ()))

    limits = {
        f"from {macos(macs.since_macos)}": macs.since_macos,
        f"before {macos(macs.until_macos)}": macs.until_macos,
        f"from M{macs.since_chip}": macs.since_chip,
        f"before M{macs.until_chip}": macs.until_chip,
    }
    return " and ".join(text for text, limit in limits.items() if limit)


def _incurable() -> list[Defect]:
    return sorted((defect for defect in DEFECTS.values() if not defect.rules), key=lambda defect: defect.name)


def as_text() -> str:
    def wrapped(text: str) -> str:
        return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ")

    lines = []
    for family, rules in _families():
        lines.append(f"{family.upper()}\n")
        for rule in rules:
            lines.append(f"  {rule.name}" + "".join(f" [{tag}]" for tag in _tags(rule)))
            lines.append(wrapped(rule.summary))
            lines.append(wrapped(f"Symptom: {_sufferer(family)} {rule.defect.symptom}."))
            lines.append(wrapped(f"Source: {rule.defect.source}. Evidence: {_EVIDENCE[rule.evidence]}.") + "\n")
    lines.append("LEFT TO THE CPU\n")
    for defect in _incurable():
        lines.append(f"  {', '.join(defect.operations)}")
        lines.append(wrapped(f"jax-metal {defect.symptom}. Source: {defect.source}.") + "\n")
    return "\n".join(lines).rstrip()


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _linked(source: str) -> str:
    def link(found: re.Match[str]) -> str:
        return f"[{found[0]}](https://github.com/{_REPOSITORIES[found[1]]}{f'/issues/{found[2]}' if found[2] else ''})"

    return re.sub(rf"(?<![\w/-])({'|'.join(_REPOSITORIES)})(?:#(\d+))?", link, source)


def as_markdown() -> str:
    lines = [_PREAMBLE]
    for family, rules in _families():
        lines += [
            f"\n## {family}\n",
            _row("Rule", "What it does", f"Without it, {_sufferer(family)}", "Source", "Evidence"),
        ]
        lines.append(_row(*["---"] * 5))
        for rule in rules:
            name = f"`{rule.name}`" + "".join(f", *{tag}*" for tag in _tags(rule))
            lines.append(_row(name, rule.summary, rule.defect.symptom, _linked(rule.defect.source), rule.evidence))
    lines += ["\n## Left to the CPU\n", _row("Operations", "jax-metal", "Source"), _row(*["---"] * 3)]
    lines += [_row(", ".join(f"`{name}`" for name in x.operations), x.symptom, _linked(x.source)) for x in _incurable()]
    return "\n".join(lines)
