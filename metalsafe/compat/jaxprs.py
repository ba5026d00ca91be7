"""Reads and builds jaxprs, on any JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from metalsafe.compat import names
from metalsafe.compat.meshes import without_mesh
from metalsafe.compat.names import ShapedArray, parameter_names


@functools.lru_cache(maxsize=4096)
def array_type(shape: tuple[int, ...], dtype: Any) -> Any:
    return ShapedArray(shape, dtype)


@functools.cache
def _variable_maker() -> Callable[[Any], Any]:
    return functools.partial(names.Var, "") if "suffix" in parameter_names(names.Var) else names.Var


def variable(aval: Any) -> Any:
    return _variable_maker()(aval)


@functools.cache
def _equation_context(partitionable: bool) -> Any:
    with jax.threefry_partitionable(partitionable), without_mesh():
        return names.new_equation([], [], None, {}, frozenset()).ctx


def is_partitionable(eqn: Any) -> bool:
    """Which threefry stream was chosen where this equation was traced."""
    if names.context_names is None:
        return eqn.ctx.threefry_partitionable
    return eqn.ctx.configs[names.context_names().index("jax_threefry_partitionable")]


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
    return names.new_equation(inputs, outputs, primitive, params, effects, source or names.new_source_info(), context)


def closed_jaxpr(
    inputs: list[Any], equations: list[Any], outputs: list[Any], constants: dict[Any, Any], names_from: Any = None
) -> Any:
    """`constants` maps variables to arrays. `names_from` is a jaxpr whose argument and result names to keep."""
    effects = frozenset(effect for eqn in equations for effect in eqn.effects)
    labels = names_from.jaxpr.debug_info if names_from is not None else _blank_names(len(inputs), len(outputs))
    if hasattr(names.Jaxpr, "with_consts"):
        return names.Jaxpr(
            list(constants), inputs, outputs, equations, effects, labels, consts=list(constants.values())
        )
    return names.ClosedJaxpr(
        names.Jaxpr(list(constants), inputs, outputs, equations, effects, labels), list(constants.values())
    )


@functools.lru_cache(maxsize=256)
def _blank_names(inputs: int, outputs: int) -> Any:
    """Later JAX insists on debug information, which earlier JAX lets be None."""
    if names.debug_info is None or parameter_names(names.debug_info)[1:2] != ["fun"]:
        return None
    return names.debug_info("metalsafe", lambda: None, (), {})._replace(
        arg_names=("",) * inputs, result_paths=("",) * outputs
    )


def of_arrays(jaxpr: Any) -> Any:
    """Later JAX traces some functions as abstract primitives, which it expands just before the lowering hook."""
    return names.expand_abstract(jaxpr) if names.expand_abstract and getattr(jaxpr, "is_high", False) else jaxpr


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """An open jaxpr and the values of its constants, from a closed or an open one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            if isinstance(item, names.Jaxpr | names.ClosedJaxpr):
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
    return next(i for platform in platforms for i, own in enumerate(branches) if own is None or platform in own)


def side_effects(eqn: Any) -> frozenset[Any]:
    return frozenset(effect for effect in eqn.effects if not isinstance(effect, names.NamedAxisEffect))


def mutates_inputs(jaxpr: Any) -> bool:
    return any(isinstance(effect, names.InputEffect) for effect in jaxpr.effects)


@contextlib.contextmanager
def plain_tracing(*, x64: bool, partitionable: bool) -> Iterator[None]:
    """Traces our own functions the same way whatever options the user has set."""
    with (
        without_mesh(),
        names.enable_x64(x64),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.threefry_partitionable(partitionable),
        names.eager_folding(False) if names.eager_folding is not None else contextlib.nullcontext(),
    ):
        yield
