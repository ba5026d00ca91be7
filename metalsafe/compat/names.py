"""Finds JAX's private names, and holds those that several modules use.

Importing this never fails for a name that has moved: `MISSING` lists those, and the hook then stays out.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

MISSING: list[str] = []
REQUIRED: list[tuple[str, ...]] = []


def find(*spellings: str, optional: bool = False, package: str = "jax._src") -> Any:
    """The first of these names that exists, each as "module:attribute" below the package."""
    if not optional:
        REQUIRED.append(spellings)
    for spelling in spellings:
        module, _, path = spelling.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return functools.reduce(getattr, path.split(), importlib.import_module(f"{package}.{module}"))
    if not optional:
        MISSING.append("jax._src." + spellings[0].replace(":", ".").replace(" ", "."))
    return None


Literal = find("core:Literal")
ShapedArray = find("core:ShapedArray")
abstract_token = find("core:abstract_token")
ArrayImpl = find("array:ArrayImpl")
UNSPECIFIED = find("sharding_impls:UNSPECIFIED")
shaped_abstractify = find("core:shaped_abstractify", "api_util:shaped_abstractify")
eval_jaxpr = find("core:eval_jaxpr")
backends_are_initialized = find("xla_bridge:backends_are_initialized")
default_device = find("interpreters.pxla:_get_default_device", "interpreters.pxla:get_default_device")
intermediate_shardings = find("dispatch:get_intermediate_shardings")
untraced = find("core:eval_context")
check_special = find("dispatch:check_special")
CompiledCallParams = find("stages:CompiledCallParams")
bridge = find("xla_bridge:")
jit = find("api:jit")
Var = find("core:Var")
SingleDeviceSharding = find("sharding_impls:SingleDeviceSharding")
Jaxpr = find("core:Jaxpr")
ClosedJaxpr = find("core:ClosedJaxpr", optional=True) or Jaxpr
new_equation = find("core:new_jaxpr_eqn")
new_source_info = find("source_info_util:new_source_info")
InputEffect = find("effects:JaxprInputEffect")
NamedAxisEffect = find("core:NamedAxisEffect")
lowerings = find("interpreters.mlir:_lowerings")
platform_lowerings = find("interpreters.mlir:_platform_specific_lowerings")
donating_platforms = find("interpreters.mlir:_platforms_with_donation")
LoweringParameters = find("interpreters.mlir:LoweringParameters")
resolve_and_lower = find("pjit:_resolve_and_lower")
device_put_impl = find("dispatch:_device_put_impl")
batched_device_put = find("lib:xla_client batched_device_put")
KeyArray = find("prng:PRNGKeyArray", "random.prng:PRNGKeyArray")
enable_x64 = find("config:enable_x64")
eager_folding = find("config:eager_constant_folding", optional=True)
context_names = find("config:jaxpr_eqn_ctx_names", optional=True)
expand_abstract = find("interpreters.partial_eval:lower_jaxpr2", optional=True)
debug_info = find("api_util:debug_info", optional=True)
MetaTy = find("pjit:MetaTy", optional=True)
lower_pmap = find("interpreters.pxla:lower_parallel_callable", optional=True)  # pmap is a jit on later JAX
compiler = find("compiler:")
make_ir_context = find("interpreters.mlir:make_ir_context")
ir = find("interpreters.mlir:ir")
serialize = find("lib:xla_client _xla mlir serialize_portable_artifact", optional=True)
KEY_OPERATIONS = {
    name: find(f"prng:{name}_impl_base", f"random.prng:{name}_impl_base")
    for name in ("random_seed", "random_split", "random_fold_in", "random_bits")
}
find("xla_bridge:_backends")
find("compiler:compile_or_get_cached")
find("compiler:get_compile_options")


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _expect(function: Any, names: str) -> None:
    """A hook that got other arguments than these would fail on every call."""
    if function is not None:
        MISSING.extend(
            f"{function.__name__}({name})" for name in names.split() if name not in parameter_names(function)
        )


_expect(resolve_and_lower, "jaxpr name in_shardings out_shardings donated_invars keep_unused lowering_platforms")
_expect(resolve_and_lower, "lowering_parameters")
_expect(device_put_impl, "device")
_expect(lower_pmap, "closed_jaxpr avals in_axes axis_name pci backend devices name replicas lowering_platforms")
_expect(find("interpreters.pxla:lower_sharding_computation"), "closed_jaxpr fun_name in_shardings donated_invars")
