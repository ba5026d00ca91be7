"""Settings, the user's own rules, and the command line's errors."""

import threading

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import metalsafe_command
from support.compare import assert_same_on_gpu, rules_fired

import metalsafe
from metalsafe import settings
from metalsafe.dispatch import hook
from metalsafe.rewrites import registry
from metalsafe.rewrites.samples import floats

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("change", "good"),
    [
        ({"placement": "metal"}, "auto, fastest, gpu or cpu"),
        ({"fallback": None}, "warn, quiet or error"),
        ({"fallback": "none"}, "warn, quiet or error"),
        ({"probe_timeout": "1,5"}, "seconds"),
        ({"guard": True}, "remember, probe or off"),
        ({"float64": "half"}, "cpu or float32"),
        ({"report": "report.txt"}, "stderr or a path that ends in .json"),
        ({"cache_dir": 3}, "folder"),
        ({"probe_timeout": "soon"}, "seconds"),
        ({"probe_timeout": -1}, "seconds"),
        ({"disable": 3}, "names of rules"),
        ({"disable": "nan, nans"}, "cannot disable nans.*groups are .*nan"),
    ],
)
def test_a_bad_value_lists_the_good_ones_and_changes_nothing(change, good):
    before = settings.current()
    with pytest.raises(ValueError, match=good):
        metalsafe.configure(**{"fallback": "quiet"} | change)
    assert settings.current() is before


def test_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(TypeError, match="placement, fallback, guard"):
        metalsafe.configure(device="gpu")


def test_the_environment(monkeypatch):
    monkeypatch.setenv("METALSAFE_PLACEMENT", " CPU ")
    monkeypatch.setenv("METALSAFE_DISABLE", "nan, a b")
    monkeypatch.setenv("METALSAFE_FLOAT64", "")
    found = settings.from_environment()
    assert (found.placement, found.disable, found.float64) == ("cpu", {"nan", "a", "b"}, "cpu")
    monkeypatch.setenv("METALSAFE_FALLBACK", "loud")
    with pytest.raises(ValueError, match="METALSAFE_FALLBACK='loud'"):
        settings.from_environment()


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("report", ["STDERR", " stderr\r\n", "'stderr'"], "stderr"),
        ("report", ["Off", "none", "NONE", "False", "0"], None),
        ("disable", ["NaN,Linalg", "nan; linalg,", "['nan', 'linalg']", '"LINALG\u00a0nan"'], {"nan", "linalg"}),
        ("disable", ["none", "None", "off"], set()),
        ("guard", ["OFF", "None", "0", "false"], "off"),
        ("placement", ["none", "Auto "], "auto"),
        ("float64", ["Float32"], "float32"),
        ("cache_dir", ["None"], None),
        ("probe_timeout", ["90", " 90.0 ", "90S", "90 s"], 90),
    ],
)
def test_settings_as_people_type_them(monkeypatch, name, spellings, value):
    for spelling in spellings:
        monkeypatch.setenv(settings.variable(name), spelling)
        assert getattr(settings.from_environment(), name) == value
        with metalsafe.configure(**{name.upper(): spelling}):
            assert getattr(settings.current(), name) == value


def test_a_path_keeps_its_letter_case(tmp_path):
    with metalsafe.configure(report=f"{tmp_path}/My Run.JSON"):
        assert settings.current().report == f"{tmp_path}/My Run.JSON"


def in_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize("run", [in_another_thread, lambda action: action()], ids=["threads", "tasks"])
def test_overlapping_blocks_each_undo_only_their_own_change(run):
    before, later = settings.current(), []

    def begin():
        later.append(metalsafe.configure(placement="cpu", float64="float32"))
        later[0].__enter__()

    with metalsafe.configure(placement="cpu", fallback="error"):
        run(begin)
    now = settings.current()
    assert (now.placement, now.float64, now.fallback) == ("cpu", "float32", "warn")
    later[0].__exit__(None, None, None)
    assert settings.current() == before


def test_a_block_undoes_its_own_threads_changes_and_keeps_anothers():
    with metalsafe.configure(fallback="error"):
        metalsafe.configure(float64="float32")
        others = []
        in_another_thread(lambda: others.append(metalsafe.configure(probe_timeout=7)))
    with others[0]:  # only to undo it
        now = settings.current()
    assert (now.fallback, now.float64, now.probe_timeout) == ("warn", "cpu", 7)


