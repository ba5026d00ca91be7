"""The wrappers for pmap, which earlier JAX lowers by itself and later JAX builds from jit and shard_map."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names, provenance
from metalsafe.compat.arrays import put
from metalsafe.compat.jaxprs import closed_jaxpr, equation, of_arrays, opened, variable
from metalsafe.compat.keys import is_key, key_data, wrap_keys
from metalsafe.compat.lowering import default_options, placeholders
from metalsafe.compat.names import ShapedArray
from metalsafe.compat.primitives import primitive_named
from metalsafe.compat.provenance import Origin
from metalsafe.compat.wrappers import Function, LoweringHook
from metalsafe.system.plugins import APPLE_PLATFORMS

_ordered_effects = names.find("effects:ordered_effects")
_cache = names.find("util:weakref_lru_cache", takes="_")  # `jax.clear_caches` empties it
_replicas = names.find("dispatch:jaxpr_replicas", optional=True)
_JITTED = ("jitted_f", "jitted_f_with_shardings")
_PmapSharding = names.find("sharding_impls:PmapSharding", optional=True)


@dataclasses.dataclass(frozen=True)
class Spread:
    """A pmap that wants several Apple GPUs, and for which the CPU has devices enough."""

    name: str
    count: int
    gpu: Any
    jaxpr: Any
    batched: Callable[[], Any]  # gives the jaxpr of the same work as a vmap, or raises what vmap raises


class Way(enum.Enum):
    CPU_DEVICES = enum.auto()
    BATCHED = enum.auto()


Chooser = Callable[[Spread], Way | None]  # None leaves it to JAX


def spare_replicas_in(jaxpr: Any) -> int | None:
    """How many devices the pmaps inside a jit need, if several and the CPU has them. Later JAX's name their own."""
    count = _replicas(jaxpr.jaxpr) if _replicas else 1
    return count if count > 1 and count <= len(cpu_devices()) else None


def is_from_pmap(sharding: Any) -> bool:
    """A jit on earlier JAX takes such an argument for one that is on no device."""
    return type(sharding) is _PmapSharding


def cpu_devices() -> list[Any]:
    return jax.local_devices(backend="cpu")


def own_lowering(original: Function, hook: LoweringHook, choose: Chooser) -> Function:
    """`hook` gets a one-device pmap as a jaxpr of that one equation, and a batched one as its vmap."""
    signature = inspect.signature(original)

    def lower_pmap(*positional: Any, **named: Any) -> Any:
        given = signature.bind(*positional, **named).arguments
        body, count = given["closed_jaxpr"], given["replicas"].num_global_replicas
        devices = given["devices"] or given["backend"].local_devices()
        name = "pmap" if "unnamed" in given["name"] else given["name"]
        jaxpr = None
        if any(_ordered_effects.filter_in(body.effects)) or (given["devices"] and len(devices) not in (1, count)):
            pass  # JAX has an error for each
        elif count == 1:
            jaxpr = _as_one_equation(body, given["avals"], given["in_axes"], given["pci"].out_axes)
        elif devices[0].platform in APPLE_PLATFORMS and count <= len(cpu_devices()):
            batched = functools.cache(lambda: _batched_jaxpr(given))
            way = choose(Spread(name, count, devices[0], body, batched))
            jaxpr = batched() if way is Way.BATCHED else None
            if way is Way.CPU_DEVICES:
                on_cpu = {"backend": cpu_devices()[0].client, "devices": None}
                given |= on_cpu | {"pci": dataclasses.replace(given["pci"], **on_cpu)}
        if jaxpr is not None:
            options = default_options(jaxpr, name) | {"lowering_platforms": given["lowering_platforms"]}
            with jax.default_device(devices[0]):
                if lowering := hook(placeholders(jaxpr), jaxpr, options):
                    return _Disguised(lowering)
        return provenance.lowered(Origin.LEFT, original, **given)

    return lower_pmap


def _as_one_equation(body: Any, avals: Sequence[Any], in_axes: Sequence[Any], out_axes: Sequence[Any]) -> Any:
    def mapped(aval: Any, axis: int | None) -> Any:
        whole = axis is None or _bodies_keep_the_axis()
        return aval if whole else aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis:]))

    inputs = [variable(ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)) for aval in avals]
    outputs = [variable(mapped(aval, axis)) for aval, axis in zip(body.out_avals, out_axes)]
    params = {"call_jaxpr": body, "global_axis_size": 1, "axis_size": 1, "in_axes": in_axes, "out_axes": out_axes}
    return closed_jaxpr(inputs, [equation(primitive_named("xla_pmap"), inputs, outputs, params)], outputs, {})


def _bodies_keep_the_axis() -> bool:
    return getattr(jax.config, "jax_pmap_no_rank_reduction", False)


def _batched_jaxpr(given: dict[str, Any]) -> Any:
    def body(*arguments: Any) -> Any:
        jaxpr = given["closed_jaxpr"]
        results = zip(names.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arguments), jaxpr.out_avals)
        # Under vmap, a collective of a Python number can stay weakly typed where pmap's does not.
        return tuple(
            x if aval.weak_type or is_key(aval.dtype) else jax.lax.convert_element_type(x, aval.dtype)
            for x, aval in results
        )

    in_axes, out_axes = tuple(given["in_axes"]), tuple(given["pci"].out_axes)
    function = _without_the_axis(body, in_axes, out_axes) if _bodies_keep_the_axis() else body
    return jax.make_jaxpr(jax.vmap(function, in_axes, out_axes, given["axis_name"]))(*given["avals"])


