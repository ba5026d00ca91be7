"""Reads a jaxpr into a block: inlines every call and one-device mesh, and resolves platform_dependent."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from metalsafe.compat import marks, pallas
from metalsafe.compat.arrays import devices_of, is_of_one_device
from metalsafe.compat.jaxprs import (
    array_type,
    inner_jaxprs,
    is_partitionable,
    mutates_inputs,
    opened,
    platform_branch,
    scan_layout,
    side_effects,
)
from metalsafe.compat.keys import is_key, key_data
from metalsafe.compat.meshes import mesh_in
from metalsafe.compat.names import Literal, ShapedArray, abstract_token
from metalsafe.ir import expansions
from metalsafe.ir.builder import Builder, empty, new_op
from metalsafe.ir.expansions import stored_type
from metalsafe.ir.nodes import Block, Site, Value, constant, limits
from metalsafe.ir.prune import prune
from metalsafe.ir.tracing import Memo, is_wide, trace

# The parameter that holds the function that each one calls.
_CALLS = {
    "pjit": "jaxpr", "jit": "jaxpr", "remat2": "jaxpr", "composite": "jaxpr", "shard_map": "jaxpr",
    "call": "call_jaxpr", "closed_call": "call_jaxpr", "core_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr",
    "xla_pmap": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr",
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}  # fmt: skip
_ON_HOST_BYTES = 1 << 20  # smaller constants are fetched, to learn their range
_NO_VALUE = "no_value"  # stands for a ShapeDtypeStruct that was passed as an array, until it is pruned
_traced: Memo[Any] = Memo(512)


class Unreadable(Exception):
    """The program holds something that is not an array, so only JAX itself can run it."""


class SeveralDevices(Exception):
    """The program is spread over several devices."""


class Reader(Builder):
    """`platforms` are those whose branch of a platform_dependent to take, best first. The last is the target.

    A primitive is read as the plainer operations that it stands for, unless the target lowers it itself or
    `keep_whole` names it.
    """

    def __init__(
        self, platforms: Sequence[str] = ("cpu",), *, with_sites: bool = True, keep_whole: frozenset[str] = frozenset()
    ) -> None:
        super().__init__()
        self._keep_whole = keep_whole
        self.devices: set[Any] = set()  # those that the program names
        self._platforms, self._with_sites = platforms, with_sites
        self._constants: dict[int, tuple[Any, Value]] = {}
        self._lacks_values = False

    def read(self, jaxpr: Any, *, pinned: bool = False) -> Block:
        avals = [*jaxpr.in_avals, *jaxpr.out_avals]
        if mutates_inputs(jaxpr) or not all(map(is_array, avals)):
            raise Unreadable("it takes or gives something other than arrays of a fixed shape")
        root = Site(None, None, False, True) if pinned else None
        inputs = [Value(*stored_type(aval)) for aval in jaxpr.in_avals]
        block = prune(self.block(inputs, lambda *values: self._inline(jaxpr, values, root, None)))
        if self._lacks_values and any(op.name == _NO_VALUE for op in block.walk()):
            raise Unreadable("it uses the value of a ShapeDtypeStruct, which has none")
        return block

    def _inline(self, jaxpr: Any, arguments: Sequence[Value], caller: Site | None, names: Any) -> list[Value]:
        """Adds a jaxpr's equations. `names` is the name stack that goes before their own."""
        jaxpr, constants = opened(jaxpr)
        arguments = [empty(value.type) if 0 in value.shape else value for value in arguments]
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update((var, self._constant(array, var.aval)) for var, array in zip(jaxpr.constvars, constants))

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if type(atom) is Literal else values[atom]

        for eqn in jaxpr.eqns:
            source = eqn.source_info
            if names is not None and names.stack:
                source = source.replace(name_stack=names + source.name_stack)
            site = Site(source, caller, is_partitionable(eqn), caller is not None and caller.pinned)
            values.update(zip(eqn.outvars, self._equation(eqn, [read(atom) for atom in eqn.invars], site)))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: Any, aval: Any) -> Value:
        if not is_array(aval) or isinstance(array, jax.core.Tracer):
            raise Unreadable("it closes over something other than an array")
        shape, dtype = stored_type(aval)
        if aval.dtype == jax.dtypes.float0:
            return constant(np.zeros(shape, dtype))
        if isinstance(array, jax.ShapeDtypeStruct):
            self._lacks_values = True
            return self.add(new_op(_NO_VALUE, None, {}, [], [(shape, dtype)]))[0]
        if is_key(aval.dtype):
            array = key_data(array)
        if not shape:
            return constant(np.asarray(array).astype(dtype))
        if id(array) not in self._constants:
            stays = isinstance(array, jax.Array) and array.nbytes > _ON_HOST_BYTES
            self._constants[id(array)] = array, constant(array if stays else np.asarray(array, dtype))
        return self._constants[id(array)][1]

    def _equation(self, eqn: Any, inputs: list[Value], site: Site) -> Sequence[Value]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self._call(eqn, inputs, site)
        if name in ("while", "scan", "cond"):
            return getattr(self, f"_{name}")(eqn, inputs, site)
        if name in expansions.IDENTITIES:
            holders = eqn.params.get("sharding"), *eqn.params.get("devices", ())
            if any(mesh_in(var.aval) for var in eqn.invars):
                # The mesh says where it runs. A lone device is that of an array that had to stay on the CPU.
                holders = tuple(x for x in holders if not is_of_one_device(x))
            self._note_devices(*holders)
            return inputs
        if name == "platform_index":
            return [constant(np.int32(platform_branch(eqn.params, self._platforms)))]
        if name in ("create_token", "after_all"):
            return [empty(stored_type(abstract_token))]
        if name == "check" and eqn.params["debug"]:
            return []
        avals = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
        if not all(map(is_array, avals[0] + avals[1])):
            raise Unreadable(f"{name} takes or gives something other than arrays of a fixed shape")
        if expanded := self._expansion(eqn, inputs, site):
            return self._inline(expanded, inputs, site, site.source.name_stack)
        params = {key: None if key in ("sharding", "out_sharding") else item for key, item in eqn.params.items()}
        op = new_op(name, eqn.primitive, params, inputs, [stored_type(aval) for aval in avals[1]])
        op.effects = side_effects(eqn) if eqn.effects else op.effects
        op.site = site if self._with_sites else None
        if name != "optimization_barrier" and any(is_key(aval.dtype) for aval in avals[0] + avals[1]):
            op.signature = avals
        return self.add(op)

    def _expansion(self, eqn: Any, inputs: list[Value], site: Site) -> Any:
        if function := expansions.on_stored_values(eqn):
            avals = [array_type(*value.type) for value in inputs]
        elif function := pallas.interpreter_of(eqn) or self._plainer(eqn):
            avals = [var.aval for var in eqn.invars]
        else:
            return None
        types = tuple(var.aval for var in (*eqn.invars, *eqn.outvars))
        x64 = jax.config.jax_enable_x64 or any(is_wide(aval.dtype) for aval in types)
        expand = functools.partial(trace, function, avals, x64=x64, partitionable=site.partitionable)
        if any(map(callable, eqn.params.values())) or any(True for _ in inner_jaxprs(eqn)):
            return expand()  # a cache would keep the user's functions and arrays alive
        return _traced.get((eqn.primitive, types, tuple(eqn.params.items()), x64, site.partitionable), expand)

    def _plainer(self, eqn: Any) -> Callable[..., Any] | None:
        stays_whole = expansions.is_native(eqn.primitive, self._platforms[-1]) or eqn.primitive.name in self._keep_whole
        return None if stays_whole else expansions.on_jax_values(eqn)

    def _apply(self, function: Callable[..., Any], inputs: Sequence[Value], site: Site, *options: Any) -> list[Value]:
        """Adds the operations of one of this module's own array functions."""
        avals = tuple(array_type(*value.type) for value in inputs)
        x64 = any(is_wide(aval.dtype) for aval in avals)
        jaxpr = _traced.get(
            (function, avals, options), lambda: trace(lambda *x: function(*x, *options), avals, x64=x64)
        )
        return self._inline(jaxpr, inputs, site, site.source.name_stack)

    def _note_devices(self, *holders: Any) -> None:
        for devices in map(devices_of, holders):
            if len(devices) > 1:
                raise SeveralDevices
            self.devices.update(devices)

    def _call(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        params, names = eqn.params, site.source.name_stack
        body = params[_CALLS[eqn.primitive.name]]
        if params.get("global_axis_size", 1) > 1 or getattr(params.get("mesh"), "size", 1) > 1:
            raise SeveralDevices
        self._note_devices(params.get("mesh"), *params.get("in_shardings", ()), *params.get("out_shardings", ()))
        if eqn.primitive.name in ("pjit", "jit"):
            names = names.extend(f"jit({marks.unmarked(params['name'])})")
            site = site._replace(pinned=site.pinned or marks.is_marked(params["name"], marks.ON_CPU))
        if params.get("prevent_cse") and params.get("differentiated"):
            # Without the barriers a compiler would reuse the forward pass, and save no memory.
            inputs = [x if x.foldable else self._apply(lax.optimization_barrier, [x], site)[0] for x in inputs]
        if eqn.primitive.name != "xla_pmap":
            return self._inline(body, inputs, site, names)
        inputs = [self._reshape(x, var.aval, site) for x, var in zip(inputs, opened(body)[0].invars)]
        return [
            self._reshape(x, var.aval, site) for x, var in zip(self._inline(body, inputs, site, names), eqn.outvars)
        ]

    def _reshape(self, value: Value, aval: Any, site: Site) -> Value:
        return self._apply(lax.reshape, [value], site, stored_type(aval)[0])[0]

    def _control(self, eqn: Any, params: dict[str, Any], inputs: list[Value], blocks: list[Block], site: Site) -> Any:
        op = new_op(eqn.primitive.name, None, params, inputs, [stored_type(var.aval) for var in eqn.outvars])
        op.blocks, op.site = blocks, site if self._with_sites else None
        return self.add(op)

    def _cond(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        (index, *operands), branches = inputs, eqn.params["branches"]
        if index.scalar is not None or len(branches) == 1:
            taken = branches[
                int(index.scalar) if index.within(0, len(branches) - 1) and index.scalar is not None else -1
            ]
            return self._inline(taken, operands, site, site.source.name_stack)
        blocks = [self.block([], functools.partial(self._inline, branch, operands, site, None)) for branch in branches]
        return self._control(eqn, {}, [index], blocks, site)

    def _while(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        params = eqn.params
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        batched = bool(params["cond_jaxpr"].out_avals[0].shape)  # under vmap, it runs until every element is done

        def active(*carries: Value) -> list[Value]:
            return self._inline(params["cond_jaxpr"], [*inputs[:split], *carries], site, None)

        def condition(*carries: Value) -> list[Value]:
            return self._apply(jax.numpy.any, active(*carries), site) if batched else active(*carries)

        def body(*carries: Value) -> list[Value]:
            results = self._inline(params["body_jaxpr"], [*inputs[split:end], *carries], site, None)
            if not batched:
                return results
            (flags,) = active(*carries)
            return [self._apply(_advance, [flags, new, old], site)[0] for new, old in zip(results, carries)]

        blocks = [self.block([Value(*value.type) for value in inputs[end:]], part) for part in (condition, body)]
        return self._control(eqn, {}, inputs[end:], blocks, site)

    def _scan(self, eqn: Any, inputs: list[Value], site: Site) -> list[Value]:
        (constants, carries), length = scan_layout(eqn.params), eqn.params["length"]
        if not isinstance(length, int | np.integer):
            raise Unreadable("a scan has no fixed length")
        shared, operands = inputs[:constants], inputs[constants:]
        if length == 0:
            return operands[:carries] + [empty(stored_type(var.aval)) for var in eqn.outvars[carries:]]
        parameters = [Value(x.shape[index >= carries :], x.dtype) for index, x in enumerate(operands)]
        body = self.block(parameters, lambda *x: self._inline(eqn.params["jaxpr"], [*shared, *x], site, None))
        for index, parameter in enumerate(parameters):
            is_carry = index < carries
            start = operands[index]
            parameter.bounds = (
                _counter_bounds(start, parameter, body.outputs[index], int(length)) if is_carry else start.bounds
            )
        unroll = min(int(eqn.params["unroll"]) or length, length)
        params = {"length": int(length), "reverse": eqn.params["reverse"], "unroll": unroll, "carries": carries}
        return self._control(eqn, params, operands, [body], site)


def is_array(aval: Any) -> bool:
    return (
        type(aval) is ShapedArray
        and (isinstance(aval.dtype, np.dtype) or is_key(aval.dtype))
        and all(isinstance(size, int | np.integer) for size in aval.shape)
    )


def _advance(flags: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(flags, new.shape, range(flags.ndim)), new, old)


def _counter_bounds(start: Value, before: Value, after: Value, length: int) -> tuple[int, int] | None:
    """The range of a carry that only counts, as the one of fori_loop does."""
    step = after.made_by("add")
    if not (start.bounds and step and step.inputs[0] is before and (by := step.inputs[1].bounds)):
        return None
    low, high = start.bounds[0] + min(by[0], 0) * (length - 1), start.bounds[1] + max(by[1], 0) * (length - 1)
    return (low, high) if limits(start.dtype)[0] <= low and high <= limits(start.dtype)[1] else None
