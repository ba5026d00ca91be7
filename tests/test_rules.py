"""For every rule: the bare plugin fails, the rule fires, a near miss is left alone, and the result is right."""

import json
import sys
from pathlib import Path

import jax
import pytest
from children import metalsafe_command
from compare import assert_same_on_gpu, rules_fired

from metalsafe import hook, jax_private
from metalsafe.guard import selftest_results
from metalsafe.rewrites import listing
from metalsafe.rewrites.library import RULES
from metalsafe.selftest import tasks

BUILT_IN = [name for name, rule in RULES.items() if not rule.defect.everywhere]
ON_A_MAC = sys.platform == "darwin"


@pytest.fixture
def rule(request):
    """The rule, on a plugin that is taken to have its defect whatever the macOS."""
    rule = RULES[request.param]
    if rule.defect.until_macos:
        selftest_results.assumed = selftest_results.Findings(defects=frozenset({rule.defect.name}))
        hook.forget_programs()
    yield rule
    if rule.defect.until_macos:
        selftest_results.assumed = None
        hook.forget_programs()


def fires(rule, example):
    with jax_private.x64(example.x64):
        return rule.name in rules_fired(example.function, *example.arguments)


@pytest.mark.parametrize("rule", BUILT_IN, indirect=True)
def test_rule_cures_its_example_and_spares_a_near_miss(rule):
    assert rule.summary and rule.defect.symptom and rule.defect.source and rule.evidence != "none"
    example = rule.example
    bare = "unknown" if ON_A_MAC else tasks.outcome(example, jax.jit)
    if bare == "skipped":
        pytest.skip("this JAX lacks the operation")
    if not fires(rule, example) and bare == "right":
        pytest.skip("this JAX does not reach the defect")
    assert fires(rule, example)
    assert not fires(rule, rule.near_miss)
    assert_same_on_gpu(example.function, *example.arguments, x64=example.x64)
    if rule.defect.modelled and not rule.defect.until_macos:
        assert bare != "right"


@pytest.mark.skipif(ON_A_MAC, reason="a Mac has one macOS")
def test_the_defects_of_macos_14_show_there(tmp_path):
    names = [name for name in BUILT_IN if RULES[name].defect.until_macos]
    run = metalsafe_command("selftest", "--macos=14", "-k", f"^({'|'.join(names)})$", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    rows = json.loads((tmp_path / "metalsafe-selftest.json").read_text())["rules"]
    assert {row["rule"]: (row["bare"], row["cured"]) for row in rows} == dict.fromkeys(names, ("crash", "right"))


def test_the_docs_page_is_current():
    page = Path(__file__).parent.parent / "docs" / "rules.md"
    assert page.read_text() == listing.as_markdown() + "\n", "run: metalsafe rules --markdown > docs/rules.md"