def _without_the_axis(body: Function, in_axes: Sequence[Any], out_axes: Any) -> Function:
    """From a function of shards that have the mapped axis, with a size of 1, to the one that vmap wants."""

    def drop(axis: int | None, results: Any) -> Any:
        return results if axis is None else jax.tree.map(lambda x: jax.lax.squeeze(x, [axis]), results)

    def function(*arguments: Any) -> Any:
        shards = [x if axis is None else jax.lax.expand_dims(x, [axis]) for x, axis in zip(arguments, in_axes)]
        return jax.tree.map(drop, out_axes, body(*shards), is_leaf=lambda axis: axis is None)

    return function


class _Disguised:
    """Hides JAX's jit executable from pmap, whose C++ dispatch would take it for one of its own."""

    fingerprint = None

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def compile(self, *options: Any, **named: Any) -> "_Disguised":
        return _Disguised(self._inner.compile(*options, **named))

    def unsafe_call(self, *arguments: Any) -> Any:
        return self._inner.unsafe_call(*arguments)


def as_shard_map(original: Function, choose: Chooser) -> Function:
    """`original` builds pmap's jitted functions for a tuple of devices, which here is too short."""

    def replace(_: Any, *positional: Any) -> Any:
        # Releases differ in the parameters before these.
        fun, *_, in_axes, out_axes_flat, out_axes_tree, _, _, axis_name = positional
        own, out_axes = original(*positional), out_axes_tree.unflatten(out_axes_flat)

        def on_cpu(count: int) -> Any:
            return original(*positional[:-2], tuple(cpu_devices()[:count]), axis_name)

        def batched(*arguments: Any) -> Any:
            # By way of a jaxpr, since `jax_debug_nans` runs this again eagerly, and never ends inside a named vmap.
            body = _without_the_axis(own.pmapped.__wrapped__, in_axes, out_axes)
            jaxpr, shapes = jax.make_jaxpr(jax.vmap(body, in_axes, out_axes, axis_name), return_shape=True)(*arguments)
            return jax.tree.structure(shapes).unflatten(names.eval_jaxpr(*opened(jaxpr), *arguments))

        batched.__name__ = getattr(fun, "__name__", "pmap")
        parts = own, on_cpu, names.jit(batched), in_axes, choose
        return own._replace(**{field: _ByArguments(field, *parts) for field in _JITTED})

    replaced = _cache(replace)

    def build(*positional: Any) -> Any:
        own = original(*positional)
        if not set(getattr(own, "_fields", ())) >= {*_JITTED, "pmapped", "local_devices", "in_global_shardings"}:
            return own  # another JAX, which will raise its own error for the missing devices
        return replaced(own.jitted_f, *positional) if own.local_devices[0].platform in APPLE_PLATFORMS else own

    return build


class _ByArguments:
    """In the place of one of pmap's jitted functions. Only the arguments tell how many devices it needs."""

    def __init__(
        self, field: str, own: Any, on_cpu: Function, batched: Any, in_axes: Sequence[Any], choose: Chooser
    ) -> None:
        self._field, self._own, self._on_cpu, self._batched = field, own, on_cpu, batched
        self._in_axes, self._choose = in_axes, choose
        self._ways: dict[Any, Way | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        jitted, moved = self._prepare(arguments)
        return jitted(*moved)

    def trace(self, *arguments: Any) -> Any:
        jitted, moved = self._prepare(arguments)
        return jitted.trace(*moved)

    def _prepare(self, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        count = next(np.shape(x)[axis] for x, axis in zip(arguments, self._in_axes) if axis is not None)
        if count <= 1 or count > len(cpu_devices()):
            return getattr(self._own, self._field), arguments
        built = self._on_cpu(count)
        on_cpu = getattr(built, self._field)

        @functools.cache
        def moved() -> list[Any]:
            return list(map(_off_the_gpu, arguments, built.in_global_shardings))

        if (key := tuple(map(names.shaped_abstractify, arguments))) not in self._ways:
            jaxpr, gpu = of_arrays(on_cpu.trace(*moved()).jaxpr), self._own.local_devices[0]
            batched = lambda: self._batched.trace(*arguments).jaxpr  # noqa: E731
            self._ways[key] = self._choose(Spread(self._batched.__name__, count, gpu, jaxpr, batched))
        if self._ways[key] is Way.CPU_DEVICES:
            return on_cpu, moved()
        return self._batched if self._ways[key] else getattr(self._own, self._field), arguments


def on_enough_devices(original: Function, choose: Chooser) -> Function:
    """`original` gives the devices for one call of a pmap, before its function is traced. So it cannot be batched."""

    def no_batch() -> Any:
        raise NotImplementedError

    def decide(fun: Any, count: int, gpu: Any) -> Way | None:
        return choose(Spread(getattr(fun, "__name__", "pmap"), count, gpu, closed_jaxpr([], [], [], {}), no_batch))

    way = _cache(decide)

    def get_devices(call: Any, backend: Any) -> Any:
        own, count = original(call, backend), call.local_axis_size
        is_short = len(own) < count <= len(cpu_devices()) and own[0].platform in APPLE_PLATFORMS
        if not (is_short and way(call.flat_fun.f, count, own[0])):
            return own
        call.flat_args[:] = map(_uncommitted, call.flat_args)
        return cpu_devices()[:count]

    return get_devices


def _uncommitted(x: Any) -> Any:
    if not _is_on_one_device(x) or not x.committed:
        return x
    return wrap_keys(_uncommitted(key_data(x)), x.dtype) if is_key(x.dtype) else put(np.asarray(x), cpu_devices()[0])


def _is_on_one_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and len(x.devices()) == 1


def _off_the_gpu(x: Any, sharding: Any) -> Any:
    return jax.device_put(x, sharding) if _is_on_one_device(x) else x
