"""Tripwires: a new JAX that has moved a private name fails here, by that name."""

import ast
from pathlib import Path

import jax
import pytest
from jax import lax

import metalsafe
from metalsafe import jax_private

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("spellings", jax_private.REQUIRED, ids=lambda spellings: spellings[0])
def test_the_name_exists(spellings):
    assert jax_private._find(*spellings, optional=True) is not None


def test_the_lowering_hook_gets_the_options_that_the_engine_reads():
    assert jax_private.MISSING == []
    names = set(jax_private.parameters(jax_private._resolve_and_lower))
    assert names - {"args", "jaxpr"} == set(jax_private.default_options(jax.make_jaxpr(abs)(1.0), "name"))


def test_pmap_is_hooked_or_is_a_jit():
    primitives = {eqn.primitive.name for eqn in jax.make_jaxpr(jax.pmap(abs))(jax.numpy.ones(1)).eqns}
    assert "xla_pmap" not in primitives or jax_private._lower_pmap is not None


def test_the_function_behind_a_lowering_is_found():
    assert jax_private.generic_lowering(lax.linear_solve_p) is not None
    assert jax_private.generic_lowering(lax.add_p) is None


def test_no_other_module_imports_private_names():
    root = Path(metalsafe.__file__).parent
    files = [path for folder in (root, root / "rewrites", root / "fallbacks") for path in folder.rglob("*.py")]
    assert len(files) > 50
    for path in files:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        private = [name for name in imported if name.startswith("jax._src")]
        assert not private or "emulator" in path.parts or path.name == "jax_private.py", path
