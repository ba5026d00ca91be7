"""Every private JAX name that metalsafe uses, and every difference between JAX releases.

Importing this never fails for a name that has moved: `MISSING` lists those, and the hook then stays out.
"""

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

MISSING: list[str] = []
REQUIRED: list[tuple[str, ...]] = []


def _find(*spellings: str, optional: bool = False) -> Any:
    """The first of these names that exists, each as "module:attribute" below jax._src."""
    if not optional:
        REQUIRED.append(spellings)
    for spelling in spellings:
        module, _, path = spelling.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return functools.reduce(getattr, path.split(), importlib.import_module(f"jax._src.{module}"))
    if not optional:
        MISSING.append("jax._src." + spellings[0].replace(":", ".").replace(" ", "."))
    return None


Literal = _find("core:Literal")
ShapedArray = _find("core:ShapedArray")
abstract_token = _find("core:abstract_token")
ArrayImpl = _find("array:ArrayImpl")
UNSPECIFIED = _find("sharding_impls:UNSPECIFIED")
shaped_abstractify = _find("core:shaped_abstractify", "api_util:shaped_abstractify")
eval_jaxpr = _find("core:eval_jaxpr")
backends_are_initialized = _find("xla_bridge:backends_are_initialized")
default_device = _find("interpreters.pxla:_get_default_device", "interpreters.pxla:get_default_device")
untraced = _find("core:eval_context")
check_special = _find("dispatch:check_special")
_CompiledCallParams = _find("stages:CompiledCallParams")
_bridge = _find("xla_bridge:")
_init_backend = _find("xla_bridge:_init_backend")
_jit = _find("api:jit")
_pjit = _find("pjit:")
_call_in_python = _find("pjit:_python_pjit_helper", optional=True)
_infer_params = _find("pjit:_infer_params", optional=True)
_is_untraced = _find("core:trace_state_clean", optional=True)
_Var = _find("core:Var")
_SingleDeviceSharding = _find("sharding_impls:SingleDeviceSharding")
_Jaxpr = _find("core:Jaxpr")
_ClosedJaxpr = _find("core:ClosedJaxpr", optional=True) or _Jaxpr
_new_equation = _find("core:new_jaxpr_eqn")
_new_source_info = _find("source_info_util:new_source_info")
_InputEffect = _find("effects:JaxprInputEffect")
_NamedAxisEffect = _find("core:NamedAxisEffect")
_lowerings = _find("interpreters.mlir:_lowerings")
_platform_lowerings = _find("interpreters.mlir:_platform_specific_lowerings")
_donating_platforms = _find("interpreters.mlir:_platforms_with_donation")
_LoweringParameters = _find("interpreters.mlir:LoweringParameters")
_resolve_and_lower = _find("pjit:_resolve_and_lower")
_device_put_impl = _find("dispatch:_device_put_impl")
_batched_device_put = _find("lib:xla_client batched_device_put")
_KeyArray = _find("prng:PRNGKeyArray", "random.prng:PRNGKeyArray")
_enable_x64 = _find("config:enable_x64")
_eager_folding = _find("config:eager_constant_folding", optional=True)
_context_names = _find("config:jaxpr_eqn_ctx_names", optional=True)
_expand_abstract = _find("interpreters.partial_eval:lower_jaxpr2", optional=True)
_debug_info = _find("api_util:debug_info", optional=True)
_MetaTy = _find("pjit:MetaTy", optional=True)
_lower_pmap = _find("interpreters.pxla:lower_parallel_callable", optional=True)  # pmap is a jit on later JAX
_compiler = _find("compiler:")
_make_ir_context = _find("interpreters.mlir:make_ir_context")
_ir = _find("interpreters.mlir:ir")
_KEY_OPERATIONS = {
    name: _find(f"prng:{name}_impl_base", f"random.prng:{name}_impl_base")
    for name in ("random_seed", "random_split", "random_fold_in", "random_bits")
}
_find("xla_bridge:_backends")
_find("compiler:compile_or_get_cached")
_find("compiler:get_compile_options")


def parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _expect(function: Any, names: str) -> None:
    """A hook that got other arguments than these would fail on every call."""
    if function is not None:
        MISSING.extend(f"{function.__name__}({name})" for name in names.split() if name not in parameters(function))


_expect(_resolve_and_lower, "jaxpr name in_shardings out_shardings donated_invars keep_unused lowering_platforms")
_expect(_resolve_and_lower, "lowering_parameters")
_expect(_device_put_impl, "device")
_expect(_lower_pmap, "closed_jaxpr avals in_axes pci backend devices name global_axis_size lowering_platforms")


# Jaxprs


@functools.lru_cache(maxsize=4096)
def array_type(shape: tuple[int, ...], dtype: Any) -> Any:
    return ShapedArray(shape, dtype)


@functools.cache
def _variable_maker() -> Callable[[Any], Any]:
    return functools.partial(_Var, "") if "suffix" in parameters(_Var) else _Var


def variable(aval: Any) -> Any:
    return _variable_maker()(aval)


@functools.cache
def _equation_context(partitionable: bool) -> Any:
    with jax.threefry_partitionable(partitionable):
        return _new_equation([], [], None, {}, frozenset()).ctx


def is_partitionable(eqn: Any) -> bool:
    """Which threefry stream was chosen where this equation was traced."""
    if _context_names is None:
        return eqn.ctx.threefry_partitionable
    return eqn.ctx.configs[_context_names().index("jax_threefry_partitionable")]


def equation(
    primitive: Any,
    inputs: list[Any],
    outputs: list[Any],
    params: dict[str, Any],
    effects: frozenset[Any] = frozenset(),
    source: Any = None,
    partitionable: bool = False,
) -> Any:
    context = _equation_context(partitionable)
    return _new_equation(inputs, outputs, primitive, params, effects, source or _new_source_info(), context)


def closed_jaxpr(
    inputs: list[Any], equations: list[Any], outputs: list[Any], constants: dict[Any, Any], names_from: Any = None
) -> Any:
    """`constants` maps variables to arrays. `names_from` is a jaxpr whose argument and result names to keep."""
    effects = frozenset(effect for eqn in equations for effect in eqn.effects)
    names = names_from.jaxpr.debug_info if names_from is not None else _blank_names(len(inputs), len(outputs))
    if hasattr(_Jaxpr, "with_consts"):
        return _Jaxpr(list(constants), inputs, outputs, equations, effects, names, consts=list(constants.values()))
    return _ClosedJaxpr(_Jaxpr(list(constants), inputs, outputs, equations, effects, names), list(constants.values()))


@functools.lru_cache(maxsize=256)
def _blank_names(inputs: int, outputs: int) -> Any:
    """Later JAX insists on debug information, which earlier JAX lets be None."""
    if _debug_info is None or parameters(_debug_info)[1:2] != ["fun"]:
        return None
    return _debug_info("metalsafe", lambda: None, (), {})._replace(
        arg_names=("",) * inputs, result_paths=("",) * outputs
    )


