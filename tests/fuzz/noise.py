"""Runs a program on the CPU one primitive at a time, changing whatever another backend would be free to change.

That is the last digits of a rounded result, the sign of a zero that arithmetic gives, and the bits of a NaN.
A result that moves under such changes has no one right value.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metalsafe.compat.jaxprs import inner_jaxprs, opened, scan_layout
from metalsafe.compat.names import Literal
from metalsafe.ir.nodes import is_float

_CALLS = frozenset("""
    pjit jit closed_call core_call remat2 custom_jvp_call custom_vjp_call custom_vjp_call_jaxpr
""".split())  # fmt: skip  # noqa: SIM905
_MOVES = frozenset("""
    broadcast_in_dim reshape squeeze transpose rev slice dynamic_slice dynamic_update_slice concatenate pad gather
    scatter select_n iota copy copy_p device_put stop_gradient optimization_barrier bitcast_convert_type split stack
    unstack tile real imag complex
""".split())  # fmt: skip  # noqa: SIM905
_EXACT = frozenset("""
    neg abs sign floor ceil round max min clamp reduce_max reduce_min cummax cummin reduce_window_max sort top_k
    reduce_window_min scatter-max scatter-min convert_element_type reduce_precision rem conj select_and_gather_add
""".split())  # fmt: skip  # noqa: SIM905
# Their error is small beside their result. For all others it is what a small change of the operands would cause.
_WELL_ROUNDED = frozenset({"add", "add_any", "sub", "mul", "div", "sqrt", "rsqrt", "pow", "integer_pow", "log"})


class Noisy:
    def __init__(self, seed: int | None) -> None:
        """With no seed nothing is changed, but no compiler simplifies one operation with another either."""
        self._random = None if seed is None else np.random.default_rng(seed)

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, constants = opened(jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self.run(next(inner_jaxprs(eqn)), operands)
        if name == "cond":
            return self.run(eqn.params["branches"][int(operands[0])], operands[1:])
        if name in ("scan", "while"):
            return self._scan(eqn, operands) if name == "scan" else self._while(eqn.params, operands)
        rounds = name not in _MOVES | _EXACT and any(_is_inexact(var.aval) for var in eqn.outvars)
        if rounds and name not in _WELL_ROUNDED:
            operands = [self._changed(x, ulps=2) for x in operands]
        results = eqn.primitive.bind(*operands, **eqn.params)
        results = results if eqn.primitive.multiple_results else [results]
        keeps_zeros = name in ("neg", "abs", "convert_element_type", "sort", "top_k")
        return results if name in _MOVES else [self._changed(x, 2 * rounds, keeps_zeros) for x in results]

    def _scan(self, eqn: Any, operands: list[Any]) -> list[Any]:
        (shared, count), length = scan_layout(eqn.params), eqn.params["length"]
        carries, xs = operands[shared : shared + count], operands[shared + count :]
        ys = [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[count:]]
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            results = self.run(eqn.params["jaxpr"], [*operands[:shared], *carries, *(x[i] for x in xs)])
            carries = results[:count]
            for y, row in zip(ys, results[count:]):
                y[i] = row
        return [*carries, *ys]

    def _while(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carries = operands[second:]
        while (active := np.asarray(self.run(params["cond_jaxpr"], [*operands[:first], *carries])[0])).any():
            results = self.run(params["body_jaxpr"], [*operands[first:second], *carries])
            masks = (active.reshape(active.shape + (1,) * (np.ndim(x) - active.ndim)) for x in carries)
            carries = list(map(np.where, masks, results, carries)) if active.ndim else results
        return carries

    def _changed(self, x: Any, ulps: int, keeps_zeros: bool = False) -> Any:
        if self._random is None or not _is_inexact(x):
            return x
        dtype, x = x.dtype, np.asarray(x)
        step = ulps * float(jnp.finfo(dtype).eps) * (2 if dtype.itemsize > 2 else 1)
        wobble = self._random.uniform(-step, step, (2, *x.shape))
        with np.errstate(all="ignore"):
            if dtype.kind == "c":
                return np.where(np.isfinite(x), x * (1 + wobble[0] + 1j * wobble[1]), x).astype(dtype)
            wide = x.astype(np.float64) * (1 + wobble[0])
            free = np.isnan(wide) | ((wide == 0) & (not keeps_zeros))
            wide = np.where(np.isnan(wide), np.array([np.nan, _OTHER_NAN])[self._random.integers(2)], wide)
            return np.where(free & (self._random.random(x.shape) < 0.5), -wide, wide).astype(dtype)


_OTHER_NAN = np.array(2**63 - 1, np.uint64).view(np.float64)


def _is_inexact(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0 and (is_float(dtype) or dtype.kind == "c")
