"""For every rule: the bare plugin fails, the rule fires, a near miss is left alone, and the result is right."""

import contextlib
import json
from pathlib import Path

import jax
import pytest
from support.children import ON_A_MAC, metalsafe_command
from support.compare import CPU, assert_same_on_gpu, rules_fired

from metalsafe.backend import findings
from metalsafe.commands import listing
from metalsafe.commands.selftest import tasks
from metalsafe.compat.names import enable_x64
from metalsafe.dispatch import hook, routing
from metalsafe.rewrites.registry import EVERY_MAC
from metalsafe.rewrites.rules.library import RULES
from metalsafe.rewrites.support import NOT_JAX_METAL

BUILT_IN = [name for name, rule in RULES.items() if not rule.defect.everywhere]
BUILT_IN.remove("add_infinite_parts")  # jax-metal has no complex numbers. test_plugins.py has its test
LATER_JAX = {"scatter_add_negated", "dot_per_group", "tridiagonal_with_pivots"}
EMULATED = (15, 5)
pytestmark = pytest.mark.engine


@pytest.fixture
def rule(request, monkeypatch):
    """The rule, on a plugin that is taken to have its defect whatever the macOS."""
    monkeypatch.setattr("metalsafe.backend.hardware.has_speeds", lambda *_: False)  # so that no example's loop is cut
    rule = RULES[request.param]
    if rule.defect.macs == EVERY_MAC and rule.family != NOT_JAX_METAL:
        yield rule
        return
    with routing.assuming(findings.Findings(defects=frozenset({rule.defect.name}))):
        hook.forget_programs()
        yield rule
    hook.forget_programs()


def fires(rule, example):
    with enable_x64(example.x64):
        return rule.name in rules_fired(example.function, *example.arguments)


@pytest.mark.parametrize("rule", BUILT_IN, indirect=True)
def test_rule_cures_its_example_and_spares_a_near_miss(rule):
    assert rule.family and rule.summary and rule.defect.symptom and rule.defect.source and rule.evidence != "none"
    example = rule.example
    # On a Mac the bare plugin could kill this process. `metalsafe selftest` tries it there, in a child.
    with jax.default_device(CPU) if ON_A_MAC else contextlib.nullcontext():
        bare = tasks.outcome(example, jax.jit)
    if bare == "skipped" and example.memory and ON_A_MAC:
        pytest.skip("the example could fill this Mac's memory")
    needs_later_jax = rule.family == "Newer JAX" or rule.name in LATER_JAX
    if needs_later_jax and (bare == "skipped" or (bare == "right" and not fires(rule, example))):
        pytest.skip("this JAX does not reach the defect")
    assert fires(rule, example)
    assert not fires(rule, rule.near_miss)
    assert_same_on_gpu(example.function, *example.arguments, x64=example.x64)
    if rule.defect.modelled and rule.defect.macs.include(EMULATED, None) and not ON_A_MAC:
        assert bare != "right"


@pytest.mark.skipif(ON_A_MAC, reason="a Mac has one macOS")
@pytest.mark.parametrize("macos", [14, 27])
def test_the_defects_of_another_macos_show_there(tmp_path, macos):
    others = [name for name in BUILT_IN if not RULES[name].defect.macs.include(EMULATED, None)]
    names = [name for name in others if RULES[name].defect.macs.include((macos, 5), None)]
    run = metalsafe_command("selftest", f"--macos={macos}", "-k", f"^({'|'.join(names)})$", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    rows = json.loads((tmp_path / "metalsafe-selftest.json").read_text())["rules"]
    assert {row["rule"]: (row["bare"], row["cured"]) for row in rows} == dict.fromkeys(names, ("crash", "right"))


def test_the_docs_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text() == listing.as_markdown() + "\n", "run: metalsafe rules --markdown > docs/rules.md"