def of_arrays(jaxpr: Any) -> Any:
    """Later JAX traces some functions as abstract primitives, which it expands just before the lowering hook."""
    return _expand_abstract(jaxpr) if _expand_abstract and getattr(jaxpr, "is_high", False) else jaxpr


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """An open jaxpr and the values of its constants, from a closed or an open one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            if isinstance(item, _Jaxpr | _ClosedJaxpr):
                yield item


def scan_layout(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        constants, carries, _ = params["ft_in"].unpack()
        return len(constants), len(carries)
    return params["num_consts"], params["num_carry"]


def platform_branch(params: dict[str, Any], platforms: Sequence[str]) -> int:
    """The branch of a platform_dependent for the first of these platforms that has one."""
    branches = [*params["platforms"], *([None] if params.get("has_default") else [])]
    return next(i for platform in platforms for i, names in enumerate(branches) if names is None or platform in names)


def side_effects(eqn: Any) -> frozenset[Any]:
    return frozenset(effect for effect in eqn.effects if not isinstance(effect, _NamedAxisEffect))


def mutates_inputs(jaxpr: Any) -> bool:
    return any(isinstance(effect, _InputEffect) for effect in jaxpr.effects)


@contextlib.contextmanager
def plain_tracing(*, x64: bool, partitionable: bool) -> Iterator[None]:
    """Traces our own functions the same way whatever options the user has set."""
    with (
        _enable_x64(x64),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.threefry_partitionable(partitionable),
        _eager_folding(False) if _eager_folding is not None else contextlib.nullcontext(),
    ):
        yield


def x64(enabled: bool) -> Any:
    return _enable_x64(enabled)


# Primitives


@functools.cache
def primitive(name: str) -> Any:
    return next(known for known in list(_lowerings) if known.name == name)


def primitive_names() -> list[str]:
    return sorted({known.name for table in (_lowerings, *_platform_lowerings.values()) for known in table})


def has_lowering(primitive: Any, platform: str) -> bool:
    return primitive in _lowerings or has_own_lowering(primitive, platform)


def has_own_lowering(primitive: Any, platform: str) -> bool:
    return primitive in _platform_lowerings.get(platform, ())


def generic_lowering(primitive: Any) -> Callable[..., Any] | None:
    """The array function that JAX traces to lower this primitive, if that is how it does so."""
    rule = _lowerings.get(primitive)
    rule = getattr(rule, "rule", rule)
    if not (inspect.isfunction(rule) and rule.__code__.co_name == "f_lowered"):
        return None
    return inspect.getclosurevars(rule).nonlocals.get("fun")


# PRNG keys


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def key_impl(dtype: Any) -> Any:
    return dtype._impl


def key_data(keys: Any) -> Any:
    return keys._base_array


def wrap_keys(data: Any, dtype: Any) -> Any:
    return _KeyArray(dtype._impl, data)


def key_operation(name: str, key_aval: Any, params: dict[str, Any]) -> Callable[..., Any] | None:
    """What a random_* primitive computes from the keys' uint32 data."""
    if name not in _KEY_OPERATIONS:
        return None
    function, impl = _KEY_OPERATIONS[name], key_aval.dtype._impl
    options = {key: params[key] for key in parameters(function) if key in params and key != "impl"}
    if name == "random_seed":
        return lambda seeds: function(seeds, impl=impl)
    if name == "random_fold_in":
        return lambda data, messages: function(impl, data, messages, key_aval.shape)
    return lambda data: function(impl, data, key_aval.ndim, **options)


# Arrays


@functools.cache
def sharding_of(device: Any) -> Any:
    return _SingleDeviceSharding(device)


def put(host: Any, device: Any) -> Any:
    """A NumPy array as an uncommitted array on the device, without the cost of jax.device_put."""
    return _batched_device_put(array_type(host.shape, host.dtype), sharding_of(device), [host], [device], False)


def whole_on(array: Any) -> Any:
    """The devices that each hold a live JAX array in its own shape. The buffer of a pmap's result may lack an axis."""
    is_whole = type(array) is ArrayImpl and type(array.sharding) in (_SingleDeviceSharding, jax.sharding.NamedSharding)
    return array.sharding.device_set if is_whole and not array.is_deleted() else ()


def relabel(array: Any, aval: Any, sharding: Any, committed: bool) -> Any:
    """The same buffer with another weak type, sharding or commitment. A copy within the GPU would fail."""
    return ArrayImpl(aval, sharding, [array], committed=committed, _skip_checks=True)


def placement_of(argument: Any) -> tuple[Any, bool]:
    """The sharding of an argument of the lowering hook, or None, and whether it is committed there."""
    sharding = getattr(argument, "sharding", None)
    if sharding is None:
        return None, False
    return sharding, argument.committed if type(argument) is _MetaTy else getattr(argument, "_committed", True)


