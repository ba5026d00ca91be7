"""Tripwires: a new JAX that has moved a private name fails here, by that name."""

import ast
from pathlib import Path

import jax
import pytest
from jax import lax

import metalsafe
from metalsafe.compat.lowering import default_options
from metalsafe.compat.names import MISSING, REQUIRED, find, lower_pmap, parameter_names, resolve_and_lower
from metalsafe.compat.primitives import generic_lowering

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("spellings", REQUIRED, ids=lambda spellings: spellings[0])
def test_the_name_exists(spellings):
    assert find(*spellings, optional=True) is not None


def test_the_lowering_hook_gets_the_options_that_the_engine_reads():
    assert MISSING == []
    names = set(parameter_names(resolve_and_lower))
    assert names - {"args", "jaxpr"} == set(default_options(jax.make_jaxpr(abs)(1.0), "name"))


def test_pmap_is_hooked_or_is_a_jit():
    primitives = {eqn.primitive.name for eqn in jax.make_jaxpr(jax.pmap(abs))(jax.numpy.ones(1)).eqns}
    assert "xla_pmap" not in primitives or lower_pmap is not None


def test_the_function_behind_a_lowering_is_found():
    assert generic_lowering(lax.linear_solve_p) is not None
    assert generic_lowering(lax.add_p) is None


def test_no_other_module_imports_private_names():
    root = Path(metalsafe.__file__).parent
    files = [path for folder in (root, root / "rewrites", root / "fallbacks") for path in folder.rglob("*.py")]
    assert len(files) > 50
    for path in files:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        private = [name for name in imported if name.startswith("jax._src")]
        assert not private or "emulator" in path.parts or "compat" in path.parts, path
