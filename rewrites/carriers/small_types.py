"""8-bit floats and integers of under 8 bits, which the plugin lacks. Both are held in a wider type."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.lowering import lower_for, runner
from metalsafe.ir.folding import MOVES
from metalsafe.ir.nodes import Op, is_float, limits
from metalsafe.ir.tracing import trace
from metalsafe.rewrites.carriers.carry import Carrier, Parts
from metalsafe.rewrites.registry import ANY, Example, defect, rules_of
from metalsafe.rewrites.samples import floats, ints

rule = rules_of("Small types")


def _names(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in text.split())


_FLOAT8 = _names("e4m3fn e5m2 e4m3fnuz e5m2fnuz e4m3b11fnuz e3m4 e4m3", "float8_")
_SMALL_INTEGERS = _names("int2 uint2 int4 uint4")
# Their results need no rounding or wrapping.
_EXACT = MOVES | _names("""
    concatenate pad select_n dynamic_update_slice gather optimization_barrier sort top_k argmax argmin
    max min clamp reduce_max reduce_min eq ne lt le gt ge is_finite and or xor
""")
_SCATTERS = {"scatter": lax.scatter, "scatter-min": lax.scatter_min, "scatter-max": lax.scatter_max}
_ARITHMETIC = _names("add sub mul div rem neg abs sign iota dot_general conv_general_dilated")
_FLOAT_FUNCTIONS = _names("floor ceil round sqrt rsqrt exp expm1 log log1p sin cos tanh pow atan2")


class _Widened(Carrier):
    """Computes in the wider type, and then brings each result back into the values of the narrow one."""

    computed: frozenset[str]  # the operations for which that gives the CPU's result

    @abc.abstractmethod
    def narrowed(self, x: Any, dtype: Any) -> Any:
        """What the narrow type holds of the result of an operation."""

    @abc.abstractmethod
    def converter(self, dtype: Any) -> Callable[[Any], Any]:
        """The conversion of any array to the narrow type, as held."""

    def split(self, whole: Any) -> Parts:
        return [whole.astype(*self.parts(whole.dtype))]

    def join(self, parts: Parts, dtype: Any) -> Any:
        return parts[0].astype(dtype)

    def translate(self, op: Op) -> Callable[..., Any] | None:
        function = self._on_wide_values(op)
        return function and (lambda *operands: function(*(x[0] if isinstance(x, tuple) else x for x in operands)))

    def _held(self, dtype: Any) -> Any:
        return (self.parts(dtype) or [dtype])[0]

    def _on_wide_values(self, op: Op) -> Callable[..., Any] | None:
        name, dtype, source = op.name, op.output.dtype, op.inputs[0].dtype if op.inputs else None
        params = {key: self._held(item) if isinstance(item, np.dtype) else item for key, item in op.params.items()}
        if name == "convert_element_type":
            return self.converter(dtype) if self.parts(dtype) else lambda x: lax.convert_element_type(x, dtype)
        if name == "bitcast_convert_type" and source in (np.int8, np.uint8) and is_float(dtype):
            table = np.arange(256, dtype=np.uint8).view(dtype).astype(self._held(dtype))
            return lambda bits: jnp.take(table, bits.astype(np.uint8), mode="clip")
        if name in _SCATTERS and (name != "scatter" or params["update_jaxpr"] is None):
            # Their parameters hold a function of the narrow type.
            return lambda *operands: _SCATTERS[name](*operands, params["dimension_numbers"], mode=params["mode"])
        if name == "gather" and params["fill_value"] is not None and self.parts(dtype):
            params["fill_value"] = np.asarray(params["fill_value"]).astype(dtype).astype(self._held(dtype)).item()
        if name in ("reduce_max", "reduce_min") and not op.inputs[0].size:
            return None
        bound = functools.partial(op.primitive.bind, **params)
        if name in _EXACT:
            return bound
        if name not in self.computed:
            return None
        return (lambda *operands: self.narrowed(bound(*operands), dtype)) if self.parts(dtype) else bound


def _has_type(op: Op, names: frozenset[str]) -> bool:
    return any(value.dtype.name in names for value in (*op.inputs, *op.outputs))


@defect(ANY, symptom="has no 8-bit floats, and segfaults on an iota of them", source="compiler")
def no_float8(op: Op) -> bool:
    return _has_type(op, _FLOAT8)


@rule(
    no_float8,
    kind="carrier",
    evidence="compiler",
    example=Example(lambda x: x.astype(jnp.float8_e4m3fn).astype(np.float32), floats(5)),
    near_miss=Example(lambda x: x.astype(np.float16).astype(np.float32), floats(5)),
    name="float8_in_float32",
)
class Float8InFloat32(_Widened):
    """An 8-bit float is held in a float32, which is rounded to its precision and range after each operation."""

    computed = _ARITHMETIC | _FLOAT_FUNCTIONS

    def parts(self, dtype: Any) -> tuple[Any, ...]:
        return (np.dtype(np.float32),) if dtype.name in _FLOAT8 else ()

    def narrowed(self, x: Any, dtype: Any) -> Any:
        return _rounded(_rounded(x, np.dtype(np.float16)), dtype)  # the CPU computes these types in float16

    def converter(self, dtype: Any) -> Callable[[Any], Any]:
        twice = {source: _cpu_rounds_twice(np.dtype(source), dtype) for source in (np.float32, np.int32)}

        def convert(x: Any) -> Any:
            if x.dtype == np.float64 or x.dtype.kind == "c":
                return NotImplemented
            through_half = x.dtype.itemsize > 1 and twice[np.float32 if is_float(x.dtype) else np.int32]
            return (self.narrowed if through_half else _rounded)(x.astype(np.float32), dtype)

        return convert


def _rounded(x: Any, dtype: Any) -> Any:
    """The nearest values of a narrower float type, ties to even, as float32."""
    info, has_infinity = jnp.finfo(dtype), not dtype.name.endswith(("fn", "fnuz"))
    step = float(info.smallest_subnormal)
    subnormal = lax.round(x * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step
    if dtype.name.endswith("fnuz"):  # it has no -0
        subnormal = jnp.where(subnormal == 0, np.float32(0), subnormal)
    near = jnp.where(abs(x) < float(info.smallest_normal), subnormal, lax.reduce_precision(x, 8, info.nmant))
    return jnp.where(abs(near) > float(info.max), near * np.inf if has_infinity else np.float32(np.nan), near)


@functools.cache
def _cpu_rounds_twice(source: Any, dtype: Any) -> bool:
    """Whether the CPU converts by way of float16. That depends on both types and on the version of XLA."""
    info = jnp.finfo(dtype)
    power = 2.0 ** np.floor(np.log2(float(info.max)) - 1)
    # Just above a tie. Rounding to float16 makes it one, which then goes down to the power of two.
    witness = np.asarray(power * (1 + float(info.eps) / 2 + 2.0**-13)).astype(source)
    if witness == witness.astype(np.float16):
        return False  # no such integer is in this type's range
    jaxpr = trace(lambda: lax.optimization_barrier(witness).astype(dtype), [], x64=False)
    lowering = lower_for(jaxpr, "rounding", jax.devices("cpu")[0])
    (result,) = runner(lowering, lowering.compile())()
    return float(np.asarray(result)) == power


@defect(ANY, symptom="has no integers of under 8 bits, and segfaults on an iota of them", source="compiler")
def no_small_integers(op: Op) -> bool:
    return _has_type(op, _SMALL_INTEGERS)


@rule(
    no_small_integers,
    kind="carrier",
    evidence="compiler",
    example=Example(lambda x: x.astype(jnp.int4).astype(np.int32), ints(6, below=100)),
    near_miss=Example(lambda x: x.astype(np.int8).astype(np.int32), ints(6, below=100)),
    name="small_integers_in_bytes",
)
class SmallIntegersInBytes(_Widened):
    """An integer of 2 or 4 bits is held in 8, and wrapped into its own range after each operation."""

    computed = _ARITHMETIC | _names("not integer_pow reduce_sum reduce_prod reduce_and reduce_or reduce_xor cumsum")

    def parts(self, dtype: Any) -> tuple[Any, ...]:
        if dtype.name not in _SMALL_INTEGERS:
            return ()
        return (np.dtype(np.int8 if limits(dtype)[0] else np.uint8),)

    def narrowed(self, x: Any, dtype: Any) -> Any:
        low, high = limits(dtype)
        return ((x - low) & (high - low)) + low if low else x & high

    def converter(self, dtype: Any) -> Callable[[Any], Any]:
        def convert(x: Any) -> Any:
            if x.dtype.kind == "c":
                return NotImplemented
            if not is_float(x.dtype):
                return self.narrowed(x.astype(self._held(dtype)), dtype)
            x = x if x.dtype.itemsize > 1 else x.astype(np.float32)
            return jnp.clip(x, *limits(dtype)).astype(self._held(dtype))  # floats saturate

        return convert