def devices_of(holder: Any) -> tuple[Any, ...]:
    """The devices of a sharding, a mesh or a resource environment. Abstract and unspecified ones have none."""
    holder = getattr(holder, "physical_mesh", holder)
    if isinstance(holder, jax.sharding.Mesh):
        return () if holder.empty else tuple(holder.devices.flat)
    if isinstance(holder, jax.sharding.NamedSharding):
        return devices_of(holder.mesh)
    return tuple(holder._device_assignment) if isinstance(holder, jax.sharding.Sharding) else ()


def is_device_option(sharding: Any) -> bool:
    """Whether it stands for jit's `device` or `backend`, which move committed arguments too."""
    return getattr(sharding, "_device_backend", False)


def needs_custom_call(out_sharding: Any) -> bool:
    """Later JAX marks a result that has a sharding with a custom call, which jax-metal refuses."""
    return bool(devices_of(out_sharding)) and getattr(jax.config, "jax_use_shardy_partitioner", True)


def context_mesh(options: dict[str, Any]) -> Any:
    return options.get("ctx_mesh") or options.get("resource_env")


# Lowering and running


def lower_with(arguments: Sequence[Any], jaxpr: Any, options: dict[str, Any]) -> Any:
    """JAX's own lowering, past the hook."""
    return _resolve_and_lower(arguments, jaxpr=jaxpr, **options)


@functools.cache
def _jit_options() -> dict[str, Any]:
    with plain_tracing(x64=False, partitionable=False):
        (call,) = jax.make_jaxpr(_jit(lambda x: -x))(np.float32(0)).eqns
    extra = {"lowering_parameters": _LoweringParameters(), "pgle_profiler": None, "lowering_platforms": None}
    return {key: value for key, value in call.params.items() if key != "jaxpr"} | extra


def default_options(jaxpr: Any, name: str) -> dict[str, Any]:
    """What a plain jax.jit passes to the lowering hook."""
    inputs, outputs = len(jaxpr.in_avals), len(jaxpr.out_avals)
    return _jit_options() | {
        "name": name,
        "in_shardings": (UNSPECIFIED,) * inputs,
        "out_shardings": (UNSPECIFIED,) * outputs,
        "in_layouts": (None,) * inputs,
        "out_layouts": (None,) * outputs,
        "donated_invars": (False,) * inputs,
    }


def placeholders(jaxpr: Any) -> list[Any]:
    """Arguments for the lowering hook that are on no device."""
    if _MetaTy:
        return [_MetaTy(aval, None, None, False, False) for aval in jaxpr.in_avals]
    return [object() for _ in jaxpr.in_avals]


def lower_for(jaxpr: Any, name: str, device: Any, platform: str | None = None) -> Any:
    """Lowers for one device, or with None for a platform that this machine lacks. Every argument is kept."""
    options = default_options(jaxpr, name) | {"keep_unused": True}
    if device is None:
        return lower_with(placeholders(jaxpr), jaxpr, options | {"lowering_platforms": (platform,)})
    with jax.default_device(device):
        return lower_with(placeholders(jaxpr), jaxpr, options)


def can_donate(platform: str) -> bool:
    return platform in _donating_platforms


def constant_arguments(lowering: Any) -> Sequence[Any]:
    """Later JAX passes some constants to an executable, before its arguments."""
    return getattr(lowering, "const_args", ())


def runner(lowering: Any, executable: Any) -> Callable[..., Sequence[Any]]:
    """Calls an executable that keeps all its arguments, on arrays that are already on its device, with no checks."""
    call, constants = executable.unsafe_call, constant_arguments(lowering)
    constants = executable.shard_const_args(constants) if constants else []
    if call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks:
        return functools.partial(call, *constants)
    execute, handlers = executable.xla_executable.execute_sharded, call.out_handler.handlers
    return lambda *arguments: execute([*constants, *arguments]).consume_with_handlers(handlers)