def test_a_disabled_group_leaves_its_defect_on_the_gpu_even_for_a_function_already_called():
    relu, x = metalsafe.jit(lambda x: jnp.maximum(x, 0)), np.array([np.nan, 1], np.float32)
    assert np.isnan(relu(x)[0])
    with metalsafe.configure(disable="nan", fallback="error"):
        assert rules_fired(relu, x) == set()
        assert "compare" not in relu.lower(x).as_text()
    assert np.isnan(relu(x)[0])


@pytest.fixture
def own_rules():
    rules, defects = dict(registry.RULES), dict(registry.DEFECTS)
    yield
    for table, before in ((registry.RULES, rules), (registry.DEFECTS, defects)):
        table.clear()
        table.update(before)
    hook.forget_programs()


def test_a_users_rule_fires_declines_and_can_be_disabled(own_rules):
    @metalsafe.rule(lax.tan_p, when=lambda op: op.inputs[0].ndim > 0, group="mine")
    def tan_as_ratio(x):
        return jnp.sin(x) / jnp.cos(x) if x.size > 1 else NotImplemented

    assert rules_fired(lambda x: lax.map(jnp.tan, x), floats(3, 2)) == {"tan_as_ratio"}
    assert rules_fired(jnp.tan, floats()) == rules_fired(jnp.tan, floats(1)) == set()
    assert_same_on_gpu(lambda x: (jnp.tan(x), jnp.tan(x[:1])), floats(3))
    with metalsafe.configure(disable=["mine"]):
        assert rules_fired(jnp.tan, floats(3)) == set()
    with pytest.raises(ValueError, match="already a rule named tan_as_ratio"):
        metalsafe.rule("sin")(tan_as_ratio)


def test_a_users_rule_comes_before_the_expansion_of_a_primitive(own_rules):
    @metalsafe.rule("logistic", when=lambda op: op.inputs[0].ndim == 1)
    def logistic_by_tanh(x):
        return 0.5 + 0.5 * jnp.tanh(x / 2)

    assert "logistic_by_tanh" in rules_fired(lax.logistic, floats(3))
    assert_same_on_gpu(lambda x: (lax.logistic(x), lax.logistic(x[0])), floats(2, 3))


def test_a_users_rule_moves_work_to_the_gpu(own_rules):
    @metalsafe.rule("eigh")
    def eigh_of_one_element(matrix, *, lower):
        return (jnp.ones_like(matrix), matrix[0]) if matrix.shape == (1, 1) else NotImplemented

    assert_same_on_gpu(jnp.linalg.eigh, floats(1, 1))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x[:1], {}, r"gives \[float32\[1\]\]"),
        (lambda x: x.nonsense, {}, "failed on"),
        (lambda x: jnp.tan(x), {"again": True}, "still rewriting tan"),
    ],
)
def test_a_faulty_rule_is_named(own_rules, function, options, message):
    metalsafe.rule("tan", name="faulty", **options)(function)
    with metalsafe.configure(guard="remember"), pytest.raises(ValueError, match=f"the rule faulty .*{message}"):
        metalsafe.jit(lambda x: jnp.tan(x))(floats(3))


def test_a_rule_needs_a_primitive_and_a_name():
    with pytest.raises(TypeError, match="needs the primitive"):
        metalsafe.rule(lambda x: x)
    with pytest.raises(ValueError, match="Did you mean 'dot_general'"):
        metalsafe.rule("dotgeneral")
    with pytest.raises(ValueError, match="pass name="):
        metalsafe.rule("tan")(lambda x: x)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["run", "absent.py"], {}, "there is no script absent.py"),
        (["run", "-m", "absent.tool"], {}, "there is no module absent.tool"),
        (["run", "--compare", "--plain", "absent.py"], {}, "not allowed with"),
        (["run", "--macos=14", "absent.py"], {}, "--macos needs --emulate"),
        (["selftest", "-k", "("], {}, "not a regular expression"),
        (["selftest", "--output", "absent/x.json"], {}, "cannot write"),
        (["selftest", "--fault", "mps.sin"], {}, "abort_running"),
        (["forget"], {"METALSAFE_GUARD": "yes"}, "remember, probe or off"),
    ],
)
def test_the_command_names_a_mistake(tmp_path, arguments, variables, message):
    run = metalsafe_command(*arguments, cwd=tmp_path, **variables)
    assert run.returncode == 2
    assert message in run.stderr and "Traceback" not in run.stderr


def test_the_rules_command_lists_every_rule(tmp_path):
    from metalsafe.rewrites.rules.library import RULES

    text = metalsafe_command("rules", cwd=tmp_path).stdout
    assert all(f"  {name}" in text for name in RULES)
    assert text.count("Symptom:") == text.count("Evidence:") == len(RULES)
