"""A JAX that has moved or changed a private name fails here, by that name, and gives its users the CPU."""

import ast
import inspect
import json
from pathlib import Path

import jax
import pytest
from jax import lax
from support.children import needs_emulator, python

import metalsafe
from metalsafe.compat import names, patches
from metalsafe.compat.lowering import default_options
from metalsafe.compat.names import REQUIRED, find, parameter_names, resolve_and_lower
from metalsafe.compat.primitives import generic_lowering

pytestmark = pytest.mark.engine
ROOT = Path(metalsafe.__file__).parent
# Python's own, and those of a named tuple.
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_getframe", "_exit", "_ArgumentGroup"}


def test_this_jax_has_every_name():
    assert names.missing() == []


@needs_emulator
@pytest.mark.slow
def test_any_one_name_that_is_missing_or_changed_gives_one_warning_and_the_cpu(tmp_path):
    names.missing()
    run = python(Path(__file__).with_name("changed_names.py"), json.dumps(list(REQUIRED.items())), cwd=tmp_path)
    lines = run.stdout.splitlines()
    assert [line for line in lines if line != "ok"] == []
    assert len(lines) > len(REQUIRED), run.stderr


def test_each_function_that_is_needed_says_how_it_is_called():
    names.missing()
    unsaid = [spellings for spellings, takes in REQUIRED.items() if takes is None]
    assert [each for each in unsaid if inspect.isfunction(find(*each, optional=True)) and "lib:" not in each[0]] == []


def test_no_name_is_first_needed_after_the_check():
    for path in (ROOT / "compat").glob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            for node in ast.walk(function) if isinstance(function, ast.FunctionDef | ast.Lambda) else ():
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "names.find":
                    assert "optional=True" in ast.unparse(node), f"{path}:{node.lineno}"


def test_the_lowering_hook_gets_the_options_that_the_engine_reads():
    given = set(parameter_names(resolve_and_lower))
    assert given - {"args", "jaxpr"} == set(default_options(jax.make_jaxpr(abs)(1.0), "name"))


def test_pmap_is_hooked_or_is_a_jit():
    primitives = {eqn.primitive.name for eqn in jax.make_jaxpr(jax.pmap(abs))(jax.numpy.ones(1)).eqns}
    assert "xla_pmap" not in primitives or find(patches.PATCHES["pmap"].target, optional=True)


def test_the_function_behind_a_lowering_is_found():
    assert generic_lowering(lax.linear_solve_p) is not None
    assert generic_lowering(lax.add_p) is None


def private_names(tree):
    """Imports of JAX's insides, and names with an underscore that the file reads but never defines."""
    nodes = list(ast.walk(tree))
    imported = [f"{x.module}.{alias.name}" for x in nodes if isinstance(x, ast.ImportFrom) for alias in x.names]
    imported += [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    yield from (name for name in imported if name.startswith(("jax._", "jaxlib", "metalsafe.compat.names.find")))
    own = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    own |= {x.attr for x in attributes if ast.unparse(x.value) in ("self", "cls", "super()")}
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) in ("getattr", "hasattr")]
    read = {x.attr for x in attributes} | {x.args[1].value for x in calls if isinstance(x.args[1], ast.Constant)}
    yield from (name for name in read - own - NOT_PRIVATE if name.startswith("_") and not name.endswith("__"))


def test_only_compat_and_the_emulator_name_anything_private():
    assert len(list(private_names(ast.parse("from jax import _src; x._impl; getattr(x, '_committed')")))) == 3
    files = {
        path.resolve() for folder in (ROOT, ROOT / "rewrites", ROOT / "fallbacks") for path in folder.rglob("*.py")
    }
    assert len(files) > 50
    ours = [path for path in files if not {"emulator", "compat"} & set(path.relative_to(ROOT.resolve().parent).parts)]
    found = {(path.name, name) for path in ours for name in private_names(ast.parse(path.read_text()))}
    assert found == set()