def python_call(executable: Any, *description: Any) -> Callable[..., Any]:
    """What `Compiled` calls when an executable has no C++ entry. `description` is what `create_cpp_call` got."""
    if len(description) == 1:
        constants = list(executable.shard_const_args(description[0].const_args))
        params = description[0]._replace(executable=executable, const_args=constants)
    else:
        params = _CompiledCallParams(executable, *description)
    return lambda *arguments, **named: jax.stages.Compiled.call(params, *arguments, **named)[0]


def compile_text(text: str, device: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """Compiles a StableHLO module the way that JAX does. The result takes and gives NumPy arrays."""
    with _make_ir_context():
        module = _ir.Module.parse(text)
    options = _compiler.get_compile_options(1, 1, np.array([[device.id]]))
    compile_module = _compiler.compile_or_get_cached  # looked up now, since a stand-in replaces it
    extra = {}
    if "executable_devices" in parameters(compile_module):
        extra["executable_devices"] = sharding_of(device)._internal_device_list
    executable = compile_module(device.client, module, np.array([device]), options, [], **extra)

    def run(arguments: Sequence[Any]) -> list[Any]:
        results = executable.execute_sharded([put(argument, device) for argument in arguments])
        return [np.asarray(result) for (result,) in results.disassemble_into_single_device_arrays()]

    return run


# Hooks


def hook_lowering(hook: Callable[[Sequence[Any], Any, dict[str, Any]], Any]) -> None:
    """Shows every jit, eager operation and AOT call to `hook`, which returns a lowering, or None to stay out."""
    names = parameters(_resolve_and_lower)[1:]

    @functools.wraps(_resolve_and_lower)
    def resolve_and_lower(arguments: Sequence[Any], *positional: Any, **options: Any) -> Any:
        options.update(zip(names, positional))
        jaxpr = options.pop("jaxpr")
        lowering = hook(arguments, jaxpr, options)
        return lower_with(arguments, jaxpr, options) if lowering is None else lowering

    _pjit._resolve_and_lower = resolve_and_lower


def shorten_calls(is_plan: Callable[[Any], bool]) -> Callable[[], None]:
    """Sends a repeated call of a plan straight to it. Gives a function that forgets the plans.

    Only JAX's own executables get its C++ dispatch, and earlier JAX's Python dispatch costs as much as a small plan.
    """
    functions: weakref.WeakSet[Any] = weakref.WeakSet()
    plans: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
    if None in (_call_in_python, _infer_params, _is_untraced) or parameters(_call_in_python)[:2] != ["fun", "jit_info"]:
        return plans.clear
    recent = getattr(_pjit, "_most_recent_pjit_call_executable", None)  # else it is among the results

    def signature(traced: Any, flat: Sequence[Any]) -> Any:
        return *[item for name, item in traced.params.items() if name != "jaxpr"], *map(placement_of, flat)

    @functools.wraps(_call_in_python)
    def call(fun: Any, info: Any, /, *arguments: Any, **named: Any) -> Any:
        if fun in functions and _is_untraced() and not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
            traced, flat = _infer_params(fun, info, arguments, named)
            jaxpr = traced.params["jaxpr"]
            if known := plans.get(jaxpr, {}).get(signature(traced, flat)):
                plan, rest = known
                results = plan.unsafe_call(*flat)
                if recent is not None:
                    recent.weak_key_dict[jaxpr] = plan
                return traced.out_tree.unflatten(results), results, traced.out_tree, flat, jaxpr, *rest
        if not _is_untraced():
            return _call_in_python(fun, info, *arguments, **named)
        answer = _call_in_python(fun, info, *arguments, **named)
        flat, jaxpr, has_state = answer[3:6]
        plan = answer[6] if recent is None else recent.weak_key_dict.get(jaxpr)
        if is_plan(plan) and not has_state and not jax.config.jax_debug_key_reuse:
            functions.add(fun)
            plans.setdefault(jaxpr, {})[signature(_infer_params(fun, info, arguments, named)[0], flat)] = (
                plan,
                answer[5:],
            )
        return answer

    _pjit._python_pjit_helper = call
    return plans.clear


def hook_pmap(hook: Callable[[Any, dict[str, Any]], Any]) -> None:
    """The same for a one-device pmap that JAX lowers by itself. `hook` gets a jaxpr of that one equation."""
    if _lower_pmap is None:
        return
    signature = inspect.signature(_lower_pmap)

    @functools.wraps(_lower_pmap)
    def lower_pmap(*positional: Any, **named: Any) -> Any:
        given = signature.bind(*positional, **named).arguments
        lowering = None
        if given["global_axis_size"] == 1:
            device = (given["devices"] or given["backend"].local_devices())[0]
            jaxpr = _pmap_as_jaxpr(given["closed_jaxpr"], given["avals"], given["in_axes"], given["pci"].out_axes)
            options = default_options(jaxpr, "pmap" if "unnamed" in given["name"] else given["name"]) | {
                "lowering_platforms": given["lowering_platforms"]
            }
            with jax.default_device(device):
                lowering = hook(jaxpr, options)
        return _lower_pmap(*positional, **named) if lowering is None else lowering

    _find("interpreters.pxla:", optional=True).lower_parallel_callable = lower_pmap


def _pmap_as_jaxpr(body: Any, avals: Sequence[Any], in_axes: Sequence[Any], out_axes: Sequence[Any]) -> Any:
    def mapped(aval: Any, axis: int | None) -> Any:
        kept = getattr(jax.config, "jax_pmap_no_rank_reduction", False)  # then the body has the axis too
        return aval if kept or axis is None else aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis:]))

    inputs = [variable(ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)) for aval in avals]
    outputs = [variable(mapped(aval, axis)) for aval, axis in zip(body.out_avals, out_axes)]
    params = {"call_jaxpr": body, "global_axis_size": 1, "axis_size": 1, "in_axes": in_axes, "out_axes": out_axes}
    return closed_jaxpr(inputs, [equation(primitive("xla_pmap"), inputs, outputs, params)], outputs, {})


