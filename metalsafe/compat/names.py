"""Finds JAX's private names, and holds those that several modules use.

Importing a module of this package never fails for a name that has moved. `missing` lists those.
"""

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable
from typing import Any

MISSING: list[str] = []
REQUIRED: dict[tuple[str, ...], str | None] = {}  # the spellings of each name, and what it must take


def find(*spellings: str, takes: str | None = None, optional: bool = False, package: str = "jax._src") -> Any:
    """The first of these names that exists, each as "module:attribute" below the package.

    Call it as the module is imported, so that `missing` sees it. For a function, `takes` says how we call it: "_" for
    each positional argument, "name" for a keyword, "name?" for one that only some releases have, and "..." if the rest
    is whatever JAX itself passes.
    """
    if not optional:
        REQUIRED[spellings] = takes
    for spelling in spellings:
        module, _, path = spelling.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            found = functools.reduce(getattr, path.split(), importlib.import_module(f"{package}.{module}".rstrip(".")))
            if takes is not None and not _accepts(found, takes.split()):
                MISSING.append(f"the parameters of {_dotted(package, spelling)}")
            return found
    if not optional:
        MISSING.append(_dotted(package, spellings[0]))
    return None


def missing() -> list[str]:
    """All that this JAX has moved or changed, of what any module of this package needs."""
    for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return list(dict.fromkeys(MISSING))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _dotted(package: str, spelling: str) -> str:
    return ".".join([package, *spelling.replace(":", " ").split()])


def _accepts(function: Any, words: list[str]) -> bool:
    try:
        signature = inspect.signature(function)
        wanted = [word for word in words if word.isidentifier() and word != "_"]
        known = [name for name in signature.parameters if name in wanted or f"{name}?" in words]
        bind = signature.bind_partial if "..." in words else signature.bind
        bind(*[None] * words.count("_"), **dict.fromkeys(known))
    except ValueError:  # compiled code may tell no signature
        return True
    except TypeError:
        return False
    return set(wanted) <= set(known)


Literal = find("core:Literal", takes="_ _")
ShapedArray = find("core:ShapedArray", takes="_ _ weak_type")
abstract_token = find("core:abstract_token")
ArrayImpl = find("array:ArrayImpl")
UNSPECIFIED = find("sharding_impls:UNSPECIFIED")
shaped_abstractify = find("core:shaped_abstractify", "api_util:shaped_abstractify", takes="_")
eval_jaxpr = find("core:eval_jaxpr", takes="_ _ _")
backends_are_initialized = find("xla_bridge:backends_are_initialized", takes="")
default_device = find("interpreters.pxla:_get_default_device", "interpreters.pxla:get_default_device", takes="")
intermediate_shardings = find("dispatch:get_intermediate_shardings", takes="_")
untraced = find("core:eval_context", takes="")
check_special = find("dispatch:check_special", takes="_ _")
CompiledCallParams = find("stages:CompiledCallParams", takes="_ _ _ _ ...")
bridge = find("xla_bridge:")
jit = find("api:jit", takes="_")
Var = find("core:Var", takes="aval suffix?")
SingleDeviceSharding = find("sharding_impls:SingleDeviceSharding")
Jaxpr = find("core:Jaxpr", takes="_ _ _ _ _ _")
ClosedJaxpr = find("core:ClosedJaxpr", optional=True) or Jaxpr
new_equation = find("core:new_jaxpr_eqn", takes="_ _ _ _ _ _ _")
new_source_info = find("source_info_util:new_source_info", takes="")
InputEffect = find("effects:JaxprInputEffect")
NamedAxisEffect = find("core:NamedAxisEffect")
lowerings = find("interpreters.mlir:_lowerings")
platform_lowerings = find("interpreters.mlir:_platform_specific_lowerings")
donating_platforms = find("interpreters.mlir:_platforms_with_donation")
LoweringParameters = find("interpreters.mlir:LoweringParameters", takes="")
resolve_and_lower = find(
    "pjit:_resolve_and_lower",
    takes="_ jaxpr name in_shardings out_shardings in_layouts out_layouts donated_invars keep_unused inline? ctx_mesh? "
    "resource_env? lowering_platforms lowering_parameters pgle_profiler compiler_options_kvs?",
)
batched_device_put = find("lib:xla_client batched_device_put")
KeyArray = find("prng:PRNGKeyArray", "random.prng:PRNGKeyArray", takes="_ _")
enable_x64 = find("config:enable_x64", takes="_")
eager_folding = find("config:eager_constant_folding", optional=True)
context_names = find("config:jaxpr_eqn_ctx_names", optional=True)
expand_abstract = find("interpreters.partial_eval:lower_jaxpr2", optional=True)
debug_info = find("api_util:debug_info", optional=True)
MetaTy = find("pjit:MetaTy", optional=True)
compiler = find("compiler:")
make_ir_context = find("interpreters.mlir:make_ir_context", takes="")
ir = find("interpreters.mlir:ir")
serialize = find("lib:xla_client _xla mlir serialize_portable_artifact", optional=True)
KEY_OPERATIONS = {
    name: find(f"prng:{name}_impl_base", f"random.prng:{name}_impl_base", takes=takes)
    for name, takes in [
        ("random_seed", "_ impl"),
        ("random_split", "_ _ _ shape"),
        ("random_fold_in", "_ _ _ _"),
        ("random_bits", "_ _ _ bit_width shape"),
    ]
}
find(
    "compiler:compile_or_get_cached",
    takes="backend computation devices? compile_options host_callbacks executable_devices?",
)
find("compiler:get_compile_options", takes="_ _ _")