def keep_client(platform: str, on_restart: Callable[[], None]) -> None:
    """Makes a platform's first client outlive `clear_backends`."""
    kept = {name: client for name, client in _bridge._backends.items() if name == platform}

    @functools.wraps(_init_backend)
    def init_backend(name: str) -> Any:
        if name != platform:
            return _init_backend(name)
        if name in kept:
            on_restart()
        else:
            kept[name] = _init_backend(name)
        return kept[name]

    _bridge._init_backend = init_backend


def hook_device_put(hook: Callable[[Any, Any], Any]) -> None:
    """Lets `hook(x, device)` name a device to use as the default one, in place of the requested device."""

    @functools.wraps(_device_put_impl)
    def device_put_impl(x: Any, *, device: Any, **options: Any) -> Any:
        if (instead := hook(x, device)) is None:
            return _device_put_impl(x, device=device, **options)
        with jax.default_device(instead):
            return _device_put_impl(x, device=None, **options)

    _find("dispatch:", optional=True)._device_put_impl = device_put_impl


# Elementwise functions of later JAX


def fits_stablehlo(jaxpr: Any, version: str) -> bool:
    """Whether jaxlib can write this program for METAL in an old StableHLO, and with no composite in it."""
    text = str(lower_for(jaxpr, "probe", None, "METAL").stablehlo())
    if "stablehlo.fma" in text:  # jaxlib would print its refusal
        return False
    try:
        return b"composite" not in _serialize(text, version)
    except (RuntimeError, TypeError):
        return False


def math_implementation(name: str) -> Callable[..., Any] | None:
    """The float32 array function that later JAX lowers a special function through."""
    modules = ("lax.special", "lax.trig", "lax.exp_log")
    return _find(*(f"{module}:{prefix}{name}_impl" for module in modules for prefix in ("", "_")), optional=True)


_serialize = _find("lib:xla_client _xla mlir serialize_portable_artifact", optional=True)
